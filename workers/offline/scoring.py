"""Scores a data directory with the daemon's phone state machine and decision rule."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import NamedTuple

from phonoprint.data.call import Call
from phonoprint.errors import BadFile, EnrolmentRefused
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.progress import track
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.evidence import SpeakerEvidence, WordEvidence
from phonoprint.schemas.messages import Utterance
from phonoprint.schemas.results import Outcome, ScoredWord
from phonoprint.schemas.writer import SessionWriter
from phonoprint.speaker.options import MAX_CHECKED_CUSTOMERS
from phonoprint.workers.accounts import ClaimedAccount
from phonoprint.workers.fusion.session_decision import (
    PointScores,
    SessionDecision,
    evaluate_evidence,
)
from phonoprint.workers.fusion.word_results import build_confidence_fields
from phonoprint.workers.memory_accounts import compute_threshold_offset
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.offline.playback import CallPlayback, create_word_playbacks
from phonoprint.workers.phone.session import PhoneOutput
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy
lazy from phonoprint.speaker import Voiceprint
lazy from phonoprint.speaker.customers import Customer

log = logging.getLogger(__name__)
_STEP_SECONDS = 90.0  # results do not depend on it; long chunks are faster
_BATCH_CLAIM = "batch"
_THREAD_COUNT = 2  # the kernels release the GIL for about half of the time
type _Voiceprint = Voiceprint  # a NamedTuple would resolve the bare name, and so load the module


class TrialResult(NamedTuple):
    """The score over a whole test call, and the decision with its time on the call's clock."""

    model: str
    call: str
    score: float  # 0 if there is no voiceprint
    decision: Outcome
    decided_at: float
    speech_seconds: float = 0.0  # at the decision

    def format_line(self) -> str:
        """Return the line that `phonoprint score` prints."""
        return f"{self.model} {self.call} {self.score:.6f} {self.decision}"


class EnrolledModels(NamedTuple):
    """The voiceprints of a directory by model name, and the result of checking the calibration."""

    voiceprints: Mapping[str, _Voiceprint]
    threshold_offset: float | None


def enroll_models(
    model: Model, directory: DataFolder, false_accept_rate: float | None = None
) -> EnrolledModels:
    """Enroll the models that the trials name or the calibration check needs, omitting refusals."""
    speaker_model = model.require_speaker()
    speaker_model.create_sequential_test(false_accept_rate)  # validate the rate before enrollment

    @cache
    def enroll_customer(name: str) -> Customer | None:
        calls = {call_id: directory.calls[call_id] for call_id in directory.enroll[name]}
        person = directory.get_speaker(name)
        try:
            return Customer(name, person, calls, speaker_model.enroll_speaker(calls, person))
        except EnrolmentRefused as error:
            log.warning("%s is not enrolled: %s", name, error)
            return None

    names = dict.fromkeys(trial.model for trial in directory.trials)
    customers = filter(None, _map_in_threads(enroll_customer, names, "Enrolling"))
    newest_first = filter(None, map(enroll_customer, reversed(list(directory.enroll))))
    checked_customers = list(islice(newest_first, MAX_CHECKED_CUSTOMERS))[::-1]
    return EnrolledModels(
        {customer.name: customer.voiceprint for customer in customers if customer.voiceprint},
        compute_threshold_offset(model, checked_customers, false_accept_rate),
    )


def score_trials(
    model: Model,
    directory: DataFolder,
    max_seconds: float | None = None,
    false_accept_rate: float | None = None,
    *,
    enrolled: EnrolledModels | None = None,
    stream_names: Container[str] | None = None,
) -> list[TrialResult]:
    """Return one result per trial, in order, from the first `max_seconds` of each test call.

    Each call is processed once, against the voiceprints of all its trials. `enrolled` reuses a
    result of `enroll_models`. `stream_names` limits the streams of the test calls.
    """
    speaker_model = model.require_speaker()
    voiceprints, threshold_offset = enrolled or enroll_models(model, directory, false_accept_rate)
    claims_by_call: dict[str, dict[str, None]] = {}
    for trial in directory.trials:
        if trial.model in voiceprints:
            claims_by_call.setdefault(trial.call, {})[trial.model] = None

    def score_call(call_id: str) -> list[TrialResult]:
        claims, call = claims_by_call[call_id], directory.calls[call_id]
        if stream_names is not None:
            call = _select_streams(call, stream_names)
        elif call.streams:  # a model without these embeddings is no reason for a warning
            call = _select_streams(call, [*call.streams, *speaker_model.stream_names])
        playback = CallPlayback(call, step_seconds=_STEP_SECONDS, max_seconds=max_seconds)
        account = ClaimedAccount([voiceprints[claim] for claim in claims], threshold_offset)
        outputs = _run_phone_session(
            model, directory, call_id, playback, account, false_accept_rate
        )
        items = [output for output in outputs if isinstance(output, SpeakerEvidence)]
        scores = evaluate_evidence(speaker_model, false_accept_rate, items, len(claims))
        return [
            _decide_trial(claim, call_id, items, scores[index :: len(claims)], index)
            for index, claim in enumerate(claims)
        ]

    results = {
        (result.model, result.call): result
        for call_results in _map_in_threads(score_call, claims_by_call, "Scoring calls")
        for result in call_results
    }
    return [
        results.get((trial.model, trial.call))
        or TrialResult(trial.model, trial.call, score=0.0, decision="not_enrolled", decided_at=0.0)
        for trial in directory.trials
    ]


def score_words(
    model: Model, directory: DataFolder
) -> dict[str, dict[Utterance, list[ScoredWord]]]:
    """Return the scored words of each utterance, by call id."""
    playbacks = create_word_playbacks(directory.calls, directory.utterances, _STEP_SECONDS)
    return {
        call_id: {
            playback.utterances[output.index]: build_confidence_fields(model.confidence, output)[
                "words"
            ]
            for output in _run_phone_session(model, directory, call_id, playback)
            if isinstance(output, WordEvidence)
        }
        for call_id, playback in track(playbacks.items(), "Scoring words")
    }


def format_ctm_lines(
    utterances: Sequence[tuple[str, Utterance]],
    scored_words: Mapping[str, Mapping[Utterance, list[ScoredWord]]],
) -> Iterator[str]:
    """Yield one CTM line per word, in the order of `utterances`."""
    for call_id, utterance in utterances:
        for word in scored_words[call_id][utterance]:
            text = "_".join(word.word.split()) or "_"  # a CTM field cannot contain whitespace
            times = f"{word.start:.2f} {word.end - word.start:.2f}"
            yield f"{call_id} 1 {times} {text} {word.confidence:.6f}"


def _select_streams(call: Call, names: Container[str]) -> Call:
    """Return `call` with only the streams in `names`, of either kind."""
    streams = {name: phones for name, phones in call.streams.items() if name in names}
    embeddings = {name: vectors for name, vectors in call.embeddings.items() if name in names}
    return Call(streams, call.speech, embeddings)


def _decide_trial(
    claim: str,
    call_id: str,
    items: list[SpeakerEvidence],
    scores: list[PointScores],
    row_index: int,
) -> TrialResult:
    decision = SessionDecision()
    evidence = next(
        evidence
        for evidence, point_scores in zip(items, scores, strict=True)
        if decision.add_scores(evidence, point_scores, row_index=row_index)
    )
    score = scores[-1].score
    assert decision.outcome is not None and score is not None
    return TrialResult(
        claim, call_id, score, decision.outcome, evidence.at, evidence.speech_seconds
    )


def _map_in_threads[T](
    function: Callable[[str], T], names: Iterable[str], description: str
) -> list[T]:
    pool = ThreadPoolExecutor(_THREAD_COUNT)
    try:
        futures = [pool.submit(function, name) for name in names]
        return [future.result() for future in track(futures, description)]
    finally:
        pool.shutdown(cancel_futures=True)


def _run_phone_session(
    model: Model,
    directory: DataFolder,
    call_id: str,
    playback: CallPlayback,
    account: ClaimedAccount | None = None,
    false_accept_rate: float | None = None,
) -> list[PhoneOutput]:
    """Play one call and return all its output. Raises `BadFile` if it cannot be scored."""
    policy = Policy(false_accept_rate=false_accept_rate, change_alerts=False)
    machine = PhoneStateMachine(ModelRegistry(model), policy)
    # With the call's id, a voiceprint that was enrolled from this call does not accept it.
    claim = _BATCH_CLAIM if account else None
    open_message = playback.create_open_message(call_id, claim, dry_run=True)
    emitted = []
    try:
        for _ in playback.play(SessionWriter(open_message, machine.receive_message)):
            if account:
                machine.set_accounts(model, {_BATCH_CLAIM: account})
            emitted += machine.flush()
    except InvalidMessageError as error:
        raise BadFile(directory.path, f"call {call_id}: {error}") from None
    outputs = [output.payload for output in emitted + machine.flush()]
    close_info = next(
        output.close_info for output in reversed(outputs) if isinstance(output, SpeakerEvidence)
    )
    if not close_info or close_info.reason != "hang_up":
        raise BadFile(directory.path, f"call {call_id} could not be scored")
    if close_info.mismatched_streams and account:
        streams = ", ".join(close_info.mismatched_streams)
        log.warning("call %s: the model cannot use the streams %s", call_id, streams)
    return outputs
