"""Requests on the control exchange, and their replies.

A reply goes to the replies exchange, with the request's AMQP `reply_to` as its routing key. It
keeps the request's AMQP `correlation_id` and content type.
"""

from operator import lt
from typing import Annotated, Final, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from phonoprint.schemas import limits
from phonoprint.schemas.codec import Codec
from phonoprint.schemas.messages import Label, LogLikelihood, Name, Seconds
from phonoprint.schemas.vectors import validate_embeddings

MAX_CONTROL_BYTES: Final = 16 << 20  # RabbitMQ 4's default maximum message size
MAX_SPEECH_BYTES: Final = 10 << 20  # for one speaker, so that an export fits one JSON message
MAX_PHONES_PER_SPEAKER: Final = 2_000_000
MAX_EMBEDDING_VALUES_PER_SPEAKER: Final = 2_000_000  # vectors times their dimension
MAX_CALLS_PER_SPEAKER: Final = 1_000
SPEAKERS_PER_PAGE: Final = 1_000

Time = Annotated[float, Meta(ge=0, le=limits.MAX_TIME_SECONDS, description="Seconds since 1970.")]
Mode = Literal["new", "add", "replace"]
# Digests of requests are stored, so a field that is added to a request defaults to UNSET.
_Override = Annotated[
    bool,
    Meta(
        description="An operator's decision to enroll despite several_voices, on_watchlist, "
        "untrusted_session or voice_unverifiable. It is audited."
    ),
]
Success = Literal[
    "enrolled",
    "extended",
    "replaced",
    "unchanged",
    "deleted",
    "opt_out_recorded",
    "opt_out_lifted",
    "expiry_set",
    "unlocked",
    "found",
]
Refusal = Literal[
    "already_enrolled",
    "not_enrolled",
    "opted_out",
    "not_enough_speech",
    "voice_mismatch",
    "voice_unverifiable",
    "several_voices",
    "on_watchlist",
    "untrusted_session",
    "phone_set_mismatch",
    "duplicate_call",
    "too_much_speech",
    "watchlist_full",
    "no_such_session",
    "id_reused",
    "invalid",
    "failed",
]


class _StrictStruct(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class RecordedStream(_StrictStruct, kw_only=True):
    """One recognizer's phones for a whole call, as columns of equal length, in time order."""

    labels: list[Label]
    starts: list[Seconds]
    ends: list[Seconds]
    log_likelihoods: list[LogLikelihood] | None = None

    def __post_init__(self) -> None:
        columns = self.labels, self.starts, self.ends, self.log_likelihoods
        if len({len(column) for column in columns if column is not None}) > 1:
            raise ValueError("labels, starts, ends and log_likelihoods differ in length")
        if any(map(lt, self.ends, self.starts, strict=True)):
            raise ValueError("a phone ends before it starts")


class RecordedEmbeddings(_StrictStruct, kw_only=True):
    """One extractor's speaker embeddings for a whole call, as columns of equal length."""

    vectors: list[list[float]]
    starts: list[Seconds]
    ends: list[Seconds]
    speech_seconds: Annotated[
        list[Seconds] | None, Meta(description="The speech in each window. Null: all of it.")
    ] = None

    def __post_init__(self) -> None:
        validate_embeddings(self.vectors, self.starts, self.ends, self.speech_seconds)


class RecordedCall(_StrictStruct, kw_only=True):
    """The recognizer output for a whole call, by stream name."""

    streams: Annotated[dict[Label, RecordedStream], Meta(max_length=limits.MAX_STREAMS)] = {}
    speech: Annotated[
        list[tuple[Seconds, Seconds]] | None,
        Meta(description="Speech segments, in order. Null: the whole call is speech."),
    ] = None
    embeddings: (
        Annotated[dict[Label, RecordedEmbeddings], Meta(max_length=limits.MAX_STREAMS)] | UnsetType
    ) = UNSET

    def __post_init__(self) -> None:
        if self.streams.keys() & (self.embeddings or {}).keys():
            raise ValueError("streams and embeddings have a name in common")
        times = [time for segment in self.speech or () for time in segment]
        if times != sorted(times):
            raise ValueError("speech segments overlap or are out of order")


class Portable(_StrictStruct, kw_only=True):
    """One speaker's export record. It contains their speech, so any model can import it."""

    format: Literal[1] = 1
    speaker: Name
    watchlist: bool = False
    opted_out: bool = False
    person: Annotated[Name | None, Meta(description="Their name in the training data.")] = None
    expires: Time | None = None
    calls: Annotated[dict[Name, bytes], Meta(description="Each call's speech, opaque.")] = {}

    def __post_init__(self) -> None:
        if self.opted_out and (self.calls or self.watchlist):
            raise ValueError("an opt-out has no calls and is not on the watchlist")


class RequestBase(_StrictStruct, tag_field="type", kw_only=True):
    """The fields of every request."""

    version: Literal[1] = 1
    id: Annotated[Name, Meta(description="Unique. A change repeated with its id is applied once.")]


class SpeakerRequest(RequestBase, kw_only=True):
    """The fields of a request for one speaker or watchlist entry."""

    speaker: Name
    watchlist: Annotated[bool, Meta(description="The name is a watchlist entry's.")] = False


class Enrol(SpeakerRequest, tag="enrol", kw_only=True):
    """Creates a voiceprint from recorded calls, or from a live session with enough speech."""

    session: Name | None = None
    calls: dict[Name, RecordedCall] = {}
    mode: Annotated[Mode, Meta(description="Only add and replace alter a voiceprint.")] = "new"
    expires: Annotated[Time | None, Meta(description="Null keeps any earlier expiry.")] = None
    override: _Override | UnsetType = UNSET

    def __post_init__(self) -> None:
        if (self.session is None) == (not self.calls):
            raise ValueError("give either session or calls")


class Import(RequestBase, tag="import", kw_only=True):
    """Enrolls a speaker, or records their opt-out, from an export record."""

    record: Portable
    mode: Mode = "new"
    override: _Override | UnsetType = UNSET


class Delete(SpeakerRequest, tag="delete", kw_only=True):
    """Deletes the voiceprint, its speech and the account's history. An opt-out stays."""


class Expire(SpeakerRequest, tag="expire", kw_only=True):
    """Sets when the voiceprint is deleted. Null: never."""

    expires: Time | None


class OptOut(RequestBase, tag="opt_out", kw_only=True):
    """Deletes any voiceprint, and refuses enrollment until an opt-in."""

    speaker: Name


class OptIn(RequestBase, tag="opt_in", kw_only=True):
    """Deletes an opt-out, so that the speaker can be enrolled again."""

    speaker: Name


class Unlock(RequestBase, tag="unlock", kw_only=True):
    """Ends any lockout of the account, and stops counting its earlier failures."""

    speaker: Name


class Inspect(SpeakerRequest, tag="inspect", kw_only=True):
    """Describes one speaker, with their call ids."""


class Export(SpeakerRequest, tag="export", kw_only=True):
    """Returns one speaker's export record."""


class List(RequestBase, tag="list", kw_only=True):
    """Returns one page of speakers, in order of name. An empty page is the last."""

    watchlist: bool = False
    after: Annotated[str, Meta(max_length=limits.MAX_NAME_CHARACTERS)] = ""


class SpeakerInfo(Struct, kw_only=True):
    """A stored speaker. `calls` is a count, and times are seconds since 1970."""

    speaker: str
    status: Literal["enrolled", "opted_out"]
    calls: int
    created: float
    updated: float
    expires: float | None
    call_ids: list[str] | None = None
    locked_until: Annotated[float | None, Meta(description="Null unless locked out.")] = None


class Reply(Struct, tag_field="type", tag="reply", kw_only=True):
    """The outcome of one request."""

    version: Literal[1] = 1
    id: Annotated[str | None, Meta(description="The request's id. Null if decoding failed.")]
    ok: bool
    outcome: Success | Refusal
    message: Annotated[str, Meta(description="Why the request was refused.")] = ""
    speakers: list[SpeakerInfo] = []
    record: Portable | None = None


Change = Enrol | Import | Delete | Expire | OptOut | OptIn | Unlock
Request = Change | Inspect | Export | List

REQUESTS: Codec[Request] = Codec(Request, max_bytes=MAX_CONTROL_BYTES)
REPLIES: Codec[Reply] = Codec(Reply, max_bytes=MAX_CONTROL_BYTES)
