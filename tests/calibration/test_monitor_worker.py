"""The monitor's role in a running service of two hosts."""

import pytest
from support.messages import create_playback, find_trial
from support.service import wait_until

from phonoprint.daemon.store import Store
from phonoprint.daemon.store.calibrations import StoredCheck
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.schemas.codec import RESULTS


@pytest.fixture(scope="module")
def hosts(create_service):
    """A host with every role, and a second one that has only a standby monitor."""
    with create_service() as first:
        wait_until(lambda: first.get_metric("calibrated") == 1, 120)
        shared = {name: first.settings[name] for name in ("store", "namespace")}
        roles = ("phone_workers", "fusion_workers", "routers", "control_workers")
        with create_service(**shared, **dict.fromkeys(roles, 0)) as second:
            yield first, second


def test_a_voice_that_fails_on_three_accounts_raises_one_alert(hosts, dev):
    service, _ = hosts
    fraudster, *accounts = dev.enroll
    with service.create_client() as client, Store(service.settings["store"]) as store:
        for count, (call_id, claim) in enumerate(
            zip(dev.enroll[fraudster], accounts[:3], strict=True), 1
        ):
            call = ReplayCall(create_playback(dev, call_id), claim)
            (session,) = replay_calls(client, [call], 0, dry_run=False)
            wait_until(lambda count=count: len(store.samples.list_samples()) == count)
        wait_until(lambda: service.get_metric("alerts_total", kind="multiple_accounts") == 1)
        (record,) = store.audit.iter_records(kind="alert")
    (message,) = service.drain_queue(service.names.qualify_name("alerts"))
    assert RESULTS.decode(message.body).id == f"{session.id}/alert-multiple_accounts"
    assert (record.session, record.outcome) == (session.id, "multiple_accounts")


def test_a_failed_live_check_reaches_an_open_call(hosts, dev, model):
    service, _ = hosts
    trial = find_trial(dev, target=True)
    playback = create_playback(dev, trial.call)
    with service.create_client() as client, Store(service.settings["store"]) as store:
        session = client.follow(playback.create_open_message("open", trial.model))
        steps = playback.play(session)
        next(steps)
        wait_until(lambda: service.get_metric("open_sessions") >= 1)
        client.poll(2)  # the claim is looked up within a second
        check = StoredCheck(threshold_offset=None, reason="shifted")
        store.calibrations.save_check(model.version, None, "live", check)
        wait_until(lambda: 'cause="live_check"' in service.get_endpoint("/metrics").text)
        client.poll(3)  # the phone worker polls the store every second
        list(steps)
        list(session.results(60))
    assert session.decision.outcome == "not_calibrated"


def test_the_standby_monitor_works_only_after_the_active_one_has_stopped(hosts):
    first, second = hosts
    assert second.get_metric("customers", state="enrolled") == 0
    first.stop()
    wait_until(lambda: second.get_metric("customers", state="enrolled") == 6)
