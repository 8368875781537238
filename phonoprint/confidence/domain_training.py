"""Counts the N-grams of the in-domain language model, and cross-fits it by speaker."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import Int8Array, Int64Array, RecordArray
from phonoprint.confidence.domain_model import (
    MAX_ORDER,
    NGRAM,
    SENTINEL_KEY,
    TOTAL_KEY,
    DomainModel,
    compute_ngram_keys,
    convert_to_token,
)
from phonoprint.confidence.labeling import CORRECT, UNLABELED

NO_FOLD = -1  # holds nothing out
_OCCURRENCE = np.dtype(
    [("key", "i8"), ("speaker_id", "i4"), ("labels", "i1", MAX_ORDER), ("is_transcript", "?")]
)


class Sentence(NamedTuple):
    """Normalized words of a reference segment, or of an utterance, which has `labels`."""

    speaker_id: int
    texts: Sequence[str]
    is_transcript: bool  # a reference, or an utterance of a call that has none
    labels: Int8Array | None = None


def find_shared_words(occurrences: Iterable[tuple[int, str]], min_speaker_count: int) -> set[str]:
    """Return the words that `min_speaker_count` speakers said, from (speaker id, word) pairs."""
    counts = Counter(word for _, word in set(occurrences))
    return {word for word, count in counts.items() if count >= min_speaker_count}


def fit_domain_models(
    sentences: Sequence[Sentence], fold_count: int, min_speaker_count: int
) -> dict[int, DomainModel]:
    """Return a model without each fold, `speaker_id % fold_count`, and for NO_FOLD one of all."""
    tokens = (
        (item.speaker_id, convert_to_token(text)) for item in sentences for text in item.texts
    )
    empty = DomainModel(tuple(sorted(find_shared_words(tokens, min_speaker_count))))
    token_ids = [np.array([*map(empty.get_token_id, item.texts)], np.int64) for item in sentences]
    occurrences = np.concatenate(list(map(_list_occurrences, sentences, token_ids, strict=True)))
    occurrences = occurrences[np.lexsort((occurrences["speaker_id"], occurrences["key"]))]
    folds = occurrences["speaker_id"] % fold_count
    models = {
        fold: replace(empty, ngrams=_count_ngrams(occurrences[folds != fold], min_speaker_count))
        for fold in {NO_FOLD, *(sentence.speaker_id % fold_count for sentence in sentences)}
    }
    held_out_features = [
        models[sentence.speaker_id % fold_count].compute_features(ids)
        for sentence, ids in zip(sentences, token_ids, strict=True)
        if sentence.labels is not None
    ]
    means = np.concatenate(held_out_features).mean(axis=0).round(6)
    return {fold: replace(model, means=means) for fold, model in models.items()}


def _list_occurrences(sentence: Sentence, token_ids: Int64Array) -> RecordArray:
    """Return a row for each N-gram of `sentence`, and a TOTAL_KEY row for each of its words."""
    keys = compute_ngram_keys(token_ids)
    totals = np.full_like(keys[:1], SENTINEL_KEY)
    totals[0, 2:-2] = TOTAL_KEY
    labels = np.full(keys.shape[1] + MAX_ORDER - 1, UNLABELED, np.int8)
    if sentence.labels is not None:
        labels[2:][: len(token_ids)] = sentence.labels
    rows = np.empty((MAX_ORDER + 1, keys.shape[1]), _OCCURRENCE)
    rows["key"] = np.concatenate([totals, keys])
    rows["speaker_id"], rows["is_transcript"] = sentence.speaker_id, sentence.is_transcript
    rows["labels"] = np.lib.stride_tricks.sliding_window_view(labels, MAX_ORDER)
    for row, order in enumerate((1, *range(1, MAX_ORDER + 1))):
        rows["labels"][row, :, order:] = UNLABELED
    return np.asarray(rows[rows["key"] != SENTINEL_KEY])


def _count_ngrams(occurrences: RecordArray, min_speaker_count: int) -> RecordArray:
    """Return the NGRAM table of `occurrences`, which are sorted by key and then by speaker."""
    keys = np.unique(np.append(occurrences["key"], [TOTAL_KEY, SENTINEL_KEY]))
    ngrams = np.zeros(len(keys), NGRAM)
    ngrams["key"] = keys

    def select_shared(rows: RecordArray) -> tuple[RecordArray, Int64Array, Int64Array]:
        """Return the rows of shared N-grams, their indices in `keys`, and all speaker counts."""
        indices = keys.searchsorted(rows["key"])
        is_first = (np.diff(indices, prepend=-1) | np.diff(rows["speaker_id"], prepend=-1)) != 0
        speaker_counts = np.bincount(indices[is_first], minlength=len(keys))
        speaker_counts[speaker_counts < min_speaker_count] = 0
        is_shared = speaker_counts[indices] > 0
        return rows[is_shared], indices[is_shared], speaker_counts

    _, indices, ngrams["speaker_count"] = select_shared(occurrences[occurrences["is_transcript"]])
    np.add.at(ngrams["count"], indices, np.float32(1))
    rows, indices, _ = select_shared(occurrences[(occurrences["labels"] != UNLABELED).any(axis=1)])
    for position, labels in enumerate(rows["labels"].T):
        ngrams["labeled_counts"][:, position] = np.bincount(indices, labels != UNLABELED, len(keys))
        ngrams["correct_counts"][:, position] = np.bincount(indices, labels == CORRECT, len(keys))
    is_kept = (ngrams["count"] > 0) | ngrams["labeled_counts"].any(axis=1)
    return ngrams[is_kept | np.isin(keys, [TOTAL_KEY, SENTINEL_KEY])]
