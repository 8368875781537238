"""AssemblyAI's transcripts, and the `Turn` and `FinalTranscript` messages of its streams.

Times are in milliseconds. Channels start at 1, and speakers at `A`. A turn is final at
`end_of_turn`; with `format_turns` it is then sent again, formatted.
"""

import msgspec
from msgspec.structs import replace

from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    add_phrase_scores,
    create_word_times_error,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, format_label

_EVENT_TYPES = frozenset(
    {"Begin", "Termination", "SpeechStarted", "Warning", "Heartbeat", "Silence"}
    | {"LLMGatewayResponse", "SpeakerRevision"}
)


class _Word(msgspec.Struct, gc=False):
    text: str
    start: float | None = None
    end: float | None = None
    confidence: float | None = None
    speaker: str | int | None = None
    channel: str | int | None = None


class _Message(Document, gc=False):
    words: list[_Word] | None = None
    id: str | int | None = None
    status: str | None = None
    audio_url: str | None = None
    audio_duration_ms: float | None = None  # in the synchronous API's response
    confidence: float | None = None
    type: str | None = None
    message_type: str | None = None  # version 2 of the streaming API
    end_of_turn: bool | None = None
    turn_is_formatted: bool = False
    speaker_label: str | None = None

    @property
    def recording_id(self) -> str | None:
        return format_label(self.id) if self.status and self.words else None


_DECODER = DocumentDecoder(_Message, "AssemblyAI")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of AssemblyAI documents."""
    return _DECODER.decode_segments(data, options, _convert_document)


def _convert_document(message: _Message, options: Options) -> list[Segment]:
    if message.end_of_turn or message.message_type == "FinalTranscript":
        tokens = [_convert_word(word, message.speaker_label) for word in message.words or ()]
        interval = (tokens[0].start or 0.0, tokens[-1].end or 0.0) if tokens else None
        segments = build_word_segments(tokens, options, interval)
        return [
            replace(segment, is_reformatted=message.turn_is_formatted)
            for segment in add_phrase_scores(segments, message.confidence)
        ]
    if message.end_of_turn is not None or message.message_type or message.type in _EVENT_TYPES:
        return []
    if message.status in ("queued", "processing"):
        raise options.create_error(f"the transcript is still {message.status}; fetch it again")
    is_transcript = message.status == "completed" or (message.status and message.words)
    if not (is_transcript or message.audio_url or message.audio_duration_ms):
        raise _DECODER.create_format_error(options, "it has no `status`, `end_of_turn` or `type`")
    if message.words and all(word.end is None for word in message.words):
        raise create_word_times_error(options, "timestamps=True")
    channels: dict[str | int | None, list[Token]] = {}
    for word in message.words or ():
        channels.setdefault(word.channel, []).append(_convert_word(word, None))
    return [
        segment
        for channel, tokens in channels.items()
        for segment in build_word_segments(tokens, options, channel=channel)
    ]


def _convert_word(word: _Word, turn_speaker: str | None) -> Token:
    start, end = (None if time is None else time / 1000 for time in (word.start, word.end))
    speaker = format_label(word.speaker) or turn_speaker
    return Token(word.text, start, end, word.confidence, speaker)
