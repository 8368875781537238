"""Selects the last seconds of speech of a window."""

from bisect import bisect_left
from collections.abc import Mapping

import numpy as np

from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND, MIN_FRAME
from phonoprint.data.speech_window import SpeechWindow
lazy from phonoprint.speaker import SpeakerModel

_RESOLUTION_FRAMES = 25


def crop_embeddings(streams: Mapping[str, Embeddings], start_frame: int) -> dict[str, Embeddings]:
    """Return the vectors that have most of their window after `start_frame`, by stream."""
    start = start_frame / FRAMES_PER_SECOND
    masks = {name: each.starts + each.ends > 2 * start for name, each in streams.items()}
    return {name: streams[name].select(mask) for name, mask in masks.items() if mask.any()}


def crop_window(window: SpeechWindow, start_frame: int) -> SpeechWindow:
    """Return the part of `window` after `start_frame`."""
    phones = window.phones[window.phones["end"] > start_frame]
    return SpeechWindow(phones, crop_embeddings(window.embeddings, start_frame))


def truncate_window(window: SpeechWindow, end_frame: int) -> SpeechWindow:
    """Return the records of `window` that end by `end_frame`."""
    embeddings = {
        name: each.select(each.end_frames <= end_frame) for name, each in window.embeddings.items()
    }
    return SpeechWindow(window.phones[window.phones["end"] <= end_frame], embeddings)


def find_speech_start(speaker_model: SpeakerModel, window: SpeechWindow, seconds: float) -> int:
    """Return the last frame that has `seconds` of speech after it, or `MIN_FRAME` if none has."""
    starts = [window.phones["start"]]
    starts += [each.starts * FRAMES_PER_SECOND for each in window.embeddings.values()]
    frames = np.unique(np.concatenate(starts) // _RESOLUTION_FRAMES) * _RESOLUTION_FRAMES
    candidates: list[int] = frames[::-1].astype(int).tolist()
    index = bisect_left(
        candidates,
        seconds,
        key=lambda frame: speaker_model.compute_speech_seconds(crop_window(window, frame)),
    )
    return candidates[index] if index < len(candidates) else MIN_FRAME
