"""The queries of the monitor, on both databases."""

from msgspec.structs import replace

from phonoprint.daemon.store import AuditRecord
from phonoprint.daemon.store.calibrations import MAX_SAMPLES_PER_GROUP, StoredCheck
from phonoprint.daemon.store.models import Population
from phonoprint.daemon.store.speakers import Enrollment, SpeakerChange
from phonoprint.model import Model
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.samples import CallSample


def test_a_check_replaces_the_one_of_its_model_rate_and_kind(store):
    first, second = (StoredCheck(threshold_offset=offset, reason="") for offset in (0.5, None))
    for rate, check in ((None, first), (0.02, first), (None, second)):
        store.calibrations.save_check("version", rate, "live", check)
    assert store.calibrations.get_checks("version", None) == {"live": second}
    assert store.calibrations.get_offsets() == {
        ("version", 0.0, "live", None),
        ("version", 0.02, "live", 0.5),
    }


def test_the_oldest_samples_are_evicted_and_the_rest_expire(store):
    change = SpeakerChange("name", False, None, AuditRecord(kind="enrol"))
    store.speakers.save_enrollment(change, Enrollment("name", {"call": b"speech"}, None))
    assert len(store.calibrations.list_newest_revisions(5)) == 1
    context = SessionContext("", 0, "version", None, 0.5)
    for index in range(MAX_SAMPLES_PER_GROUP + 1):
        sample = CallSample(
            context=replace(context, session=f"call\0{index}"),
            claim="name",
            outcome="reject",
            is_failure=True,
            call=b"speech",
        )
        store.samples.save_sample(sample, now=index)
    entries = store.samples.list_samples()
    assert [entry.time for entry in entries] == list(range(1, MAX_SAMPLES_PER_GROUP + 1))
    assert store.samples.get_sample(entries[-1].id) == sample
    store.samples.delete_expired_samples(now=86_400)
    assert store.samples.list_samples() == []


def test_a_model_is_in_use_while_a_session_or_a_header_names_it(store):
    epoch = store.sessions.acquire_partition("queue").epoch
    sessions = {"call": b"\0\xffsession-model"}
    store.sessions.save_checkpoint("queue", epoch=epoch, header=b"header-model", sessions=sessions)
    versions = ("session-model", "header-model", "other-model")
    assert list(map(store.models.is_model_in_checkpoints, versions)) == [True, True, False]


def test_an_adapted_model_is_stored_revoked_and_removed(store, model, monkeypatch):
    default = Model.default()
    monkeypatch.setattr(type(model.speaker), "adapted_customer_count", 20)  # saves an adaptation
    store.models.register_model(model, Population(revision=7, customer_count=25))
    store.models.activate_model(model.version)
    store.models.configure_model(default)
    assert store.models.load_model(model.version).to_bytes() == model.to_bytes()
    adapted = store.models.get_adapted_models()[model.version]
    assert (adapted.change_cursor, adapted.customer_count, adapted.revoked) == (7, 25, None)
    assert [entry.status for entry in store.models.list_models()] == ["previous", "active"]
    store.models.revoke_model(model.version)
    assert [entry.status for entry in store.models.list_models()] == ["revoked", "active"]
    store.models.remove_model(model.version, is_unused=True)
    assert (store.models.get_adapted_models(), store.models.get_rollback_time()) == ({}, None)
