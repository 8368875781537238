"""Azure AI Speech: the Speech SDK's detailed results, batch transcription and fast transcription.

Times are in 100 ns ticks, or in milliseconds if the field name says so. A streaming result with
`Text` and no `RecognitionStatus` is interim. Channels start at 0, and speakers at `1` or `Guest-1`.
The speaker `Unknown` means that there is no label yet.
"""

import re

import msgspec

from phonoprint.formats.documents import (
    DocumentDecoder,
    ErrorDetails,
    add_phrase_scores,
    create_recognizer_error,
    create_word_times_error,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.text import decode_text
from phonoprint.formats.tokens import Token, build_word_segments, create_interval, format_label

# The services spell the same fields in PascalCase or in camelCase.
_KEY_INITIAL = re.compile(rb'(?<!\\)"[A-Z](?=[A-Za-z]{0,30}"\s*:)')
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?")
# The JavaScript SDK writes the index of the status in this sequence.
_STATUSES = (
    *("Success", "NoMatch", "InitialSilenceTimeout", "BabbleTimeout", "Error", "EndOfDictation"),
    *("TooManyRequests", "BadRequest", "Forbidden"),
)
_NORMAL_STATUS = re.compile(r"(?i)success|nomatch|endofdictation|.*(silence|babble)timeout")
_STREAM_SETTING = "request_word_level_timestamps(), which selects detailed output"
_BATCH_SETTING = "wordLevelTimestampsEnabled"


class _Timed(msgspec.Struct, rename="camel", kw_only=True, gc=False):
    offset: float | str | None = None  # ticks; ISO 8601 text if the fields below are present
    duration: float | str | None = None
    offset_in_ticks: float | None = None
    duration_in_ticks: float | None = None
    offset_milliseconds: float | None = None
    duration_milliseconds: float | None = None

    def compute_times(self) -> tuple[float, float] | tuple[None, None]:
        """Return the start and end in seconds, or None for both if there are no times."""
        for offset, duration, units_per_second in (
            (self.offset_in_ticks, self.duration_in_ticks, 1e7),
            (self.offset_milliseconds, self.duration_milliseconds, 1e3),
            (_parse_ticks(self.offset), _parse_ticks(self.duration), 1e7),
        ):
            if isinstance(offset, float) and isinstance(duration, float):
                return offset / units_per_second, (offset + duration) / units_per_second
        return None, None


def _parse_ticks(value: float | str | None) -> float | None:
    if not isinstance(value, str):
        return value
    return float(value) if _NUMBER.fullmatch(value) else None


class _Word(_Timed, kw_only=True):
    word: str | None = None
    text: str | None = None
    display_text: str | None = None
    confidence: float | None = None


class _Phrase(_Timed, kw_only=True):
    """A whole transcription, one phrase of it, or one of a phrase's hypotheses."""

    recognized_phrases: list[_Phrase] | None = None
    phrases: list[_Phrase] | None = None
    n_best: list[_Phrase] | None = None
    recognition_status: str | int | None = None
    channel: int | None = None
    speaker: int | str | None = None
    speaker_id: str | None = None
    words: list[_Word] | None = None
    display_words: list[_Word] | None = None
    text: str | None = None
    display_text: str | None = None
    lexical: str | None = None
    confidence: float | None = None
    recording_id: str | None = msgspec.field(default=None, name="source")
    context: dict[str, object] | None = None  # the start of a turn
    session_id: str | None = None
    error: ErrorDetails | None = None
    code: str | None = None
    message: str | None = None


_DECODER = DocumentDecoder(_Phrase, "Azure Speech")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Azure Speech documents."""
    utf8_data = decode_text(data, options.source).encode()
    camel_case_data = _KEY_INITIAL.sub(lambda match: match[0].lower(), utf8_data)
    return _DECODER.decode_segments(camel_case_data, options, _convert_document)


def _convert_document(document: _Phrase, options: Options) -> list[Segment]:
    if document.error:
        raise document.error.create_error(options)
    if document.code and document.message:
        raise create_recognizer_error(options, document.code, document.message)
    phrases = document.recognized_phrases if document.phrases is None else document.phrases
    if phrases is not None:
        return [segment for phrase in phrases for segment in _convert_phrase(phrase, options)]
    if document.recognition_status is not None or document.n_best is not None:
        return _convert_phrase(document, options)
    if document.offset is None and document.context is None and document.session_id is None:
        detail = "it has no `RecognitionStatus`, `Offset` or phrases"
        raise _DECODER.create_format_error(options, detail)
    return []


def _convert_phrase(phrase: _Phrase, options: Options) -> list[Segment]:
    status = phrase.recognition_status
    if isinstance(status, int) and 0 <= status < len(_STATUSES):
        status = _STATUSES[status]
    if status not in (None, "Success") and not _NORMAL_STATUS.fullmatch(str(status).strip()):
        raise create_recognizer_error(options, f"RecognitionStatus {status}")
    best = phrase.n_best[0] if phrase.n_best else phrase
    words = best.words or best.display_words or []
    if not words and (best.lexical or best.display_text or best.text):
        is_batch = phrase.offset_in_ticks is not None or isinstance(phrase.offset, str)
        raise create_word_times_error(options, _BATCH_SETTING if is_batch else _STREAM_SETTING)
    speaker = format_label(phrase.speaker_id or phrase.speaker or best.speaker)
    has_confidences = any(word.confidence for word in words)  # all are 0 unless requested
    tokens = []
    for word in words:
        text = word.word or word.text or word.display_text or ""
        start, end = word.compute_times()
        confidence = word.confidence if has_confidences else None
        tokens.append(Token(text, start, end, confidence, speaker))
    start, end = phrase.compute_times()
    segments = build_word_segments(tokens, options, create_interval(start, end), phrase.channel)
    alternatives = [other.lexical or "" for other in (phrase.n_best or [])[1:]]
    return add_phrase_scores(segments, best.confidence, alternatives)
