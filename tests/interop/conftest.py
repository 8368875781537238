import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run_node(require_dependency, request):
    """`run_node(script, ...)` runs a copy of `script`, with the dependencies of its directory."""
    require_dependency(shutil.which("node") and shutil.which("npm"), "Node.js and npm")

    def run_script(script, *arguments, **options):
        source = ROOT / script
        directory = request.config.cache.mkdir(f"node-{source.parent.name}")
        shutil.copy(source, directory)
        shutil.copy(source.with_name("package.json"), directory)
        install_command = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline"]
        subprocess.run(install_command, cwd=directory, check=True, capture_output=True)
        command = ["node", directory / source.name, *arguments]
        process = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_script
