"""False and true `multiple_accounts` alerts, on the calls of `calls/dev`."""

import random
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.environment import Row, get_environment
from phonoprint.daemon.calibration.multiple_accounts import FailureScreener, record_alert
from phonoprint.daemon.control.operations import RequestExecutor
from phonoprint.daemon.store import Store
from phonoprint.data.call import Call, Phones
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.schemas.control import Import, Portable
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.samples import CallSample

_SAMPLE_SECONDS, _ACCOUNT_COUNT = 30.0, 50


def measure_multiple_accounts(shared_directory: Path) -> Iterator[Row]:
    """Treat every call as a failed attempt, in random order, under two patterns of claims."""
    environment = get_environment(shared_directory)
    yield from measure_alerts(environment.model, environment.dev, environment.directory)


def measure_alerts(model: Model, dataset: DataFolder, output_directory: Path) -> Iterator[Row]:
    """Count the alerts if each voice claims one account, and if each call claims a new one."""
    voices = dataset.utt2spk
    call_ids, accounts = list(voices), sorted(set(voices.values()))
    random.Random(0).shuffle(call_ids)
    claims = {call_id: accounts.index(voices[call_id]) for call_id in call_ids}
    alerts = _screen_calls(model, dataset, claims, output_directory / "own.db")
    yield "False alerts: each voice claims one account", f"{len(alerts)} of {len(claims)}", ""
    counts, third_attempts = Counter[str](), set()
    for call_id in call_ids:
        counts[voices[call_id]] += 1
        claims[call_id] = (claims[call_id] + counts[voices[call_id]]) % _ACCOUNT_COUNT
        if counts[voices[call_id]] == 3:
            third_attempts.add(call_id)
    alerts = _screen_calls(model, dataset, claims, output_directory / "others.db")
    detected = f"{len(alerts & third_attempts)} of {len(third_attempts)}"
    yield "Voices detected at their third account", detected, ""
    detected = f"{len({voices[call_id] for call_id in alerts})} of {len(third_attempts)}"
    yield "Voices detected at any attempt", detected, ""


def _screen_calls(
    model: Model, dataset: DataFolder, claims: Mapping[str, int], store_path: Path
) -> set[str]:
    """Return the ids of the calls that raise an alert. `claims` has each call's account index."""
    alerted_calls = set()
    speech = {key: dataset.calls[key].to_bytes() for key in list(dataset.utt2spk)[:2]}
    with Store(f"sqlite:///{store_path}") as store:
        for name in map(str, range(_ACCOUNT_COUNT)):
            record = Portable(speaker=name, person=name, calls=speech)
            assert RequestExecutor(store).execute_request(Import(id=name, record=record)).ok
        screener = FailureScreener(store)
        for time, (call_id, account) in enumerate(claims.items()):
            sample = CallSample(
                context=SessionContext(call_id, 0, model.version, None, 0.5),
                claim=str(account),
                outcome="reject",
                is_failure=True,
                call=_truncate_call(dataset.calls[call_id]).to_bytes(),
            )
            store.samples.save_sample(sample, now=time)
            for pending in screener.screen_failures(model, is_calibrated=True):
                alerted_calls.add(pending.alert.session)
                record_alert(store, pending)
    return alerted_calls


def _truncate_call(call: Call) -> Call:
    streams = {}
    for name, phones in call.streams.items():
        rows = phones.ends <= _SAMPLE_SECONDS
        scores = None if phones.log_likelihoods is None else phones.log_likelihoods[rows]
        streams[name] = Phones(
            phones.alphabet, phones.ids[rows], phones.starts[rows], phones.ends[rows], scores
        )
    return Call(streams, call.speech)
