"""Deepgram's pre-recorded responses, its live `Results` messages and Flux's `TurnInfo`.

Channels and speakers start at 0. A live result is final if `is_final` is true, and a speaker turn
at `EndOfTurn`. Flux's words may lack times; they then divide the turn's audio window equally.
"""

from collections.abc import Sequence

import msgspec

from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    add_phrase_scores,
    create_recognizer_error,
)
from phonoprint.formats.segments import Interval, Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, create_interval, format_label


class _Word(msgspec.Struct, gc=False):
    word: str
    start: float | None = None
    end: float | None = None
    confidence: float | None = None
    speaker: int | str | None = None


class _Alternative(msgspec.Struct, gc=False):
    words: Sequence[_Word]
    confidence: float | None = None


class _Channel(msgspec.Struct, gc=False):
    alternatives: list[_Alternative]


class _Utterance(_Alternative, kw_only=True):
    start: float
    end: float
    channel: int = 0


class _Results(msgspec.Struct, gc=False):
    channels: list[_Channel]
    utterances: list[_Utterance] | None = None


class _Metadata(msgspec.Struct, gc=False):
    request_id: str | None = None


class _Response(Document, gc=False):
    results: _Results | None = None
    type: str | None = None
    channel: _Channel | list[int] | None = None  # a list in events that have no words
    channel_index: Sequence[int] = ()
    is_final: bool = False
    start: float = 0.0
    duration: float | None = None
    event: str | None = None
    words: Sequence[_Word] = ()
    audio_window_start: float | None = None
    audio_window_end: float | None = None
    metadata: _Metadata | None = None
    description: str | None = None  # this and the following fields describe an error
    message: str | None = None
    variant: str | None = None
    err_code: str | None = None
    err_msg: str | None = None

    @property
    def recording_id(self) -> str | None:
        return self.metadata.request_id if self.results and self.metadata else None


_DECODER = DocumentDecoder(_Response, "Deepgram")
_ERROR_TYPES = ("Error", "FatalError", "ConfigureFailure")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Deepgram documents."""
    return _DECODER.decode_segments(data, options, _convert_document)


def _convert_document(response: _Response, options: Options) -> list[Segment]:
    if response.err_code or response.type in _ERROR_TYPES:
        code = response.err_code or response.code or response.variant or response.type
        text = response.err_msg or response.description or response.message
        raise create_recognizer_error(options, code, text)
    segments: list[Segment] = []

    def add_best(
        ranked: list[_Alternative], interval: Interval | None, channel: int | None
    ) -> None:
        if not ranked:
            return
        tokens = [
            Token(word.word, word.start, word.end, word.confidence, format_label(word.speaker))
            for word in ranked[0].words
        ]
        phrase = build_word_segments(tokens, options, interval, channel)
        if interval:  # otherwise the scores are those of the whole recording
            texts = [" ".join(word.word for word in other.words) for other in ranked[1:]]
            phrase = add_phrase_scores(phrase, ranked[0].confidence, texts)
        segments.extend(phrase)

    if (results := response.results) and results.utterances:
        for utterance in results.utterances:
            add_best([utterance], (utterance.start, utterance.end), utterance.channel)
    elif results:
        for channel_index, channel in enumerate(results.channels):
            add_best(channel.alternatives, None, channel_index)
    elif isinstance(response.channel, _Channel):
        if response.is_final:
            end = response.duration and round(response.start + response.duration, 7)
            interval = create_interval(response.start, end or None)
            add_best(
                response.channel.alternatives, interval, next(iter(response.channel_index), None)
            )
    elif response.event == "EndOfTurn":
        interval = create_interval(response.audio_window_start, response.audio_window_end)
        add_best([_Alternative(response.words)], interval, None)
    elif response.type in (None, "Results") and response.duration is None:
        raise _DECODER.create_format_error(options, "it has no `results`, `channel` or `type`")
    return segments
