"""An installed phonoprint works outside the checkout, with no extras."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run_command(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert process.returncode == 0, process.stderr
    return process


def assert_demo_output(output):
    assert re.search(r"Accepted [34] of 4 genuine", output)
    assert "Accepted 0 of 4 impostor" in output
    assert re.search(r"words .*\w\(0\.\d\d\)", output)


@pytest.fixture(scope="module")
def clone(require_dependency, tmp_path_factory):
    require_dependency(shutil.which("git") and (ROOT / ".git").exists(), "a git checkout")
    path = tmp_path_factory.mktemp("clone")
    run_command("git", "clone", "--quiet", ROOT, path)
    return path


@pytest.mark.timeout(1200)
def test_the_demo_runs_from_a_wheel_and_a_git_url_installs_the_same_files(
    clone, tmp_path, requires_server
):
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    wheel_files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = run_command(
        "git", "ls-files", "phonoprint", "schemas", "workers", "daemon", cwd=clone
    )
    assert wheel_files == {
        f"phonoprint/{name.removeprefix('phonoprint/')}"
        for name in sources.stdout.split()
        if not (clone / name).is_symlink()
    }

    bin_directory = tmp_path / "venv/bin"
    run_command(sys.executable, "-m", "venv", bin_directory.parent)
    run_command(bin_directory / "pip", "install", "--quiet", wheel)
    demo = run_command(bin_directory / "phonoprint", "demo", "--speed", "0", cwd=tmp_path)
    assert "simulated" in demo.stderr
    assert_demo_output(demo.stdout)

    target = tmp_path / "from-git"
    run_command(
        bin_directory / "pip", "install", "--no-deps", "--target", target, f"git+{clone.as_uri()}"
    )
    assert all(
        (target / name).read_bytes() == zipfile.ZipFile(wheel).read(name) for name in wheel_files
    )


def test_the_demo_runs_on_real_speech(run_cli, shared_directory, tmp_path, requires_server):
    assert_demo_output(
        run_cli("demo", "--corpus", shared_directory / "corpus", "--speed", 0, cwd=tmp_path).stdout
    )
    assert list(tmp_path.iterdir()) == []
