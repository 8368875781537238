"""Libraries that are slow to import load only in the processes that use them."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        (
            "from phonoprint.daemon.cli import _build_app; _build_app()",
            {"numpy", "pika", "sqlalchemy"},
        ),
        (
            "import phonoprint.daemon.runtime.process, phonoprint.daemon.roles.router",
            {"numba", "sqlalchemy"},
        ),
        ("import phonoprint.daemon.client", {"numba", "sqlalchemy"}),
        ("import phonoprint.daemon.roles.phone", {"sklearn", "matplotlib", "alembic"}),
        ("import phonoprint.confidence.explanation", {"matplotlib"}),
    ],
)
def test_unused_libraries_stay_unloaded(code, unused):
    command = [sys.executable, "-P", "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "phonoprint" in loaded
    assert not loaded & unused
