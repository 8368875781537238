import pytest
from support.runtime import FakePublisher, ManualContext


@pytest.fixture
def context(tmp_path):
    """A worker context with a manual clock, manual background jobs and an SQLite store."""
    context = ManualContext(store=f"sqlite:///{tmp_path / 'store.db'}")
    with context.store:
        yield context


@pytest.fixture
def publisher():
    return FakePublisher()
