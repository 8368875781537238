"""The in-domain language model: counts of the deployment's own N-grams, up to trigrams.

Numbers and letters are replaced by their class, and an N-gram is kept only if several speakers
said it, so the model contains nothing that identifies one caller.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numba import njit

from phonoprint.arrays import Float64Array, Int64Array, RecordArray
from phonoprint.confidence.normalization import NUMBER_WORDS

MAX_ORDER = 3
BITS_PER_TOKEN = 21  # a key is the N-gram's token ids, with the last one in the lowest bits
UNKNOWN_ID, START_ID, END_ID, FIRST_WORD_ID = range(4)
TOTAL_KEY, SENTINEL_KEY = 0, np.iinfo(np.int64).max  # of the first and of the last, empty, row
NGRAM = np.dtype(
    [
        ("key", "<i8"),
        ("count", "<f4"),  # in the transcripts, as is `speaker_count`
        ("speaker_count", "<f4"),
        ("labeled_counts", "<f4", MAX_ORDER),  # in the recognizer's output, by position
        ("correct_counts", "<f4", MAX_ORDER),
    ]
)
DOMAIN_FEATURES = (
    *("domain", "domain_unigram", "domain_bigram", "domain_trigram", "domain_fit"),
    "prior_in_context",
)
_FEATURE_COUNT = len(DOMAIN_FEATURES)
_BACKOFF_COUNT = 5.0  # the weight of the next lower order in an N-gram probability
_PRIOR_BACKOFF_COUNT = 4.0  # the same, in the fraction of correct words


@dataclass(frozen=True, eq=False)
class DomainModel:
    """`ngrams` has the dtype NGRAM and is sorted by key. The default has only missing features.

    `means` are subtracted from the features. A word that training did not contain is then far
    below 0 in a narrow domain, and near 0 in a domain where most words are new.
    """

    vocabulary: tuple[str, ...] = ()  # from FIRST_WORD_ID on
    ngrams: RecordArray = field(default_factory=lambda: np.zeros(0, NGRAM))
    means: Float64Array = field(default_factory=lambda: np.zeros(_FEATURE_COUNT))

    def get_token_id(self, text: str) -> int:
        """Return the id of the normalized word `text`."""
        return self._token_ids.get(convert_to_token(text), UNKNOWN_ID)

    def compute_features(self, token_ids: Int64Array) -> Float64Array:
        """Return [word, feature] for one utterance, in the order of DOMAIN_FEATURES."""
        return _compute_features(token_ids, self.ngrams, self.means)

    def to_parts(self) -> dict[str, Any]:
        """Return the arrays and strings to store, by archive key."""
        return {
            "domain_vocabulary": "".join(f"{token}\n" for token in self.vocabulary),
            "domain_ngrams": self.ngrams,
            "domain_means": self.means,
        }

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`. Models of format 1 have no such parts."""
        if "domain_ngrams" not in parts:
            return cls()
        vocabulary = tuple(parts["domain_vocabulary"].splitlines())
        means = parts["domain_means"].reshape(_FEATURE_COUNT)
        return cls(vocabulary, parts["domain_ngrams"].astype(NGRAM), means)

    @cached_property
    def _token_ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.vocabulary, FIRST_WORD_ID)}


def convert_to_token(text: str) -> str:
    """Return the normalized word `text`, or its class if it is a number or a letter.

    >>> [convert_to_token(text) for text in ("four", "fourteen", "forty", "4111", "b", "a")]
    ['<digit>', '<teen>', '<tens>', '<numeral>', '<letter>', 'a']
    """
    if text in NUMBER_WORDS:
        is_teen = text.endswith("teen") or text in ("ten", "eleven", "twelve")
        return "<teen>" if is_teen else "<tens>" if text.endswith("ty") else "<digit>"
    if any(map(str.isdigit, text)):
        return "<numeral>"
    is_letter = len(text) == 1 and text != text.upper() and text not in "ai"
    return "<letter>" if is_letter else "_".join(text.split())


@njit(cache=True, nogil=True)
def compute_ngram_keys(token_ids: Int64Array) -> Int64Array:
    """Return [order - 1, start] keys of an utterance padded with two boundary tokens at each end.

    An N-gram that contains an unknown token, or exceeds the padding, has SENTINEL_KEY.
    """
    padded = np.full(len(token_ids) + 4, END_ID, np.int64)
    padded[:2], padded[2:-2] = START_ID, token_ids
    keys = np.full((MAX_ORDER, len(padded)), SENTINEL_KEY, np.int64)
    for start in range(len(padded)):
        key = 0
        for offset in range(min(MAX_ORDER, len(padded) - start)):
            if padded[start + offset] == UNKNOWN_ID:
                break
            keys[offset, start] = key = key << BITS_PER_TOKEN | padded[start + offset]
    return keys


@njit(cache=True, nogil=True)
def _find_rows(keys: Int64Array, ngrams: RecordArray) -> RecordArray:
    """Return the row of each of `keys`, or the empty last row for one that is not stored."""
    indices = np.searchsorted(ngrams["key"], keys)
    for i in range(len(keys)):
        if ngrams[indices[i]]["key"] != keys[i]:
            indices[i] = len(ngrams) - 1
    return ngrams[indices]


@njit(inline="always")
def _compute_probability(ngram: Any, history: Any, lower_order: float) -> float:
    count = ngram["count"] + _BACKOFF_COUNT * lower_order
    return float(count / (history["count"] + _BACKOFF_COUNT))


@njit(inline="always")
def _compute_correct_rate(ngram: Any, position: int, lower_order: float) -> float:
    count = ngram["correct_counts"][position] + _PRIOR_BACKOFF_COUNT * lower_order
    return float(count / (ngram["labeled_counts"][position] + _PRIOR_BACKOFF_COUNT))


@njit(cache=True, nogil=True)
def _compute_features(
    token_ids: Int64Array, ngrams: RecordArray, means: Float64Array
) -> Float64Array:
    features = np.full((len(token_ids), _FEATURE_COUNT), np.nan)
    if not len(ngrams):
        return features
    keys, total = compute_ngram_keys(token_ids), ngrams[0]
    unigrams, bigrams = _find_rows(keys[0], ngrams), _find_rows(keys[1], ngrams)
    trigrams = _find_rows(keys[2], ngrams)
    scale = 1 / np.log(2.0 + total["speaker_count"])
    base_rate = _compute_correct_rate(total, 0, 0.5)
    for word in range(len(token_ids)):
        i = word + 2
        unigram, left, right = unigrams[i], bigrams[i - 1], bigrams[i]
        unigram_support = scale * np.log1p(unigram["speaker_count"])
        bigram_support = scale * np.log((1 + left["speaker_count"]) * (1 + right["speaker_count"]))
        support, trigram_support = unigram_support + bigram_support, 0.0
        for start in range(i - 2, i + 1):
            value = scale * np.log1p(trigrams[start]["speaker_count"])
            support, trigram_support = support + value, max(trigram_support, value)

        probability = (unigram["count"] + 0.5) / (total["count"] + 1)
        forward = _compute_probability(left, unigrams[i - 1], probability)
        forward = _compute_probability(trigrams[i - 2], bigrams[i - 2], forward)
        backward = _compute_probability(right, unigrams[i + 1], probability)
        backward = _compute_probability(trigrams[i], bigrams[i + 1], backward)

        rate = _compute_correct_rate(unigram, 0, base_rate)
        left_rate = _compute_correct_rate(left, 1, rate)
        right_rate = _compute_correct_rate(right, 0, rate)
        odds = 1.0
        for position, lower in enumerate((right_rate, (left_rate + right_rate) / 2, left_rate)):
            rate = min(_compute_correct_rate(trigrams[i - position], position, lower), 1 - 1e-9)
            odds *= rate / (1 - rate)

        fit, prior = np.log(max(forward, backward)), np.log(odds) / MAX_ORDER
        values = (support, unigram_support, bigram_support, trigram_support, fit, prior)
        for column, value in enumerate(values):
            features[word, column] = value - means[column]
    return features
