"""The stored checks, the samples of live calls, and the alert on several accounts."""

import pytest

from phonoprint.daemon.calibration.multiple_accounts import record_alert
from phonoprint.daemon.calibration.thresholds import is_check_fresh
from phonoprint.daemon.control.customers import load_customers
from phonoprint.daemon.store.calibrations import (
    MAX_SAMPLES_PER_GROUP,
    SAMPLE_LIFETIME_SECONDS,
    StoredCheck,
)
from phonoprint.data.call import Call, Phones
from phonoprint.schemas.control import Delete, Import, Portable
from phonoprint.speaker.calibration_check import check_calibration


def save_live_check(deployment, offset):
    check = StoredCheck(threshold_offset=offset, reason="shifted", measured_rate=0.2)
    deployment.store.calibrations.save_check(deployment.active_model.version, None, "live", check)


@pytest.mark.parametrize(
    ("checked", "current", "expected"),
    [
        (range(3), range(3), True),
        (range(19), range(20), False),
        (range(20), range(21), True),
        (range(20), range(22), False),
        (range(200), range(19, 219), True),
        (range(200), range(20, 220), False),
        (range(30), range(27), False),
    ],
)
def test_a_check_is_fresh_until_a_tenth_of_twenty_or_more_accounts_change(
    checked, current, expected
):
    check = StoredCheck(threshold_offset=0.0, reason="", revisions=tuple(checked))
    assert is_check_fresh(check, current) == expected


def test_a_lookup_after_an_enrollment_checks_the_new_population_without_a_monitor(adapted):
    model = adapted.active_model
    adapted.enroll_customers(adapted.names[18:24])
    expected = check_calibration(model.speaker, load_customers(adapted.store, model, 200), 0.02)
    assert adapted.get_offset(0.02) == expected.threshold_offset
    adapted.get_offset()
    assert (
        adapted.store.calibrations.get_checks(model.version, None)["enrollment"].customer_count
        == 24
    )


def test_the_stricter_check_applies_except_to_a_dry_run(adapted):
    enrollment_offset = adapted.get_offset()
    for live_offset, expected in ((0.0, enrollment_offset), (5.0, 5.0), (None, None)):
        save_live_check(adapted, live_offset)
        assert adapted.get_offset() == expected
        assert adapted.get_offset(dry_run=True) == enrollment_offset


def test_live_calls_through_a_new_recognizer_fail_the_live_check(adapted):
    def merge_labels(call):
        streams = {}
        for name, phones in call.streams.items():
            kept, *merged = sorted(phones.alphabet, reverse=True)[:4]
            alphabet = [kept if label in merged else label for label in phones.alphabet]
            labels = [alphabet[index] for index in phones.ids]
            streams[name] = Phones.from_labels(
                labels, phones.starts, phones.ends, phones.log_likelihoods
            )
        return Call(streams, call.speech)

    adapted.restart_monitor(auto_adapt=False)
    for name in adapted.names[18:]:
        calls = {f"{name}-{i}": merge_labels(adapted.get_call(name, i)) for i in range(2)}
        speech = {call_id: call.to_bytes() for call_id, call in calls.items()}
        adapted.execute_request(Import, record=Portable(speaker=name, person=name, calls=speech))
        adapted.save_sample(name, name, merge_labels(adapted.get_call(name)))
    live_check = adapted.run_monitor().status.live
    assert live_check.threshold_offset is None
    assert live_check.measured_rate > 0.02


def test_only_enough_new_samples_lift_a_stop(adapted):
    save_live_check(adapted, None)
    adapted.restart_monitor()
    adapted.save_sample("first", adapted.names[0], adapted.get_call(adapted.names[0]))
    result = adapted.run_monitor(after_seconds=SAMPLE_LIFETIME_SECONDS)
    assert (result.adaptation, result.status.cause) == ("failed", "live_check")
    assert adapted.get_offset() is None

    for name in adapted.names[:18]:
        adapted.save_sample(name, name, adapted.get_call(name))
    status = adapted.run_monitor(after_seconds=30).status
    assert status.cause == "none"
    assert status.live.measured_rate <= 0.02
    assert adapted.get_offset() == status.threshold_offset


def test_samples_are_bounded_expire_and_are_deleted_with_the_account(deployment):
    first, second = deployment.names[:2]
    deployment.enroll_customers([first, second])
    deployment.save_sample("failure", second, Call({}), is_failure=True)
    deployment.save_sample("unknown", "nobody", Call({}))
    for index in range(MAX_SAMPLES_PER_GROUP + 2):
        deployment.save_sample(str(index), first, Call({}))
    deployment.save_sample("failure", second, Call({}), is_failure=True)  # a redelivery
    sample_ids = [entry.id for entry in deployment.store.samples.list_samples()]
    assert (sample_ids[:2], len(sample_ids)) == (["failure/1", "2/1"], MAX_SAMPLES_PER_GROUP + 1)
    deployment.execute_request(Delete, speaker=first)
    assert [entry.claim for entry in deployment.store.samples.list_samples()] == [second]
    deployment.run_monitor(after_seconds=SAMPLE_LIFETIME_SECONDS)
    assert deployment.store.samples.list_samples() == []


def test_one_voice_that_fails_on_a_third_account_raises_one_alert(adapted):
    fraudster, *strangers = adapted.names[20:26]
    first, second, third = adapted.names[:3]

    def screen_failure(session, claim, call):
        adapted.save_sample(session, claim, call, is_failure=True)
        return adapted.run_monitor().alerts

    for stranger, claim in zip(strangers, adapted.names, strict=False):
        assert screen_failure(stranger, claim, adapted.get_call(stranger)) == []
    for index, claim in enumerate([first, first, second]):
        assert screen_failure(str(index), claim, adapted.get_call(fraudster, index)) == []
    (pending,) = screen_failure("last", third, adapted.get_call(fraudster, 3))
    assert (pending.alert.id, pending.alert.claim) == ("last/alert-multiple_accounts", third)
    assert adapted.run_monitor().alerts == [pending]  # until the broker has confirmed it
    record_alert(adapted.store, pending)
    assert screen_failure("last", third, adapted.get_call(fraudster, 3)) == []
    (record,) = adapted.store.audit.iter_records(kind="alert")
    assert (record.session, record.speaker, record.outcome) == ("last", third, "multiple_accounts")
