"""The code in the docs and in docstrings runs as it is written."""

import doctest
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import phonoprint
from phonoprint.daemon.local.service import build_environment
from phonoprint.daemon.settings import Settings, load_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(page, *kinds):
    blocks = re.findall(r"^```([^\n]*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, code) for kind, code in blocks if kind in kinds]


def parametrize_pages(*kinds):
    pages = [page for page in PAGES if find_code_blocks(page, *kinds)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@parametrize_pages("python", "sh test")
def test_the_examples_of_a_page_run_in_order(
    page, create_service, simulated_directory, model_file, tmp_path
):
    for name in ("train", "dev"):
        shutil.copytree(simulated_directory / name, tmp_path / name)
    shutil.copy(model_file, tmp_path / "model.npz")
    program = [
        code if kind == "python" else f"__import__('subprocess').check_call({shell!r})"
        for kind, code in find_code_blocks(page, "python", "sh test")
        for shell in [["bash", "-eo", "pipefail", "-c", code]]
    ]
    with create_service() as service:
        env = build_environment(service.settings)
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
        command = [sys.executable, "-c", "\n".join(program)]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@parametrize_pages("toml")
def test_the_settings_in_a_page_load(page, tmp_path):
    for _, text in find_code_blocks(page, "toml"):
        (tmp_path / "settings.toml").write_text(text)
        assert load_settings(tmp_path / "settings.toml") != Settings()


def test_every_setting_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in Settings.__struct_fields__ if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_doctests_pass():
    names = {
        module.name
        for module in pkgutil.walk_packages(phonoprint.__path__, "phonoprint.")
        if not re.search("__main__|migrations", module.name)
    }
    outcomes = [doctest.testmod(import_module(name)) for name in sorted(names)]
    assert sum(outcome.attempted for outcome in outcomes) > 0
    assert sum(outcome.failed for outcome in outcomes) == 0
