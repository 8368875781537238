"""The Dockerfile, the scripts and the systemd units, each checked by its linter."""

import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from support.service import Service, wait_until


def test_hadolint_accepts_the_dockerfile_whose_user_is_not_root(run_program, deploy_directory):
    run_program("hadolint", deploy_directory / "Dockerfile")
    dockerfile = (deploy_directory / "Dockerfile").read_text()
    assert re.findall(r"^USER (.*)", dockerfile, re.M) == ["10001:10001"]


def test_the_build_context_contains_only_the_package_and_its_link_targets(deploy_directory):
    root = deploy_directory.parent
    lines = (root / ".dockerignore").read_text().splitlines()
    patterns = [line for line in lines if not line.startswith("#")]
    readme = tomllib.loads((root / "pyproject.toml").read_text())["project"]["readme"]
    links = [path for path in (root / "phonoprint").iterdir() if path.is_symlink()]
    # COPY preserves a link, so it must be relative to resolve inside the image.
    assert links and all(link.readlink() == Path("..", link.name) for link in links)
    assert patterns[0] == "*"
    included = {pattern.removeprefix("!") for pattern in patterns if pattern.startswith("!")}
    assert included == {"pyproject.toml", readme, "phonoprint", *(link.name for link in links)}


def test_shellcheck_accepts_the_scripts(run_program, deploy_directory):
    run_program(
        "shellcheck",
        deploy_directory / "make-secrets",
        deploy_directory / "demo-traffic",
        deploy_directory / "rabbitmq/definitions.sh",
        deploy_directory.parent / ".ci/tools",
    )


@pytest.fixture
def unit_directory(deploy_directory, tmp_path):
    """The systemd files, with their paths rewritten to `tmp_path` and this environment."""
    for path in (deploy_directory / "systemd").iterdir():
        text = path.read_text().replace("/opt/phonoprint", sys.prefix)
        text = re.sub("/(etc|var/lib|var/cache)/phonoprint", str(tmp_path), text)
        (tmp_path / path.name).write_text(text)
    return tmp_path


def test_systemd_accepts_the_units_without_a_warning(run_program, unit_directory):
    process = run_program("systemd-analyze", "verify", *unit_directory.glob("*.service"))
    assert "phonoprint" not in process.stderr
    run_program(
        "systemd-analyze",
        "security",
        "--offline=true",
        "--threshold=20",
        unit_directory / "phonoprint.service",
    )


def test_systemd_creates_the_service_user(run_program, unit_directory):
    (unit_directory / "etc").mkdir()
    run_program(
        "systemd-sysusers", "--root", unit_directory, unit_directory / "phonoprint.sysusers"
    )
    assert re.fullmatch("phonoprint:.*nologin\n", (unit_directory / "etc/passwd").read_text())


def test_the_units_commands_serve_and_roll_out_a_model(
    unit_directory, broker, run_cli, model, model_file
):
    def get_arguments(unit):
        command = re.search("^ExecStart=(.*)", (unit_directory / unit).read_text(), re.M)[1]
        return shlex.split(command)[1:]

    config = unit_directory / "phonoprint.toml"
    assert get_arguments("phonoprint.service") == ["serve", "--config", str(config)]
    (unit_directory / "model.npz").symlink_to(model_file)
    settings = {"broker": broker.url, "namespace": "systemd", "partitions": 1}
    with Service(unit_directory / "serve.log", config=config, **settings) as service:
        run_cli(*get_arguments("phonoprint-model.service"))
        wait_until(lambda: service.get_metric("model", version=model.version) == 2)
        assert service.stop() == 0
    assert (unit_directory / "phonoprint.db").exists()
