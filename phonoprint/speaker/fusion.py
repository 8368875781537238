"""Combines phone and embedding scores, and tests each row under the calibration of its subset.

A row's subset is the kinds of evidence that it was scored on, which its stream scores show.
"""

from enum import IntEnum
from typing import NamedTuple

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray, Float64Array, IntArray
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker import evidence
from phonoprint.speaker.decision import Calibration, SequentialTest, TestResults, WatchlistResult
from phonoprint.speaker.evidence import EvidenceScores

_PHONE_WEIGHT = 0.2  # of the phones' z-score; that of the embeddings is 1
# A call whose embeddings start late or stop is tested on two subsets in turn, and each test is a
# chance of a false accept. So the z-score is lowered once the embeddings lag behind the phones.
LAG_PENALTY = 0.4
_LAG_SECONDS = (4.0, 10.0)  # over which the penalty rises from zero


class Subset(IntEnum):
    PHONES = 0
    EMBEDDINGS = 1
    BOTH = 2

    def select_evidence(self, window: SpeechWindow) -> SpeechWindow | None:
        """Return this subset's part of `window`, or None if `window` lacks one of its kinds."""
        phones, embeddings = SpeechWindow(window.phones), window._replace(phones=window.phones[:0])
        if self is Subset.BOTH:
            return None if phones.is_empty or embeddings.is_empty else window
        selected = phones if self is Subset.PHONES else embeddings
        return None if selected.is_empty else selected


class Calibrations(NamedTuple):
    """A calibration for each `Subset`, in its order, all fitted to the same trials."""

    phones: Calibration
    embeddings: Calibration
    both: Calibration


def fuse_scores(
    phones: EvidenceScores,
    embeddings: EvidenceScores,
    phone_calibration: Calibration,
    embedding_calibration: Calibration,
) -> EvidenceScores:
    """Return the weighted sum of the kinds' z-scores, with the lengths of the embeddings.

    The stream scores are the phones' and then the embeddings', and add up to the raw score.
    """
    phone_score, phone_columns = _standardize(phones, phone_calibration)
    embedding_score, embedding_columns = _standardize(embeddings, embedding_calibration)
    leading = embeddings.table[..., : evidence.FIRST_STREAM_SCORE]
    table = np.concatenate([leading, _PHONE_WEIGHT * phone_columns, embedding_columns], axis=-1)
    lag_seconds = phones.test_seconds - embeddings.test_seconds
    table[..., evidence.RAW_SCORE] = embedding_score + _PHONE_WEIGHT * phone_score
    table[..., evidence.NORMALIZED_SCORE] = table[..., evidence.RAW_SCORE]
    table[..., evidence.NORMALIZED_SCORE] -= np.interp(lag_seconds, _LAG_SECONDS, (0, LAG_PENALTY))
    if table.shape[-1] > evidence.RECENT_SECONDS and table[..., evidence.RECENT_SECONDS].any():
        # The phones' recent score covers more speech, and would delay the detection of a change.
        mean, std = embedding_calibration.interpolate_moments(table[..., evidence.RECENT_SECONDS])
        table[..., evidence.RECENT_SCORE] = (table[..., evidence.RECENT_SCORE] - mean) / std
    return EvidenceScores(table)


def _standardize(
    scores: EvidenceScores, calibration: Calibration
) -> tuple[Float64Array, Float64Array]:
    """Return each row's z-score, or 0 if it is not scored, and its division among the streams."""
    mean, std = calibration.interpolate_moments(scores.test_seconds)
    is_scored = scores.is_scored
    z_scores = np.where(is_scored, (scores.normalized_score - mean) / std, 0)
    scales = np.where(is_scored, std * scores.table[..., evidence.SCORE_SCALE], np.nan)
    columns = scores.stream_scores / scales[..., None]
    is_used = np.isfinite(columns)
    remainders = z_scores - columns.sum(axis=-1, where=is_used)
    return z_scores, columns + (remainders / np.maximum(is_used.sum(axis=-1), 1))[..., None]


class FusedTest(SequentialTest):
    """The sequential test of a model with both kinds. `subset_tests` is indexed by `Subset`."""

    def __init__(
        self, calibrations: Calibrations, rate: float, phone_stream_count: int, stream_count: int
    ) -> None:
        super().__init__(calibrations.phones, rate, returns_llr=True)
        self._phone_stream_count = phone_stream_count
        # An LLR's constant term is attributed to each kind by its share of the score's variance.
        shares = np.full(stream_count, 1 / (stream_count - phone_stream_count))
        shares[:phone_stream_count] = _PHONE_WEIGHT**2 / phone_stream_count
        knot_count = len(calibrations.embeddings.log_seconds)
        standardized = msgspec.structs.replace(  # `fuse_scores` has applied the moments
            calibrations.embeddings,
            impostor_means=[0.0] * knot_count,
            impostor_stds=[1.0] * knot_count,
        )
        self.subset_tests = [
            SequentialTest(calibration, rate, returns_llr=True, stream_shares=shares)
            for calibration in calibrations._replace(embeddings=standardized)
        ]

    def evaluate_scores(
        self,
        scores: EvidenceScores,
        is_final: BoolArray,
        threshold_offsets: Float64Array | None = None,
    ) -> TestResults:
        subsets = self._find_subsets(scores)
        first, *others = set(subsets.tolist()) or [Subset.PHONES]
        results = self.subset_tests[first].evaluate_scores(scores, is_final, threshold_offsets)
        for subset in others:
            test, rows = self.subset_tests[subset], subsets == subset
            subset_results = test.evaluate_scores(scores, is_final, threshold_offsets)
            for output, values in zip(results, subset_results, strict=True):
                np.asarray(output)[rows] = np.asarray(values)[rows]
        return results

    def evaluate_watchlist_match(self, scores: EvidenceScores, list_size: int) -> WatchlistResult:
        subset = int(self._find_subsets(scores).item())
        return self.subset_tests[subset].evaluate_watchlist_match(scores, list_size)

    def _find_subsets(self, scores: EvidenceScores) -> IntArray:
        is_used = np.isfinite(scores.stream_scores)
        has_phones = is_used[:, : self._phone_stream_count].any(axis=1)
        has_embeddings = is_used[:, self._phone_stream_count :].any(axis=1)
        return np.where(has_embeddings, Subset.EMBEDDINGS + has_phones, Subset.PHONES)
