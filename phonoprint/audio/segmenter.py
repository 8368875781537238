"""Splits audio at pauses into segments to decode, with voice activity detection (VAD)."""

from dataclasses import dataclass

import numpy as np
import soxr
from numpy.typing import NDArray
from pocketsphinx import Vad

from phonoprint.arrays import Float32Array

NARROWBAND_RATE, WIDEBAND_RATE = 8000, 16000
_FRAME_SECONDS = 0.03
_LEADING_FRAMES = 6  # of silence retained before speech
_PAUSE_FRAMES = 10  # of silence that end a segment
_MIN_VOICED_FRAMES, _MAX_SEGMENT_FRAMES = 5, 300
_PROGRESS_INTERVAL_FRAMES = 33  # between the empty segments of a long silence


@dataclass(frozen=True)
class AudioSegment:
    """Speech from `start` to `end` seconds. An empty segment only advances the call's clock."""

    samples: NDArray[np.int16]
    sample_rate: int
    start: float
    end: float  # no later segment starts before this


class Segmenter:
    """Segments one call incrementally. The output does not depend on the block sizes.

    Segments are at 8 kHz if `narrowband` or if `sample_rate` is under 16 kHz, and else at 16 kHz.
    """

    def __init__(self, sample_rate: int, narrowband: bool = False) -> None:
        rate = NARROWBAND_RATE if narrowband or sample_rate < WIDEBAND_RATE else WIDEBAND_RATE
        self._output_rate = rate
        self._resampler = None if sample_rate == rate else soxr.ResampleStream(sample_rate, rate, 1)
        self._detector = Vad(Vad.MEDIUM_STRICT, rate, _FRAME_SECONDS)
        self._partial_frame = np.empty(0, np.int16)
        self._frames: list[NDArray[np.int16]] = []
        self._voiced_flags: list[bool] = []  # one for each buffered frame
        self._first_frame_index = 0  # of the first buffered frame, in the call
        self._emitted_frame_count = 0  # where the last segment ended

    def add_samples(self, samples: Float32Array) -> list[AudioSegment]:
        """Add mono `samples` from -1 to 1, and return the segments that they complete."""
        if self._resampler:
            samples = self._resampler.resample_chunk(np.ascontiguousarray(samples, np.float32))
        return self._add_resampled(samples)

    def flush(self) -> list[AudioSegment]:
        """Return the remaining segments. Call it once, at the end of the audio."""
        segments = []
        if self._resampler:
            samples = self._resampler.resample_chunk(np.empty(0, np.float32), last=True)
            segments += self._add_resampled(samples)
        if self._frames:
            segments.append(self._pop_segment(len(self._frames)))
        return segments

    def _add_resampled(self, samples: Float32Array) -> list[AudioSegment]:
        pcm = np.rint(np.nan_to_num(samples).clip(-1, 32767 / 32768) * 32768).astype(np.int16)
        pcm = np.concatenate([self._partial_frame, pcm])
        frame_size = round(self._output_rate * _FRAME_SECONDS)
        whole_frames, self._partial_frame = np.split(pcm, [len(pcm) - len(pcm) % frame_size])
        return list(filter(None, map(self._add_frame, whole_frames.reshape(-1, frame_size))))

    def _add_frame(self, frame: NDArray[np.int16]) -> AudioSegment | None:
        self._frames.append(frame)
        self._voiced_flags.append(self._detector.is_speech(frame.tobytes()))
        if not any(self._voiced_flags):
            if len(self._frames) > _LEADING_FRAMES:
                if self._first_frame_index - self._emitted_frame_count >= _PROGRESS_INTERVAL_FRAMES:
                    return self._pop_segment(1)
                self._drop_frames(1)
        elif not any(self._voiced_flags[-_PAUSE_FRAMES:]):
            return self._pop_segment(len(self._frames) - _PAUSE_FRAMES // 2)
        elif len(self._frames) == _MAX_SEGMENT_FRAMES:
            # Without a pause, split after the center of the second half's three quietest frames.
            midpoint = _MAX_SEGMENT_FRAMES // 2
            levels = np.abs(np.array(self._frames[midpoint:], float)).sum(axis=1)
            quietest_index = int(np.convolve(levels, np.ones(3), "valid").argmin())
            return self._pop_segment(midpoint + quietest_index + 2)
        return None

    def _pop_segment(self, frame_count: int) -> AudioSegment:
        is_speech = sum(self._voiced_flags[:frame_count]) >= _MIN_VOICED_FRAMES
        samples = np.concatenate(self._frames[:frame_count]) if is_speech else np.empty(0, np.int16)
        start = round(self._first_frame_index * _FRAME_SECONDS, 2)
        self._drop_frames(frame_count)
        self._emitted_frame_count = self._first_frame_index
        end = round(self._first_frame_index * _FRAME_SECONDS, 2)
        return AudioSegment(samples, self._output_rate, start, end)

    def _drop_frames(self, frame_count: int) -> None:
        del self._frames[:frame_count], self._voiced_flags[:frame_count]
        self._first_frame_index += frame_count
