"""Detects token times in the wrong unit, from the durations of the tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.errors import BadFile

_MIN_SAMPLE_SIZE = 20  # tokens; shorter calls are pooled
_MIN_DURATION_SECONDS = 0.015
_MIN_LONG_TOKEN_COUNT = 4
_OUTLIER_FRACTION = 0.75
_UNIT_HINT = "HTK uses 100 ns ticks; others use seconds"
_FRAME_SHIFT_HINT = "For a Kaldi chain model, write the CTM with --frame-shift=0.03"


class Timing(NamedTuple):
    """The times of one call's tokens of one stream, in seconds and in order."""

    starts: Float64Array
    ends: Float64Array


@dataclass(frozen=True)
class TimeLimits:
    """Bounds on the times of tokens that speech satisfies."""

    token_name: str
    max_seconds: float  # of the duration of one token in four
    min_step_seconds: float  # of the median time between starts; CTC tokens last only one frame

    def validate_times(self, timings: Mapping[str, Timing], source: Path | str) -> list[str]:
        """Raise `BadFile` if `timings`, by call id, indicate a wrong time unit.

        One recording of noise or music can violate the bounds. So a majority of the calls must,
        unless a call's tokens are shorter than any recognizer's frame. Returns the minority.
        """
        samples = {
            f"call {call_id}": _measure_tokens(timing)
            for call_id, timing in timings.items()
            if len(timing.starts) >= _MIN_SAMPLE_SIZE
        }
        short_calls = [item for item in timings.values() if len(item.starts) < _MIN_SAMPLE_SIZE]
        if short_calls:
            durations, steps = zip(*map(_measure_tokens, short_calls), strict=True)
            samples["this file"] = _Sample(np.concatenate(durations), np.concatenate(steps))
        violations = {
            location: hint for location, item in samples.items() if (hint := self._diagnose(item))
        }
        for location, hint in violations.items():
            if 2 * len(violations) > len(samples) or samples[location].is_too_short():
                raise BadFile(
                    source,
                    f"the times are in the wrong unit: the median {self.token_name} of {location} "
                    f"lasts {np.median(samples[location].durations):.3g} s. {hint}",
                )
        return [call_id for call_id in timings if f"call {call_id}" in violations]

    def _diagnose(self, sample: _Sample) -> str | None:
        """Return the remedy if `sample` violates a bound, and else None."""
        count = len(sample.durations)
        # A few long tokens can be valid: a call may contain only silence.
        max_seconds = self.max_seconds * (1 if count >= _MIN_SAMPLE_SIZE else 10)
        long_count = np.count_nonzero(sample.durations > max_seconds)
        is_too_long = count >= _MIN_LONG_TOKEN_COUNT and long_count > _OUTLIER_FRACTION * count
        if is_too_long or sample.is_too_short():
            return _UNIT_HINT
        fast_count = np.count_nonzero(sample.steps < self.min_step_seconds)
        if count >= _MIN_SAMPLE_SIZE and 2 * fast_count > len(sample.steps):
            return _FRAME_SHIFT_HINT
        return None


class _Sample(NamedTuple):
    """The positive durations of some tokens, and the positive differences of their starts."""

    durations: Float64Array
    steps: Float64Array

    def is_too_short(self) -> bool:
        short_count = np.count_nonzero(self.durations < _MIN_DURATION_SECONDS)
        return bool(short_count > _OUTLIER_FRACTION * len(self.durations))


def _measure_tokens(timing: Timing) -> _Sample:
    durations, steps = timing.ends - timing.starts, timing.starts[1:] - timing.starts[:-1]
    return _Sample(durations[durations > 0], steps[steps > 0])


# The median step of a call's phones is 0.07 to 0.145 s for five recognizers on telephone speech.
PHONE_TIME_LIMITS = TimeLimits("phone", max_seconds=0.4, min_step_seconds=0.048)
WORD_TIME_LIMITS = TimeLimits("word", max_seconds=4.0, min_step_seconds=0.0)
