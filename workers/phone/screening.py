"""The tests that a call must pass, besides the threshold, before it is accepted."""

from math import inf
from typing import Literal

import numpy as np
from msgspec import UNSET

from phonoprint.schemas.evidence import SessionContext
from phonoprint.workers.accounts import ClaimedAccount
from phonoprint.workers.phone.speech_buffer import SpeechBuffer
from phonoprint.workers.phone.window_cropping import crop_window, find_speech_start, truncate_window
lazy from phonoprint.arrays import BoolArray
lazy from phonoprint.speaker import SpeakerModel

# A late claim is also tested on two windows, which start this much speech before the claim.
_SHORT_WINDOW_SECONDS, _LONG_WINDOW_SECONDS = 4.0, 15.0
# The z-score by which the short window may miss the threshold; it falls as the window grows.
_SHORT_WINDOW_TOLERANCE = 1.0


class AccountScreen:
    """A claimed account as one session tests it. Rows are the account's voiceprints."""

    __slots__ = (
        *("_contains_session", "_false_accept_rate", "_fingerprints", "_speaker_model", "batch"),
        *("_window_starts", "is_locked", "threshold_offset"),
    )

    def __init__(
        self, speaker_model: SpeakerModel, account: ClaimedAccount, context: SessionContext
    ) -> None:
        voiceprints, offset = account.voiceprints, account.threshold_offset
        recent_fingerprints = () if context.dry_run else account.recent_fingerprints
        if context.dry_run and account.dry_run_threshold_offset is not UNSET:
            offset = account.dry_run_threshold_offset
        self.batch = speaker_model.stack_voiceprints(voiceprints)
        self.threshold_offset = inf if offset is None else offset
        self.is_locked = account.is_locked and not context.dry_run
        self._speaker_model, self._false_accept_rate = speaker_model, context.false_accept_rate
        self._fingerprints = [(each.fingerprint, *recent_fingerprints) for each in voiceprints]
        self._window_starts: list[int] = []  # of a late claim's short and long windows
        self._contains_session = [each.contains_call(context.session) for each in voiceprints]

    @property
    def row_count(self) -> int:
        return len(self._fingerprints)

    def screen_rows(
        self, row_indices: list[int], speech: SpeechBuffer, claim_frame: int
    ) -> list[Literal["accept", "replay"] | None]:
        """Return `SpeakerEvidence.screened_outcomes`, given the rows that reached the threshold."""
        outcomes: list[Literal["accept", "replay"] | None] = [None] * self.row_count
        if claim_frame > 0 and row_indices:
            is_match = self._match_recent_speech(speech, claim_frame)
            row_indices = [index for index in row_indices if is_match[index]]
        for index in row_indices:
            is_replay = self._contains_session[index] or self.detect_replay(speech, index)
            outcomes[index] = "replay" if is_replay else "accept"
        return outcomes

    def detect_replay(self, speech: SpeechBuffer, row_index: int = 0) -> bool:
        """Return whether the scored speech repeats an enrollment call or a recent accepted call.

        A voiceprint that was extended from this session is not tested, since it would match.
        """
        return not self._contains_session[row_index] and self._speaker_model.is_replay(
            speech.select_scored_window(), self._fingerprints[row_index]
        )

    def _match_recent_speech(self, speech: SpeechBuffer, claim_frame: int) -> BoolArray:
        """Return, for each row, whether the speech around and after the claim matches alone."""
        model, window = self._speaker_model, speech.select_scored_window()
        if not self._window_starts:
            earlier = truncate_window(window, claim_frame - speech.phones.origin_frame)
            self._window_starts = [
                find_speech_start(model, earlier, seconds)
                for seconds in (_SHORT_WINDOW_SECONDS, _LONG_WINDOW_SECONDS)
            ]
        test = model.create_sequential_test(self._false_accept_rate)
        is_match, is_final = np.ones(self.row_count, bool), np.ones(self.row_count, bool)
        offsets = np.full(self.row_count, self.threshold_offset)
        for start_frame, tolerance in zip(
            self._window_starts, (_SHORT_WINDOW_TOLERANCE, 0.0), strict=True
        ):
            scores = model.score_window(crop_window(window, start_frame), self.batch)
            growth = np.maximum(scores.test_seconds / _SHORT_WINDOW_SECONDS, 1)
            is_match &= (
                test.evaluate_scores(scores, is_final, offsets).margin >= -tolerance / growth
            )
        return is_match
