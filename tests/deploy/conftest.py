"""Fixtures for the files in deploy/ and the programs that validate them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from phonoprint.daemon.local.service import build_environment

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SEARCH_PATH = os.pathsep.join(
    [
        str(Path(sys.executable).parent),  # this environment's `phonoprint`
        os.environ["PATH"],
        str(CACHE_DIRECTORY / "phonoprint/tools/bin"),  # installed by .ci/tools
    ]
)


@pytest.fixture(scope="session")
def deploy_directory(pytestconfig):
    return pytestconfig.rootpath / "deploy"


@pytest.fixture(scope="session")
def find_program(require_dependency):
    """`find_program(name)` returns the program's path, or skips the test."""
    return lambda name: require_dependency(
        shutil.which(name, path=SEARCH_PATH), f"{name}: run .ci/tools"
    )


@pytest.fixture(scope="session")
def run_program(find_program):
    """`run_program(name or Path, *arguments)` checks the exit `status`. `env` adds variables."""

    def run_and_check(program, *arguments, status=0, env=None, **subprocess_options):
        process = subprocess.run(
            [program if isinstance(program, Path) else find_program(program), *map(str, arguments)],
            env=build_environment({}) | {"PATH": SEARCH_PATH} | (env or {}),
            capture_output=True,
            text=True,
            **subprocess_options,
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process

    return run_and_check


@pytest.fixture(scope="session")
def dashboard(deploy_directory):
    return json.loads((deploy_directory / "grafana/dashboards/phonoprint.json").read_text())


@pytest.fixture(scope="session")
def panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]
