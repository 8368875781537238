"""Vosk's results (src/recognizer.cc): `{"result": [{"word", "start", "end", "conf"}], "text"}`.

A `partial` is interim. With `SetMaxAlternatives` the first of `alternatives` is read, and its
words have no confidence; the phrase's is its posterior among the alternatives. With a speaker
model, `spk` is the utterance's x-vector.
"""

import math
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    add_phrase_scores,
    create_word_times_error,
)
from phonoprint.formats.segments import EmbeddingWindow, Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments

_SPEAKER_FRAMES_PER_SECOND = 100


class _Word(msgspec.Struct, gc=False):
    word: str
    start: float
    end: float
    conf: float | None = None


class _Result(Document, gc=False):
    text: str | None = None
    partial: str | None = None
    result: list[_Word] | None = None
    alternatives: Sequence[_Result] = ()
    confidence: float | None = None  # of an alternative: its unnormalized log-probability
    spk: list[float] | None = None
    spk_frames: float | None = None


_DECODER = DocumentDecoder(_Result, "Vosk")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Vosk results."""
    return _DECODER.decode_segments(data, options, _convert_document)


def _convert_document(result: _Result, options: Options) -> list[Segment]:
    best = result.alternatives[0] if result.alternatives else result
    if best.partial is not None:
        return []
    if best.result:
        tokens = [Token(word.word, word.start, word.end, word.conf) for word in best.result]
        start, end = best.result[0].start, best.result[-1].end
        segments = build_word_segments(tokens, options, (start, end))
        if len(result.alternatives) > 1:
            texts = [other.text or "" for other in result.alternatives[1:]]
            segments = add_phrase_scores(segments, _compute_posterior(result.alternatives), texts)
        if segments and result.spk:
            seconds = result.spk_frames and result.spk_frames / _SPEAKER_FRAMES_PER_SECOND
            window = EmbeddingWindow(start, end, result.spk, seconds)
            segments[0] = replace(segments[0], embedding=window)
        return segments
    if best.text is None and best.result is None:
        raise _DECODER.create_format_error(options, "it has no `result`, `text` or `partial`")
    if best.text and best.text.strip():
        raise create_word_times_error(options, "SetWords(True)", is_text_only=True)
    return []


def _compute_posterior(alternatives: Sequence[_Result]) -> float | None:
    """Return the probability of the first alternative's text, or None if a score is missing."""
    scores = [item.confidence for item in alternatives if item.confidence is not None]
    if len(scores) < len(alternatives):
        return None
    weights = [math.exp(score - max(scores)) for score in scores]
    pairs = zip(weights, alternatives, strict=True)
    return sum(weight for weight, item in pairs if item.text == alternatives[0].text) / sum(weights)
