"""Builds messages and inspects results, for tests of sessions."""

from dataclasses import dataclass, field, replace
from itertools import batched

import msgspec
import numpy as np

from phonoprint.data.call import Call, Phones
from phonoprint.schemas.capture import CaptureReply, CaptureRequest
from phonoprint.schemas.codec import INPUTS
from phonoprint.schemas.results import Alert, Decision, Summary
from phonoprint.schemas.writer import SessionWriter
from phonoprint.workers.accounts import ClaimedAccount
from phonoprint.workers.engine import Engine
from phonoprint.workers.fusion.state_machine import FusionStateMachine
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback
from phonoprint.workers.phone.session_input import RejectedChunk
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy


def get_utterances(directory, call):
    """Return the utterances of the call with id `call`."""
    return [utterance for call_id, utterance in directory.utterances if call_id == call]


def create_playback(directory, call, **options):
    """Return a playback of the phones and words of the call with id `call`."""
    return CallPlayback(directory.calls[call], get_utterances(directory, call), **options)


def build_messages(playback, session="call", claim=None, **options):
    """Return every message of `playback`, in order. `options` are other fields of `Open`."""
    messages = []
    open_message = playback.create_open_message(session, claim, **options)
    for _ in playback.play(SessionWriter(open_message, messages.append)):
        pass
    return messages


def shift_call(call, seconds, after_seconds=-1):
    """Return `call` with `seconds` added to the records that start after `after_seconds`."""

    def shift_times(stream):
        offsets = seconds * (stream.starts > after_seconds)
        return replace(stream, starts=stream.starts + offsets, ends=stream.ends + offsets)

    return Call(
        {stream: shift_times(phones) for stream, phones in call.streams.items()},
        embeddings={stream: shift_times(each) for stream, each in call.embeddings.items()},
    )


def repeat_call(call, repeat_count):
    """Return a call that contains the phones of `call` `repeat_count` times in succession."""
    call_seconds = np.ceil(max(phones.ends[-1] for phones in call.streams.values()))

    def repeat_phones(phones):
        offsets = np.repeat(np.arange(repeat_count) * call_seconds, len(phones))
        return Phones(
            alphabet=phones.alphabet,
            ids=np.tile(phones.ids, repeat_count),
            starts=np.tile(phones.starts, repeat_count) + offsets,
            ends=np.tile(phones.ends, repeat_count) + offsets,
            log_likelihoods=np.tile(phones.log_likelihoods, repeat_count),
        )

    return Call({stream: repeat_phones(phones) for stream, phones in call.streams.items()})


def find_trial(directory, target):
    """Return the first target or nontarget trial among those with the most enrollment calls."""
    max_call_count = max(map(len, directory.enroll.values()))
    return next(
        trial
        for trial in directory.trials
        if trial.target == target and len(directory.enroll[trial.model]) == max_call_count
    )


def create_engine(model, directory, speakers, policy=None):
    """Return an engine with `speakers` enrolled from `directory`."""
    engine = Engine(model, policy)
    for speaker in speakers:
        engine.enrol(speaker, [directory.calls[call_id] for call_id in directory.enroll[speaker]])
    return engine


def create_account(model, directory, speaker, threshold_offset=0.0, **fields):
    """Return the lookup result of `speaker`, enrolled from `directory`."""
    calls = {call_id: directory.calls[call_id] for call_id in directory.enroll[speaker]}
    return ClaimedAccount(
        [model.speaker.enroll_speaker(calls, speaker)], threshold_offset, **fields
    )


def send_messages(engine, messages):
    """Send `messages` one at a time, and return all results."""
    results = []
    for message in messages:
        engine.send(message)
        results += engine.results()
    return results


@dataclass
class StateMachineOutputs:
    """Everything that the two state machines output in `run_state_machines`."""

    evidence: list = field(default_factory=list)
    capture_replies: list = field(default_factory=list)
    rejected_chunks: list = field(default_factory=list)
    samples: list = field(default_factory=list)
    results: list = field(default_factory=list)
    records: list = field(default_factory=list)


def run_state_machines(
    model,
    messages,
    account=None,
    *,
    flush_interval=1,
    restores_state=False,
    transform_evidence=None,
):
    """Process `messages` and capture requests, answering every lookup with `account`.

    With `restores_state`, the phone state machine is restored from its rows after each flush.
    """
    registry, outputs, rows = ModelRegistry(model), StateMachineOutputs(), {}
    machine = PhoneStateMachine(registry, Policy())
    destinations = {CaptureReply: outputs.capture_replies, RejectedChunk: outputs.rejected_chunks}
    for batch in batched(messages, flush_interval, strict=False):
        for message in batch:
            if isinstance(message, CaptureRequest):
                machine.request_capture(message)
            else:
                machine.receive_message(INPUTS.validate_message(message).message)
        machine.set_accounts(
            model, dict.fromkeys(machine.get_pending_claims().get(model, ()), account)
        )
        for payload, _ in machine.flush():
            destinations.get(type(payload), outputs.evidence).append(payload)
        outputs.samples += machine.pop_call_samples()
        if restores_state:
            rows |= machine.take_snapshot()
            machine = PhoneStateMachine(registry, Policy(), header=machine.header, rows=rows)
    fusion_machine = FusionStateMachine(registry, Policy())
    for evidence in outputs.evidence:
        fusion_machine.receive_evidence(
            transform_evidence(evidence) if transform_evidence else evidence
        )
    outputs.results = [output.payload.result for output in fusion_machine.flush()]
    outputs.records = fusion_machine.pop_history_records()
    return outputs


def advance_clock(engine, seconds):
    """Advance the clock in steps of one second, and return all results."""
    results = []
    for _ in range(seconds):
        engine.tick(1)
        results += engine.results()
    return results


def index_by_id(results):
    """Index results by id, with the session id removed so that sessions can be compared."""
    indexed = {}
    for result in results:
        *_, name = result.id.rpartition("/")
        normalized = msgspec.structs.replace(result, id=name, session="")
        assert indexed.setdefault(name, normalized) == normalized, f"{result.id} has two contents"
    return indexed


def get_decision(results):
    """Return the only decision in `results`."""
    (decision,) = [result for result in results if isinstance(result, Decision)]
    return decision


def get_summary(results):
    """Return the only summary in `results`."""
    (summary,) = [result for result in results if isinstance(result, Summary)]
    return summary


def get_alert_kinds(results):
    """Return the kind of each alert in `results`."""
    return [result.kind for result in results if isinstance(result, Alert)]
