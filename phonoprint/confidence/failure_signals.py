"""Features that indicate a recognizer's failure: loops, silence and differing alternatives."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from math import nan
from operator import eq

import numpy as np
from numba import njit

from phonoprint.arrays import BoolArray, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.network import find_first_phone
from phonoprint.confidence.normalization import normalize_word
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray

_MAX_PHRASE_WORDS = 16
_SPEECH_MARGIN_FRAMES = 20  # word times and phone times differ by up to this much
_MIN_UNRECOGNIZED_FRAMES = 200
_MAX_SPOTTED_FRACTION = 0.4


@njit(cache=True, nogil=True)
def count_repetitions(text_hashes: Int64Array, is_symbol: BoolArray) -> Float64Array:
    """Return for each word how many times in succession a phrase that contains it occurs.

    A phrase of only digits and letters counts once, since numbers do repeat them.
    """
    word_count = len(text_hashes)
    counts = np.ones(word_count)
    for period in range(1, min(_MAX_PHRASE_WORDS, word_count // 2) + 1):
        start = 0
        for end in range(period, word_count + 1):
            if end == word_count or text_hashes[end] != text_hashes[end - period]:
                if end - start >= 2 * period and not is_symbol[start : start + period].all():
                    for i in range(start, end):
                        counts[i] = max(counts[i], (end - start) // period)
                start = end - period + 1
    return counts


@njit(cache=True, nogil=True)
def measure_speech(
    phones: PhoneArray, spans: RecordArray, is_covered: BoolArray, is_silence: BoolArray
) -> Float64Array:
    """Return the seconds of speech in and near each word: the maximum over its covering streams.

    `is_silence` is indexed [stream, label]. The result is NaN if no stream covers the word.
    """
    seconds = np.full(len(spans), np.nan)
    for word in range(len(spans)):
        start = spans[word]["start_frame"] - _SPEECH_MARGIN_FRAMES
        end = spans[word]["end_frame"] + _SPEECH_MARGIN_FRAMES
        for stream in range(is_covered.shape[1]):
            if not is_covered[word, stream]:
                continue
            frame_count = 0
            for phone in phones[find_first_phone(phones, stream, start) :]:
                if phone["stream"] != stream or phone["start"] >= end:
                    break
                if not is_silence[stream, phone["label"]]:
                    frame_count += min(phone["end"], end) - max(phone["start"], start)
            seconds[word] = np.fmax(seconds[word], frame_count / FRAMES_PER_SECOND)
    return seconds


@njit(cache=True, nogil=True)
def is_keyword_spotting(loop: PhoneArray, spans: RecordArray, is_silence: BoolArray) -> bool:
    """Return whether the words leave most of the speech in the phone loop unrecognized."""
    speech_frames = word_frames = 0
    for phone in loop:
        if phone["speech"] and not is_silence[phone["stream"], phone["label"]]:
            speech_frames += phone["end"] - phone["start"]
    for span in spans:
        word_frames += span["end_frame"] - span["start_frame"]
    is_sparse = word_frames <= _MAX_SPOTTED_FRACTION * speech_frames
    return bool(is_sparse and speech_frames - word_frames >= _MIN_UNRECOGNIZED_FRAMES)


def compute_agreement(texts: Sequence[str], alternatives: Sequence[str]) -> list[float]:
    """Return for each normalized word the fraction of `alternatives` that have it; else NaN.

    Between the common prefix and suffix, an alternative must have the word at least as often.

    >>> compute_agreement(["five", "five", "six"], ["Five, nine, six", "nine five six"])
    [0.5, 0.5, 1.0]
    """
    if not alternatives:
        return [nan] * len(texts)
    words = [text for text in texts if text]
    disagreement_counts = [0] * len(words)
    for alternative in alternatives:
        others = [text for text in map(normalize_word, alternative.split()) if text]
        start = _count_common_prefix(words, others)
        suffix_length = _count_common_prefix(words[start:][::-1], others[start:][::-1])
        end = len(words) - suffix_length
        absent = Counter(words[start:end]) - Counter(others[start : len(others) - suffix_length])
        for i in range(start, end):
            disagreement_counts[i] += words[i] in absent
    fractions = (1 - count / len(alternatives) for count in disagreement_counts)
    return [next(fractions) if text else nan for text in texts]


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))
