"""Whisper and the programs that write its JSON: `segments` that contain `words`.

A document is a whole result or one segment. The confidence is `probability`, `score` or
`confidence`. WhisperX omits the times of words that it cannot align, and may label speakers.
OpenAI's API lists `words` beside the segments, and whisper.cpp's server lists subwords. A streaming
server's segment is interim while its `completed` or `is_final` is false.
"""

import math
from bisect import bisect_right
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from phonoprint.errors import BadFile
from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    add_phrase_scores,
    convert_documents,
    create_recognizer_error,
    create_word_times_error,
    join_results,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import (
    Token,
    build_word_segments,
    create_interval,
    format_label,
    join_subwords,
)

_LIBRARY_SETTING = "word_timestamps=True"
_API_SETTING = 'response_format="verbose_json" and timestamp_granularities=["word"]'
_MIN_UNTIMED_SECONDS, _MAX_UNTIMED_SECONDS = 0.05, 3.0  # for each word at a segment's edge
_LAST_UNTIMED_SECONDS = 1.0  # for each word that no segment follows


class _Word(msgspec.Struct, gc=False):
    word: str | None = None
    text: str | None = None
    start: float | None = None
    end: float | None = None
    probability: float | None = None
    score: float | None = None
    confidence: float | None = None
    speaker: str | int | None = None


# Before version 1.1, faster-whisper's words were tuples, which JSON encodes as lists.
_AnyWord = _Word | tuple[float, float, str, float]


class _Part(Document, gc=False):
    """A whole result, one of its segments, or a WhisperLive status message."""

    text: str | None = None
    start: float | None = None
    end: float | None = None
    speaker: str | int | None = None
    completed: bool | None = None
    is_final: bool = True
    words: list[_AnyWord] | None = None
    segments: list[_Part] | None = None
    confidence: float | None = None
    avg_logprob: float | None = None
    no_speech_prob: float | None = None
    compression_ratio: float | None = None
    duration: float | None = None  # OpenAI's API
    uid: str | int | None = None  # WhisperLive, as are the next two
    status: str | None = None
    message: str | float | None = None
    event: str | None = None  # Deepgram's Flux and `words.jsonl` have these, and also `words`
    call: str | None = None

    @property
    def is_interim(self) -> bool:
        return self.completed is False or not self.is_final


_DECODER = DocumentDecoder(_Part, "Whisper")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Whisper results or segments."""
    documents = _DECODER.decode_documents(data, options)
    parts = [part for items in convert_documents(documents, options, _list_parts) for part in items]
    has_word_times = any(part.words is not None for part in parts)
    parts = [part for part in parts if not part.is_interim]
    token_lists = []
    for part in parts:
        # WhisperX and WhisperLive emit no words for a segment that they cannot align at all.
        words = part.words or [_Word(text) for text in (part.text or "").split()]
        is_one_live_word = part.completed and len(words) == 1 and not options.is_whole_file
        if words and not (has_word_times or is_one_live_word):
            raise _create_word_times_error(documents[0], options)
        tokens = [_convert_word(word, part, options) for word in words]
        has_subwords = not all(token.text.startswith(" ") for token in tokens)
        token_lists.append(join_subwords(tokens) if has_subwords else tokens)
    if any(token.start is None or token.end is None for item in token_lists for token in item):
        parts = _extend_parts(parts, token_lists)
    results = []
    for part, tokens in zip(parts, token_lists, strict=True):
        confidence = part.confidence
        if confidence is None and part.avg_logprob is not None and part.avg_logprob < 0:
            confidence = math.exp(part.avg_logprob)
        segments = add_phrase_scores(
            build_word_segments(tokens, options, create_interval(part.start, part.end)),
            confidence,
            no_speech_prob=part.no_speech_prob,
            compression_ratio=part.compression_ratio,
        )
        results.append(segments)
    return join_results(results, options)


def _list_parts(result: _Part, options: Options) -> list[_Part]:
    """Return the segments of `result`, each with its own words."""
    if (result.status or "").upper() == "ERROR":
        raise create_recognizer_error(options, result.status, result.message)
    if result.segments is None:
        if result.words is None and result.text is None:
            if result.uid is not None:
                return []
            raise _DECODER.create_format_error(options, "it has no `segments`, `words` or `text`")
        first_word = result.words[0] if result.words else None
        has_text_key = isinstance(first_word, _Word) and first_word.word is None
        if result.event or result.call or (has_text_key and result.start is None):
            raise _DECODER.create_format_error(options, "its `words` are not in a segment")
        return [result]
    if result.is_interim:
        return []
    if not result.words or any(part.words for part in result.segments):
        return result.segments
    if not result.segments:
        return [result]
    starts = [part.start or 0.0 for part in result.segments]
    word_lists: list[list[_AnyWord]] = [[] for _ in starts]
    index = 0
    for word in result.words:
        token = _convert_word(word, result, options)
        if token.start is not None and token.end is not None:
            index = max(index, bisect_right(starts, (token.start + token.end) / 2) - 1)
        word_lists[index].append(word)
    pairs = zip(result.segments, word_lists, strict=True)
    return [replace(part, words=words) for part, words in pairs if words]


def _create_word_times_error(document: _Part, options: Options) -> BadFile:
    if document.duration is not None:
        return create_word_times_error(options, _API_SETTING)
    setting = f"{_LIBRARY_SETTING}; for OpenAI's API, with {_API_SETTING}"
    is_text_only = document.segments is None and document.start is None and document.uid is None
    return create_word_times_error(options, setting, is_text_only=is_text_only)


def _convert_word(word: _AnyWord, part: _Part, options: Options) -> Token:
    if isinstance(word, tuple):
        start, end, word_text, probability = word
        return Token(word_text, start, end, probability, format_label(part.speaker))
    if (text := word.text if word.word is None else word.word) is None:
        raise _DECODER.create_format_error(options, "a word has no `word` or `text`")
    confidence = word.probability if word.score is None else word.score
    confidence = word.confidence if confidence is None else confidence
    speaker = part.speaker if word.speaker is None else word.speaker
    return Token(text, word.start, word.end, confidence, format_label(speaker))


def _extend_parts(parts: list[_Part], token_lists: list[list[Token]]) -> list[_Part]:
    """Return `parts` with bounds that leave time for the untimed words at their edges.

    WhisperX bounds a segment by its aligned words, so the others belong to the adjacent pauses.
    """
    extended = list(parts)
    for index in range(len(parts) + 1):
        before = parts[index - 1] if index else _Part(end=0.0)
        after = parts[index] if index < len(parts) else _Part()
        trailing_count = _count_untimed(token_lists[index - 1][::-1], before.end) if index else 0
        leading_count = _count_untimed(token_lists[index], after.start) if after.start else 0
        if before.end is None or not (count := trailing_count + leading_count):
            continue
        seconds = _LAST_UNTIMED_SECONDS
        if after.start is not None and after.start >= before.end:
            seconds = min((after.start - before.end) / count, _MAX_UNTIMED_SECONDS)
        if trailing_count:
            end = round(before.end + trailing_count * seconds, 7)
            extended[index - 1] = replace(extended[index - 1], end=end)
        if leading_count and after.start:
            start = max(round(after.start - leading_count * seconds, 7), 0.0)
            extended[index] = replace(after, start=start)
    return extended


def _count_untimed(tokens: list[Token], bound: float | None) -> int:
    """Return the number of untimed tokens at the head of `tokens`, if `bound` leaves no time."""
    count = len(list(takewhile(lambda token: token.start is None or token.end is None, tokens)))
    if bound is None or count in (0, len(tokens)):
        return 0
    distance = min(abs(bound - (time or 0.0)) for time in (tokens[count].start, tokens[count].end))
    return count if distance < count * _MIN_UNTIMED_SECONDS else 0
