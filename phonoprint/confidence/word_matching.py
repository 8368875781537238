"""Forced alignment of pronunciations with the phone network's frame scores.

The resulting `match` features generalize SAS to any number of streams, in any phone sets.
"""

import numpy as np
from numba import njit

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, Int64Array, RecordArray
from phonoprint.confidence.lexicon import SILENCE_ID
from phonoprint.confidence.network import (
    INPUTS_PER_STREAM,
    PhoneNetwork,
    compute_frame_inputs,
    compute_frame_scores,
)
from phonoprint.data.phone_array import PhoneArray

STATES_PER_PHONE = 3  # so a phone lasts at least 30 ms, unless the path skips a state
MAX_FRAMES_PER_WORD = 300  # only the end of a longer word is aligned: recognizers start words early

# A word's frames, and the range of its pronunciation in the utterance's concatenated phone ids.
WORD_SPAN = np.dtype(
    [(name, np.int64) for name in ("start_frame", "end_frame", "start_phone", "end_phone")]
)
# The features of the same names, before rounding to float32.
_WORD_MATCH = np.dtype(
    [
        ("match", np.float64),
        ("match_total", np.float64),
        ("match_worst", np.float64),
        ("squeezed", np.float64),
        ("silence", np.float64),
        ("silence_before", np.float64),
        ("match_path", np.float64),
    ]
)
_LEADING_FRAMES = 10  # scored before each word, for `silence_before`
_SKIP_COST = 3.0
_SKIPPED_PHONE_SCORE = _MIN_SILENCE_SCORE = -1.0
_SKIPPED_PHONE_MARGIN = -3.0


@njit(cache=True, nogil=True)
def find_best_path(scores: Float32Array, states: Int64Array) -> Int64Array:
    """Return each frame's index in `states` on the Viterbi path. Silence states are optional."""
    state_count = len(states)
    totals = np.full(state_count + 2, -1e30)  # two entries before the first state start the path
    totals[1] = 0
    steps = np.empty((len(scores), state_count), np.int8)
    for frame in range(len(scores)):
        for state in range(state_count - 1, -1, -1):
            best, step = totals[state + 2], 0
            if totals[state + 1] > best:
                best, step = totals[state + 1], 1
            skip = totals[state] - (_SKIP_COST if state and states[state - 1] != SILENCE_ID else 0)
            if skip > best:
                best, step = skip, 2
            totals[state + 2], steps[frame, state] = best + scores[frame, states[state]], step
        totals[1] = -1e30
    current_state, best, skip_cost = 0, -1e29, 0.0
    for state in range(state_count - 1, -1, -1):
        if totals[state + 2] - skip_cost > best:
            current_state, best = state, totals[state + 2] - skip_cost
        skip_cost += _SKIP_COST if states[state] != SILENCE_ID else 0
    path = np.empty(len(scores), np.int64)
    for frame in range(len(scores) - 1, -1, -1):
        path[frame] = current_state
        current_state -= steps[frame, current_state]
    return path


@njit(cache=True, nogil=True)
def match_words(
    phones: PhoneArray, spans: RecordArray, phone_ids: Int64Array, network: PhoneNetwork
) -> tuple[RecordArray, BoolArray, Float64Array, Int64Array]:
    """Align the pronunciation of each word in `spans` with `phones`.

    Returns each word's match features (NaN where missing), whether each stream covers it as
    [word, stream], and the mean score and center frame of each entry of `phone_ids`.
    """
    first_inputs, log_priors = network.first_inputs, network.log_priors
    matches = np.empty(len(spans), _WORD_MATCH)
    is_covered = np.zeros((len(spans), len(first_inputs)), np.bool_)
    phone_scores, centers = np.zeros(len(phone_ids)), np.zeros(len(phone_ids), np.int64)
    frame_counts, margins = np.zeros(len(phone_ids), np.int64), np.zeros(len(phone_ids))
    for word in range(len(spans)):
        span, match = spans[word], matches[word]
        match["match"] = match["match_total"] = match["match_worst"] = match["match_path"] = np.nan
        match["squeezed"] = match["silence"] = match["silence_before"] = np.nan
        end = max(span["end_frame"], span["start_frame"] + 1)
        start = max(span["start_frame"], end - MAX_FRAMES_PER_WORD)
        inputs = compute_frame_inputs(phones, first_inputs, start - _LEADING_FRAMES, end)
        if not _mask_uncovered_streams(inputs, is_covered[word]):
            continue
        scores = compute_frame_scores(inputs, network)
        silence_before = silence_within = 0.0
        for frame in range(len(scores)):
            probability = np.exp(scores[frame, SILENCE_ID] + log_priors[SILENCE_ID])
            silence_before += probability * (frame < _LEADING_FRAMES)
            silence_within += probability * (frame >= _LEADING_FRAMES)
            scores[frame, SILENCE_ID] = min(max(scores[frame, SILENCE_ID], _MIN_SILENCE_SCORE), 0)
        match["silence"] = silence_within / (end - start)
        match["silence_before"] = silence_before / _LEADING_FRAMES

        start_phone, phone_count = span["start_phone"], span["end_phone"] - span["start_phone"]
        if not phone_count:
            continue
        states = np.full(STATES_PER_PHONE * phone_count + 2, SILENCE_ID, np.int64)
        for state in range(STATES_PER_PHONE * phone_count):
            states[state + 1] = phone_ids[start_phone + state // STATES_PER_PHONE]
        scores = scores[_LEADING_FRAMES:]
        path = find_best_path(scores, states)
        match["match_path"] = 0
        for frame in range(len(path)):
            phone = states[path[frame]]
            match["match_path"] += scores[frame, phone]
            if phone != SILENCE_ID:
                i = start_phone + (path[frame] - 1) // STATES_PER_PHONE
                log_posterior = best = scores[frame, phone] + log_priors[phone]
                for competitor in range(1, len(log_priors)):
                    best = max(best, scores[frame, competitor] + log_priors[competitor])
                phone_scores[i] += scores[frame, phone]
                margins[i] += log_posterior - best
                centers[i] += frame
                frame_counts[i] += 1

        total = min_margin = short_phone_count = 0.0
        for i in range(start_phone, start_phone + phone_count):
            count = frame_counts[i]
            phone_scores[i] = phone_scores[i] / count if count else _SKIPPED_PHONE_SCORE
            centers[i] = start + centers[i] // max(count, 1)
            total += phone_scores[i]
            min_margin = min(min_margin, margins[i] / count if count else _SKIPPED_PHONE_MARGIN)
            short_phone_count += count <= STATES_PER_PHONE
        match["match"], match["match_total"] = total / phone_count, total
        match["match_worst"], match["squeezed"] = min_margin, short_phone_count / phone_count
    return matches, is_covered, phone_scores, centers


@njit(cache=True, nogil=True)
def _mask_uncovered_streams(inputs: Int64Array, is_covered: BoolArray) -> bool:
    """Zero the `inputs` of streams that cover under half of the word; return whether any remain.

    `is_covered` receives the result for each stream.
    """
    for stream in range(len(is_covered)):
        column, frame_count = stream * INPUTS_PER_STREAM, 0
        for frame in range(_LEADING_FRAMES, len(inputs)):
            frame_count += inputs[frame, column] > 0
        is_covered[stream] = 2 * frame_count >= len(inputs) - _LEADING_FRAMES
        if not is_covered[stream]:
            inputs[:, column : column + INPUTS_PER_STREAM] = 0
    return bool(is_covered.any())
