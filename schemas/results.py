"""Result messages. A result delivered twice has the same id and the same content."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Outcome = Literal[
    "accept",
    "reject",
    "inconclusive",
    "not_enough_speech",
    "not_calibrated",
    "too_many_attempts",
    "replay",
    "watchlist",
    "not_enrolled",
    "no_identity_claimed",
    "opted_out",
    "phone_set_mismatch",
    "unusable_enrollment",
    "identity_changed",
    "session_reused",
    "timed_out",
    "overloaded",
    "failed",
]
Ending = Literal["hang_up", "timed_out", "session_reused", "overloaded", "failed"]
AlertKind = Literal[
    "watchlist",
    "speaker_changed",
    "identity_changed",
    "session_reused",
    "replay",
    "too_many_attempts",
    "multiple_accounts",
]
_Alerts = Annotated[list[AlertKind], Meta(description="The session's alerts up to this result.")]
_ClaimIndex = Annotated[int, Meta(description="0 for the first claim, 1 or 2 for a correction.")]


class ResultBase(Struct, tag_field="type", kw_only=True, gc=False):
    """The fields that all results share."""

    version: Literal[1] = 1
    id: Annotated[str, Meta(description="Equal in every delivery of this result.")]
    session: str
    correlation_id: str | None
    model: Annotated[str, Meta(description="Version of the model that the call began on.")]
    dry_run: Annotated[
        bool, Meta(description="The account's history was not checked. Never act on it.")
    ] = False


class Scored(ResultBase, kw_only=True):
    """The fields of results that have a speaker verification score."""

    claim: str | None
    score: Annotated[
        float | None, Meta(description="Natural-log likelihood ratio. Null without a voiceprint.")
    ]
    threshold: Annotated[float | None, Meta(description="The minimum score to accept.")]
    stream_scores: dict[str, float]
    speech_seconds: float
    at: Annotated[float, Meta(description="Seconds on the call's clock.")]


class Update(Scored, tag="update", kw_only=True):
    """A provisional score, published before the decision. Never act on it."""


class Decision(Scored, tag="decision", kw_only=True):
    """The decision on a claim, never revised. Only `accept` verifies the caller.

    A session has one, unless a claim that ended as `not_enrolled` is corrected.
    """

    outcome: Outcome
    alerts: _Alerts = []
    claim_index: _ClaimIndex = 0


class Summary(Scored, tag="summary", kw_only=True):
    """A session's last result: the score over all its speech, and any input problems."""

    outcome: Annotated[Outcome, Meta(description="Repeats the last decision.")]
    ending: Ending
    utterances: Annotated[int, Meta(description="The number of `confidences` results.")]
    incomplete_streams: Annotated[list[str], Meta(description="Empty, late or missing a chunk.")]
    mismatched_streams: Annotated[list[str], Meta(description="Unknown to the model; not used.")]
    alerts: _Alerts = []
    claim_index: _ClaimIndex = 0


class ScoredWord(Struct, omit_defaults=True, gc=False):
    """One recognized word with its confidence."""

    word: str
    start: float
    end: float
    confidence: float
    accepted: Annotated[bool, Meta(description="Confidence is at or above the threshold.")]
    evidence: list[str]
    phones: list[str]
    phone_confidences: list[float]
    features: dict[str, float | None] | None = None


class ScoredRun(Struct, gc=False):
    """Consecutive words that spell one value, such as an account number."""

    kind: Literal["digits", "letters", "alphanumeric"]
    start_index: int
    end_index: Annotated[int, Meta(description="Exclusive index into `words`.")]
    confidence: float


class Confidences(ResultBase, tag="confidences", kw_only=True):
    """The words of one utterance, in input order."""

    utterance: Annotated[int, Meta(description="Counts from 0 in each session.")]
    start: float
    end: float
    words: list[ScoredWord]
    confidence: Annotated[
        float | None, Meta(description="That every word is correct. Null without words.")
    ] = None
    runs: list[ScoredRun] = []


class Alert(ResultBase, tag="alert", kw_only=True):
    """A fraud indicator. Each kind is raised at most once in a session."""

    kind: AlertKind
    claim: str | None
    at: float
    suspect: Annotated[str | None, Meta(description="The watchlist entry that matched.")] = None
    score: float | None = None


Result = Update | Decision | Summary | Confidences | Alert
