import pytest
from support.messages import build_messages, create_engine, create_playback, find_trial


@pytest.fixture(scope="session")
def target_trial(dev):
    return find_trial(dev, target=True)


@pytest.fixture
def engine(model, dev, target_trial):
    return create_engine(model, dev, [target_trial.model])


@pytest.fixture
def messages(dev, target_trial):
    """A genuine caller's whole session, with words, as a dry run so that it can be repeated."""
    playback = create_playback(dev, target_trial.call)
    return build_messages(playback, claim=target_trial.model, dry_run=True)
