"""The paper's two comparisons of a word with one free phone loop.

LSR is the likelihood score ratio, and SAS the sequence alignment score. `phones` is one stream;
`spans` has the dtype `word_matching.WORD_SPAN`, and indexes the pronunciations in `phone_ids`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit
lazy from scipy.cluster.hierarchy import fcluster, linkage

from phonoprint.arrays import BoolArray, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.lexicon import ARPABET_GROUPS, MAX_PHONES_PER_WORD
from phonoprint.data.phone_array import PhoneArray

_GAP = 0  # the confusion matrix's row for insertions, and its column for deletions
_DELETION, _INSERTION, _SUBSTITUTION = 1, 2, 3  # alignment steps; 0 ends the backtrace
_SAME_GROUP_PENALTY, _OTHER_GROUP_PENALTY, _GAP_PENALTY = 0.25, 0.5, 1.0
_MAX_LABELS_PER_WORD = 2 * MAX_PHONES_PER_WORD
_TRAINING_ITERATIONS = 4
_NO_COUNTS = np.zeros((0, 0))


class AlignmentInput(NamedTuple):
    """The loop's phones and the words of one utterance."""

    phones: PhoneArray
    spans: RecordArray
    phone_ids: Int64Array


def select_stream(phones: PhoneArray, stream: int) -> PhoneArray:
    """Return the phones of `stream`; `phones` must be sorted by stream."""
    start, end = phones["stream"].searchsorted((stream, stream + 1))
    return phones[start:end]


@njit(cache=True, nogil=True)
def compute_loop_likelihoods(phones: PhoneArray, spans: RecordArray) -> Float64Array:
    """Return the loop's log-likelihood per frame in each word; NaN if it covers less than half."""
    ends, starts = np.empty(len(phones), np.int64), np.empty(len(phones), np.int64)
    score_sums, frame_sums = np.zeros(len(phones) + 1), np.zeros(len(phones) + 1)  # prefix sums
    for i in range(len(phones)):
        ends[i], score = phones[i]["end"], phones[i]["log_likelihood"]
        starts[i] = max(phones[i]["start"], ends[i - 1]) if i else phones[i]["start"]
        is_usable = not np.isnan(score) and starts[i] < ends[i]
        score_sums[i + 1] = score_sums[i] + (score if is_usable else 0)
        frame_sums[i + 1] = frame_sums[i] + (ends[i] - starts[i] if is_usable else 0)
    likelihoods = np.full(len(spans), np.nan)
    for word in range(len(spans)):
        start, end = spans[word]["start_frame"], spans[word]["end_frame"]
        score = frame_count = 0.0
        for frame, sign in ((start, -1), (end, 1)):
            i = np.searchsorted(ends, frame + 1)
            is_inside = i < len(ends) and frame > starts[i]
            fraction = (frame - starts[i]) / (ends[i] - starts[i]) if is_inside else 0.0
            j = i + is_inside
            score += sign * (score_sums[i] + fraction * (score_sums[j] - score_sums[i]))
            frame_count += sign * (frame_sums[i] + fraction * (frame_sums[j] - frame_sums[i]))
        if 2 * frame_count >= end - start > 0:
            likelihoods[word] = score / frame_count
    return likelihoods


def compute_alignment_scores(
    utterance: AlignmentInput, is_silence: BoolArray, confusion_scores: Float64Array
) -> Float64Array:
    """Return each word's SAS: the mean log score per step of its best alignment with the loop."""
    return _align_words(utterance, is_silence, confusion_scores, _NO_COUNTS)


def fit_confusion_scores(
    utterances: Sequence[AlignmentInput], is_silence: BoolArray, phone_count: int
) -> Float64Array:
    """Estimate log scores [1 + phone, 1 + label] by Viterbi training on correct words.

    Each confusion probability is divided by the label's prior, so that a label which the loop
    emits everywhere supports no particular phone.
    """
    scores = np.zeros((phone_count + 1, len(is_silence) + 1))
    scores[_GAP] = scores[:, _GAP] = -_GAP_PENALTY
    for _ in range(_TRAINING_ITERATIONS):
        counts = np.zeros_like(scores)
        for utterance in utterances:
            _align_words(utterance, is_silence, scores, counts)
        label_priors = (counts.sum(axis=0) + 1) / (counts.sum() + counts.shape[1])
        smoothed = counts + 10 * label_priors
        probabilities = smoothed / smoothed.sum(axis=1, keepdims=True)
        scores = np.log(probabilities / label_priors)
        scores[_GAP] -= _GAP_PENALTY
        scores[:, _GAP] -= _GAP_PENALTY
    groups = cluster_confusable_phones(probabilities[1:, 1:])
    phone_by_label = counts[1:, 1:].argmax(axis=0)  # the phone most often aligned with each label
    is_same_group = groups[:, None] == groups[phone_by_label]
    penalties = np.where(is_same_group, _SAME_GROUP_PENALTY, _OTHER_GROUP_PENALTY)
    penalties[phone_by_label, np.arange(len(phone_by_label))] = 0
    scores[1:, 1:] -= penalties
    return scores


def cluster_confusable_phones(probabilities: Float64Array) -> Int64Array:
    """Return a confusability group for each phone, from its row of label `probabilities`."""
    tree = linkage(np.sqrt(probabilities), "ward")
    return np.asarray(fcluster(tree, len(ARPABET_GROUPS), "maxclust"), np.int64)


@njit(cache=True, nogil=True)
def _align_words(
    utterance: AlignmentInput, is_silence: BoolArray, scores: Float64Array, counts: Float64Array
) -> Float64Array:
    """Return each word's mean score per step, or NaN. A non-empty `counts` counts the steps."""
    phones, spans, phone_ids = utterance
    mean_scores = np.full(len(spans), np.nan)
    ends = np.empty(len(phones), np.int64)
    for i in range(len(phones)):
        ends[i] = phones[i]["end"]
    labels = np.empty(_MAX_LABELS_PER_WORD + 1, np.int64)
    totals = np.empty((MAX_PHONES_PER_WORD + 1, _MAX_LABELS_PER_WORD + 1))
    steps = np.empty(totals.shape, np.int8)
    for word in range(len(spans)):
        span = spans[word]
        start, end, offset = span["start_frame"], span["end_frame"], span["start_phone"] - 1
        phone_count, label_count = span["end_phone"] - span["start_phone"], 0
        first = np.searchsorted(ends, start + 1)
        if not phone_count or first == len(phones) or 2 * ends[-1] < start + end:
            continue
        if phones[first]["start"] > end:
            continue
        for i in range(first, min(first + _MAX_LABELS_PER_WORD, len(phones))):
            midpoint = (phones[i]["start"] + ends[i]) // 2
            if midpoint >= end:
                break
            if midpoint >= start and not is_silence[phones[i]["label"]]:
                label_count += 1
                labels[label_count] = phones[i]["label"] + 1
        for row in range(phone_count + 1):
            phone = phone_ids[offset + row] if row else _GAP
            for column in range(label_count + 1):
                best, step = (-np.inf if row or column else 0.0), 0
                if row and column:
                    best = totals[row - 1, column - 1] + scores[phone, labels[column]]
                    step = _SUBSTITUTION
                if row:
                    total = totals[row - 1, column] + scores[phone, _GAP]
                    if total > best:
                        best, step = total, _DELETION
                if column:
                    total = totals[row, column - 1] + scores[_GAP, labels[column]]
                    if total > best:
                        best, step = total, _INSERTION
                totals[row, column], steps[row, column] = best, step
        row, column, step_count = phone_count, label_count, 0
        while steps[row, column]:
            has_phone, has_label = steps[row, column] != _INSERTION, steps[row, column] != _DELETION
            if len(counts):
                phone = phone_ids[offset + row] if has_phone else _GAP
                counts[phone, labels[column] if has_label else _GAP] += 1
            row, column, step_count = row - has_phone, column - has_label, step_count + 1
        mean_scores[word] = totals[phone_count, label_count] / step_count
    return mean_scores
