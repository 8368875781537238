"""Input messages: a session's open message, its numbered chunks and its end message.

Times are seconds on the call's clock. Messages may arrive in any order and more than once.
"""

from itertools import pairwise
from operator import lt
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.vectors import validate_embeddings

Seconds = Annotated[float, Meta(ge=0, le=limits.MAX_TIME_SECONDS)]
LogLikelihood = Annotated[float, Meta(ge=-1e12, le=1e12)]
# Rounded lattice posteriors can slightly exceed 1.
Probability = Annotated[float, Meta(ge=0, le=1.01)]
Count = Annotated[int, Meta(ge=0, le=2**31)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_CHARACTERS)]
Label = Annotated[str, Meta(min_length=1, max_length=limits.MAX_LABEL_CHARACTERS)]
Route = Annotated[str, Meta(pattern="^[A-Za-z0-9_-]+$", max_length=64)]
_PerChunk = Meta(max_length=limits.MAX_PHONES_PER_CHUNK)
_PerEmbeddingChunk = Meta(max_length=limits.MAX_EMBEDDINGS_PER_CHUNK)
Vector = Annotated[list[float], Meta(min_length=2, max_length=limits.MAX_EMBEDDING_DIMENSION)]


class _InvalidFieldsError(BadInput, ValueError):
    """A `BadInput` for programs that build messages, and a `ValueError` for msgspec's decoders."""


class Word(Struct, frozen=True, omit_defaults=True, gc=False):
    """One recognized word, with the recognizer's scores if it provides them."""

    word: Annotated[str, Meta(min_length=1, max_length=limits.MAX_WORD_CHARACTERS)]
    start: Seconds
    end: Seconds
    log_likelihood: LogLikelihood | None = None
    confidence: Probability | None = None

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise _InvalidFieldsError(
                f"a word ends before it starts: start={self.start}, end={self.end}"
            )


class Utterance(Struct, frozen=True, omit_defaults=True, gc=False):
    """One final result of a word recognizer. It may be empty, and words may exceed its times."""

    start: Seconds
    end: Seconds
    words: Annotated[tuple[Word, ...], Meta(max_length=limits.MAX_WORDS_PER_UTTERANCE)]
    confidence: Annotated[
        Probability | None, Meta(description="The recognizer's, for the whole utterance.")
    ] = None
    no_speech_prob: Probability | None = None
    compression_ratio: Annotated[float, Meta(ge=0, le=1e12)] | None = None
    alternatives: Annotated[
        tuple[Annotated[str, Meta(max_length=limits.MAX_ALTERNATIVE_CHARACTERS)], ...],
        Meta(max_length=limits.MAX_ALTERNATIVES, description="Lower-ranked transcripts, in order."),
    ] = ()

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise _InvalidFieldsError(
                f"an utterance ends before it starts: start={self.start}, end={self.end}"
            )


class Message(Struct, tag_field="type", kw_only=True, forbid_unknown_fields=True, gc=False):
    """The fields that all input messages share."""

    version: Literal[1] = 1
    session: Name


class Open(Message, tag="open", kw_only=True):
    """Opens a session: one caller's side of one call. Results use this message's encoding."""

    claim: Annotated[Name | None, Meta(description="The caller's claimed identity.")] = None
    streams: Annotated[
        tuple[Label, ...],
        Meta(max_length=limits.MAX_STREAMS, description="The phone streams to wait for."),
    ]
    words: Annotated[bool, Meta(description="Whether word chunks will be sent.")] = False
    updates: Annotated[bool, Meta(description="Publish provisional scores.")] = True
    features: Annotated[bool, Meta(description="Add each word's features to results.")] = False
    route: Annotated[Route, Meta(description="Last word of the results' routing key.")] = "default"
    correlation_id: Annotated[Name | None, Meta(description="Copied to every result.")] = None
    # The digest of this message is stored, so a later field is encoded only when it is set.
    dry_run: (
        Annotated[bool, Meta(description="Neither read nor write the account's history.")]
        | UnsetType
    ) = UNSET
    embedding_streams: (
        Annotated[
            tuple[Label, ...],
            Meta(max_length=limits.MAX_EMBEDDING_STREAMS, description="Also to wait for."),
        ]
        | UnsetType
    ) = UNSET

    def __post_init__(self) -> None:
        if self.embedding_streams and not set(self.streams).isdisjoint(self.embedding_streams):
            raise _InvalidFieldsError("a name is in both streams and embedding_streams")
        if self.correlation_id and len(self.correlation_id.encode()) > 255:
            raise _InvalidFieldsError("correlation_id is longer than AMQP's 255 bytes")


class Claim(Message, tag="claim", kw_only=True):
    """Claims an identity after the open message. Earlier speech is scored too."""

    claim: Name
    at: (
        Annotated[Seconds, Meta(description="The claim's time. Default: that of its arrival.")]
        | UnsetType
    ) = UNSET


class PhoneChunk(Message, tag="phones", kw_only=True):
    """The next phones of one stream, as columns of equal length, in time order."""

    stream: Label
    seq: Annotated[Count, Meta(description="Counts from 0 in each stream.")]
    labels: Annotated[list[Label], _PerChunk]
    starts: Annotated[list[Seconds], _PerChunk]
    ends: Annotated[list[Seconds], _PerChunk]
    log_likelihoods: Annotated[list[LogLikelihood], _PerChunk] | None = None
    speech: Annotated[
        Annotated[list[tuple[Seconds, Seconds]], _PerChunk] | None,
        Meta(description="Speech segments of these phones, in order. Null: all are speech."),
    ] = None
    until: Annotated[
        Seconds, Meta(description="Every phone that ends by this time has been sent.")
    ] = 0.0

    def __post_init__(self) -> None:
        count, scores, speech = len(self.labels), self.log_likelihoods, self.speech
        if count != len(self.starts) or count != len(self.ends):
            raise _InvalidFieldsError("labels, starts and ends differ in length")
        if scores is not None and count != len(scores):
            raise _InvalidFieldsError("labels and log_likelihoods differ in length")
        if any(map(lt, self.ends, self.starts, strict=True)):
            raise _InvalidFieldsError("a phone ends before it starts")
        if speech:
            for start, end in speech:
                if end < start:
                    raise _InvalidFieldsError("a speech segment ends before it starts")
            if len(speech) > 1 and any(end > start for (_, end), (start, _) in pairwise(speech)):
                raise _InvalidFieldsError("speech segments overlap or are out of order")


class EmbeddingChunk(Message, tag="embeddings", kw_only=True):
    """The next speaker embeddings of one stream, as columns of equal length, in time order."""

    stream: Label
    seq: Annotated[Count, Meta(description="Counts from 0 in each stream.")]
    vectors: Annotated[list[Vector], _PerEmbeddingChunk]
    starts: Annotated[list[Seconds], _PerEmbeddingChunk]
    ends: Annotated[list[Seconds], _PerEmbeddingChunk]
    speech_seconds: Annotated[
        Annotated[list[Seconds], _PerEmbeddingChunk] | None,
        Meta(description="The seconds of speech in each window. Null: its whole duration."),
    ] = None
    until: Annotated[
        Seconds, Meta(description="Every vector that ends by this time has been sent.")
    ] = 0.0

    def __post_init__(self) -> None:
        try:
            validate_embeddings(self.vectors, self.starts, self.ends, self.speech_seconds)
        except ValueError as error:
            raise _InvalidFieldsError(str(error)) from None


class WordChunk(Message, tag="words", kw_only=True):
    """The word recognizer's next final results, in time order."""

    seq: Annotated[Count, Meta(description="Counts from 0 in each session.")]
    utterances: Annotated[list[Utterance], Meta(max_length=limits.MAX_UTTERANCES_PER_CHUNK)]


class End(Message, tag="end", kw_only=True):
    """Ends the call. The session closes once the chunks counted here have arrived."""

    phone_chunks: Annotated[
        dict[Label, Count],
        Meta(max_length=limits.MAX_STREAMS, description="The chunk count of each stream."),
    ]
    word_chunks: Count = 0
    embedding_chunks: (
        Annotated[
            dict[Label, Count],
            Meta(max_length=limits.MAX_STREAMS, description="The chunk count of each stream."),
        ]
        | UnsetType
    ) = UNSET


Input = Open | Claim | PhoneChunk | EmbeddingChunk | WordChunk | End
