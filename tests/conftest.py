"""Fixtures for all tests, and the automatic `server` marker.

Fixtures import what they use, so that a library test does not import the daemon. A module-level
`lazy import` would not defer it: pytest reads every attribute of this module.
"""

import fcntl
import os
import secrets
import shutil

import pytest
from hypothesis import settings as hypothesis_settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--trained", help="a model of the simulated directory, to skip training")


def pytest_configure(config):
    config.addinivalue_line("markers", "server: needs RabbitMQ, PostgreSQL or another server")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if needs_server(item):
            item.add_marker(pytest.mark.server)


def needs_server(item):
    """Return whether the test depends on `requires_server` or on the fixture `postgres`.

    A parameter equal to "postgres" counts, because it selects that fixture at run time.
    """
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return not {"requires_server", "postgres"}.isdisjoint(item.fixturenames) or any(
        isinstance(value, str) and value == "postgres" for value in parameters
    )


@pytest.fixture(scope="session")
def requires_server():
    """Gives the `server` marker to each test that depends on it, directly or through a fixture."""


@pytest.fixture(scope="session")
def require_dependency():
    """`require_dependency(value, description)` returns a true `value`.

    Otherwise it skips the test, or fails it in CI.
    """

    def check_dependency(value, description):
        if not value:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {description}")
        return value

    return check_dependency


@pytest.fixture(scope="session")
def create_once(tmp_path_factory, pytestconfig):
    """`create_once(name, create)` returns a path that `create(path)` has written.

    `create` runs once for all xdist workers, under a file lock. Treat the result as read-only.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if hasattr(pytestconfig, "workerinput"):
        run_directory = run_directory.parent

    def get_or_create(name, create):
        directory = run_directory / f"once-{name}"
        completion_marker = directory / ".complete"
        with (run_directory / f"once-{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by a failed attempt
                directory.mkdir()
                create(directory / name)
                completion_marker.touch()
        return directory / name

    return get_or_create


@pytest.fixture(scope="session")
def shared_directory(require_dependency, pytestconfig):
    """The directory next to the checkout that contains the corpus."""
    path = pytestconfig.rootpath.parent / "shared"
    require_dependency((path / "corpus").is_dir(), "../shared")
    return path


@pytest.fixture(scope="session")
def run_cli():
    """`run_cli("score", directory, ...)` runs the command and checks its exit status."""
    from support.service import run_cli

    return run_cli


@pytest.fixture(scope="session")
def simulated_directory(create_once):
    """A read-only directory with the simulated data directories `train` and `dev`."""
    from phonoprint.data.simulator import write_simulated_data

    return create_once("simulated", write_simulated_data)


@pytest.fixture(scope="session")
def dev(simulated_directory):
    """The simulated development set."""
    from phonoprint.folder import DataFolder

    return DataFolder(simulated_directory / "dev")


@pytest.fixture(scope="session")
def model_file(create_once, simulated_directory, run_cli, pytestconfig):
    """A model of the default method, trained on the simulated speakers and words."""

    def create_model(path):
        if trained_path := pytestconfig.getoption("--trained"):
            shutil.copy(trained_path, path)
        else:
            run_cli("train", simulated_directory / "train", "--model", path)

    return create_once("model.npz", create_model)


@pytest.fixture(scope="session")
def model(model_file):
    from phonoprint.model import Model

    return Model.load(model_file)


@pytest.fixture(scope="session")
def enrolled_store(create_once, dev, model_file, run_cli):
    """An SQLite file with the speakers of `dev`. Copy it before opening it."""

    def enroll_speakers(path):
        run_cli("enroll", dev.path, "--model", model_file, "--store", f"sqlite:///{path}")

    return create_once("enrolled.db", enroll_speakers)


@pytest.fixture(scope="session")
def rabbitmq_server(requires_server):
    """The path of conda-forge's rabbitmq-server, which is installed once, under a file lock."""
    from phonoprint.daemon.local.broker import install_server

    return install_server()


@pytest.fixture(scope="session")
def broker(rabbitmq_server, tmp_path_factory):
    """A RabbitMQ node that the tests of one xdist worker share. Do not stop it."""
    from phonoprint.daemon.local.broker import PrivateBroker

    with PrivateBroker(tmp_path_factory.mktemp("broker"), server_path=rabbitmq_server) as node:
        yield node


@pytest.fixture(scope="session")
def create_service(broker, model_file, enrolled_store, tmp_path_factory):
    """`with create_service(**settings) as service:` runs a daemon in a new namespace and store."""
    from support.service import Service

    def create_isolated_service(**settings):
        directory = tmp_path_factory.mktemp("service")
        defaults = {
            "broker": broker.url,
            "store": f"sqlite:///{shutil.copy(enrolled_store, directory / 'store.db')}",
            "model": model_file,
            "namespace": f"test-{secrets.token_hex(4)}",
            "partitions": 2,
        }
        return Service(directory / "serve.log", **(defaults | settings))

    return create_isolated_service


@pytest.fixture(scope="session")
def service(create_service):
    """A daemon with default settings that tests share. Do not modify its speakers."""
    with create_service() as shared_service:
        yield shared_service


@pytest.fixture(scope="module")
def isolated_service(create_service):
    """A daemon for one module whose calls are not dry runs, and so leave a history."""
    with create_service() as module_service:
        yield module_service
