import pytest
from support.control import ControlDriver
from support.postgres import PrivatePostgres, find_postgres

from phonoprint.daemon.store import Store
from phonoprint.model import Model

NO_FSYNC = ["-F"]  # these tests crash the server, never the operating system


@pytest.fixture
def dedicated_postgres(requires_server, require_dependency, tmp_path):
    """A server for one test, which may stop or kill it."""
    require_dependency(find_postgres(), "PostgreSQL")
    with PrivatePostgres(tmp_path / "postgres", NO_FSYNC) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(requires_server, require_dependency, tmp_path_factory):
    require_dependency(find_postgres(), "PostgreSQL")
    with PrivatePostgres(tmp_path_factory.mktemp("postgres"), NO_FSYNC) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def store(store_url):
    with Store(store_url) as store:
        yield store


@pytest.fixture
def driver(store, model, dev):
    return ControlDriver(store, model, dev)


@pytest.fixture(scope="session")
def other_model(other_model_file):
    return Model.load(other_model_file)


@pytest.fixture(scope="session")
def other_model_file(run_cli, simulated_directory, create_once):
    arguments = "train", simulated_directory / "train", "--method", "paper"
    return create_once("store-paper.npz", lambda path: run_cli(*arguments, "--model", path))
