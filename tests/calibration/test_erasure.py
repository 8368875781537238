"""Deletion and opt-out reach the adapted models."""

import pytest

from phonoprint.daemon.calibration.adapter import ERASURE_BATCH_SECONDS
from phonoprint.errors import BadInput
from phonoprint.schemas.control import Delete, OptOut


def list_versions(deployment):
    return [entry.version for entry in deployment.store.models.list_models()]


def read_store_files(deployment):
    return b"".join(path.read_bytes() for path in deployment.path.parent.glob("store.db*"))


def test_removals_are_batched_into_one_adaptation_and_the_old_model_is_erased(adapted):
    old_model, (first, second, *_) = adapted.active_model, adapted.names
    adapted.execute_request(Delete, speaker=first)
    assert adapted.run_monitor().adaptation is None
    adapted.execute_request(OptOut, speaker=second)
    assert adapted.run_monitor(after_seconds=ERASURE_BATCH_SECONDS).adaptation == "activated"
    new_model = adapted.active_model
    assert [new_model.speaker.contains_customer(name) for name in adapted.names[:3]] == [0, 0, 1]
    with pytest.raises(BadInput, match="contains a removed customer"):
        adapted.store.models.activate_model(old_model.version)
    assert adapted.store.models.get_previous_version() != old_model.version

    old_archive, new_archive = old_model.to_bytes(), new_model.to_bytes()
    offsets = range(0, len(old_archive) - 64, len(old_archive) // 200)
    fragments = [old_archive[offset : offset + 64] for offset in offsets]
    fragments = [part for part in fragments if len(set(part)) > 30 and part not in new_archive]
    content = read_store_files(adapted)
    assert sum(part in content for part in fragments) > 0.9 * len(fragments) > 0
    adapted.run_monitor(after_seconds=15)
    adapted.run_monitor(after_seconds=60)
    assert old_model.version not in list_versions(adapted)
    content = read_store_files(adapted)
    assert not any(part in content for part in fragments)
    assert [outcome for outcome, _ in adapted.list_model_events()] == [
        "activated",
        "revoked",
        "activated",
        "removed",
    ]


def test_a_revoked_model_stays_while_a_call_or_queued_evidence_may_use_it(adapted):
    version, sessions = adapted.active_model.version, adapted.store.sessions
    options = {"epoch": sessions.acquire_partition("queue").epoch, "header": b""}
    sessions.save_checkpoint("queue", sessions={"call": b"\0" + version.encode()}, **options)
    adapted.execute_request(Delete, speaker=adapted.names[0])
    for _ in range(3):
        adapted.run_monitor(after_seconds=ERASURE_BATCH_SECONDS)
    assert version in list_versions(adapted)
    sessions.save_checkpoint("queue", sessions={"call": None}, **options)
    adapted.has_backlog = True
    for _ in range(2):
        adapted.run_monitor(after_seconds=60)
    assert version in list_versions(adapted)
    adapted.has_backlog = False
    adapted.run_monitor(after_seconds=15)
    assert version not in list_versions(adapted)


def test_with_too_few_customers_left_the_service_falls_back_and_accepts_nobody(adapted):
    for name in adapted.names[:5]:
        adapted.execute_request(Delete, speaker=name)
    result = adapted.run_monitor(after_seconds=ERASURE_BATCH_SECONDS)
    assert (result.adaptation, adapted.active_model.speaker) == ("fallback", None)
    assert adapted.get_offset() is None


def test_a_deletion_reaches_an_inactive_model(adapted):
    version, models = adapted.active_model.version, adapted.store.models
    models.roll_back_model(models.get_previous_version())
    adapted.execute_request(Delete, speaker=adapted.names[0])
    for _ in range(3):
        adapted.run_monitor(after_seconds=60)
    assert version not in list_versions(adapted)
    assert adapted.active_model.speaker is None  # the rollback still holds


def test_deleting_a_customer_who_is_not_in_the_model_revokes_nothing(adapted):
    adapted.enroll_customers(adapted.names[18:19])
    adapted.execute_request(Delete, speaker=adapted.names[18])
    assert adapted.run_monitor(after_seconds=ERASURE_BATCH_SECONDS).adaptation is None
    assert adapted.list_model_events() == [("activated", "not_calibrated")]
    assert adapted.store.speakers.list_removals() == []
