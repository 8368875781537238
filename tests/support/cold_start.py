"""A deployment that starts with an empty store and no model, for a test and a benchmark."""

import secrets
import statistics

from support.service import Service, wait_until

from phonoprint.daemon.calibration.adapter import has_grown
from phonoprint.daemon.calibration.status import load_status
from phonoprint.daemon.control_client import ControlClient
from phonoprint.daemon.store import Store
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.schemas.control import Import, Portable
from phonoprint.workers.offline.playback import CallPlayback

_ADAPTATION_TIMEOUT_SECONDS = 300
_CALLS_PER_BATCH = 500


def create_empty_service(broker_url, directory):
    """Return a service with a new namespace and store, and no model."""
    return Service(
        directory / "serve.log",
        broker=broker_url,
        store=f"sqlite:///{directory / 'store.db'}",
        namespace=f"cold-{secrets.token_hex(4)}",
        partitions=2,
        result_queues="alerts",
    )


def group_calls_by_speaker(dataset):
    """Return the call ids of each speaker in `utt2spk`."""
    call_ids = {}
    for call_id, speaker in dataset.utt2spk.items():
        call_ids.setdefault(speaker, []).append(call_id)
    return call_ids


def enroll_over_bus(service, dataset, call_ids_by_name):
    """Enroll each name through the control worker, and return the replies."""
    with ControlClient(service.loaded_settings) as client:
        correlation_ids = []
        for name, call_ids in call_ids_by_name.items():
            calls = {call_id: dataset.calls[call_id].to_bytes() for call_id in call_ids}
            record = Portable(speaker=name, person=name, calls=calls)
            correlation_ids.append(client.send(Import(id=secrets.token_hex(8), record=record)))
        return [client.reply(correlation_id) for correlation_id in correlation_ids]


def wait_until_adapted(service):
    """Wait until every worker uses an adapted model that the population has not outgrown."""
    with Store(service.settings["store"]) as store:

        def is_adapted():
            version = store.models.get_active_version()
            adapted = store.models.get_adapted_models().get(version)
            status = load_status(store, version, None, store.speakers.count_accounts())
            return (
                adapted
                and len(status.enrollment.revisions) >= 0.9 * status.customer_count
                and not has_grown(adapted, status)
                and service.get_metric("model", version=version) == 2
                and service.get_metric("calibrated") == 1
            )

        wait_until(is_adapted, _ADAPTATION_TIMEOUT_SECONDS)


def measure_accept_rate(service, dataset, trials):
    """Replay `trials` as dry runs, and return the fraction that is accepted."""
    playbacks = {
        call_id: CallPlayback(dataset.calls[call_id], step_seconds=30.0)
        for call_id in {trial.call for trial in trials}
    }
    calls = [ReplayCall(playbacks[trial.call], trial.model) for trial in trials]
    outcomes = []
    for start in range(0, len(calls), _CALLS_PER_BATCH):
        with service.create_client() as client:
            batch = calls[start : start + _CALLS_PER_BATCH]
            sessions = replay_calls(client, batch, 0, show_progress=False)
        outcomes += [session.decision.outcome for session in sessions]
    return statistics.mean(outcome == "accept" for outcome in outcomes)
