"""The result of looking up a claimed identity."""

from collections.abc import Sequence

import msgspec

from phonoprint.schemas.results import Outcome
lazy from phonoprint.speaker import Voiceprint


class ClaimedAccount(msgspec.Struct, frozen=True):
    """An enrolled account, with its history and the deployment's calibration."""

    voiceprints: Sequence[Voiceprint]  # one; offline scoring has one for each trial of the call
    threshold_offset: float | None  # z-score added to the threshold; None if not calibrated
    recent_fingerprints: Sequence[bytes] = ()  # of the latest accepted calls
    is_locked: bool = False
    # Without the check on live calls, which are history. UNSET selects `threshold_offset`.
    dry_run_threshold_offset: float | msgspec.UnsetType | None = msgspec.UNSET


type AccountLookup = ClaimedAccount | Outcome  # an outcome explains why there is no voiceprint
