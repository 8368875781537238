"""The JSON files of whisper.cpp's command line (examples/cli/cli.cpp).

`--output-json-full` lists each segment's subword tokens. With `--max-len 1`, each segment is one
token or word. Times are in milliseconds. The server's `verbose_json` has the `whisper` format.
"""

import codecs

import msgspec

from phonoprint.formats.byte_tokens import decode_byte_tokens
from phonoprint.formats.documents import Document, DocumentDecoder, create_word_times_error
from phonoprint.formats.segments import Interval, Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, join_subwords

_SPECIAL_TOKEN_PREFIXES = ("[_", "<|")
_MAX_TOKEN_LEAD_SECONDS = 1.0


class _Offsets(msgspec.Struct, gc=False):
    start: float = msgspec.field(name="from")
    end: float = msgspec.field(name="to")


class _Unit(msgspec.Struct, gc=False):
    """A segment or one of its tokens."""

    text: str
    offsets: _Offsets | None = None
    p: float | None = None
    tokens: list[_Unit] = []
    speaker: str | None = None  # with --diarize: the louder channel, or `?`
    speaker_turn_next: bool = False  # with --tinydiarize


class _Output(Document, gc=False):
    transcription: list[_Unit] | None = None


_DECODER = DocumentDecoder(_Output, "whisper.cpp")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the words of whisper.cpp's output."""
    encoding = "utf-8"
    if b'"transcription"' in data and not _is_utf8(data):
        # A token can end inside a character. Latin-1 preserves its bytes through the JSON decoder.
        encoding = "latin-1"
        data = data.removeprefix(codecs.BOM_UTF8).decode(encoding).encode()
    return _DECODER.decode_segments(
        data, options, lambda output, _: _convert_document(output, options, encoding)
    )


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _convert_document(output: _Output, options: Options, encoding: str) -> list[Segment]:
    if (parts := output.transcription) is None:
        raise _DECODER.create_format_error(options, "it has no `transcription`")
    has_turns, turn_number = any(part.speaker_turn_next for part in parts), 1
    phrases: list[tuple[list[Token], Interval | None]] = []
    for part in parts:
        speaker = part.speaker or (f"turn-{turn_number}" if has_turns else None)
        turn_number += part.speaker_turn_next
        interval = (part.offsets.start / 1000, part.offsets.end / 1000) if part.offsets else None
        if not any(token.offsets for token in part.tokens) and len(part.text.split()) > 1:
            raise create_word_times_error(options, "--output-json-full (-ojf)")
        phrases.append((_convert_tokens(part, speaker), interval))
    if all(len(part.text.split()) <= 1 for part in parts):
        phrases = [([token for tokens, _ in phrases for token in tokens], None)]
    segments = []
    for tokens, interval in phrases:
        pieces = [token.text.encode(encoding, "replace") for token in tokens]
        words = join_subwords(decode_byte_tokens(tokens, pieces))
        if encoding != "utf-8" and any("\ufffd" in word.text for word in words):
            raise options.create_error("is not valid Unicode text; save it as UTF-8")
        segments += build_word_segments(words, options, interval)
    return segments


def _convert_tokens(part: _Unit, speaker: str | None) -> list[Token]:
    units = [unit for unit in part.tokens if not unit.text.startswith(_SPECIAL_TOKEN_PREFIXES)]
    if not any(unit.offsets for unit in units):
        units = [part]
    # With --vad, a segment's times are the recording's, but its tokens' exclude the silences.
    first = next((unit.offsets for unit in units if unit.offsets), None)
    lead = part.offsets.start - first.start if part.offsets and first else 0.0
    shift = lead if lead > _MAX_TOKEN_LEAD_SECONDS * 1000 else 0.0
    tokens = []
    for unit in units:
        start = end = None
        if unit.offsets:
            start, end = (unit.offsets.start + shift) / 1000, (unit.offsets.end + shift) / 1000
        tokens.append(Token(unit.text, start, end, unit.p, speaker))
    return tokens
