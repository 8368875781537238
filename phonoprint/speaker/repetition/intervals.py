"""Removes time intervals from every field of a speech window."""

from collections.abc import Sequence

import numpy as np

from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND, FrameSpan, PhoneArray
from phonoprint.data.speech_window import SpeechWindow


def remove_intervals(window: SpeechWindow, spans: Sequence[FrameSpan]) -> SpeechWindow:
    """Return `window` without the records that lie mostly within `spans`."""
    if not spans:
        return window
    embeddings = {name: _remove_vectors(part, spans) for name, part in window.embeddings.items()}
    return SpeechWindow(_remove_phones(window.phones, spans), embeddings)


def _remove_phones(phones: PhoneArray, spans: Sequence[FrameSpan]) -> PhoneArray:
    midpoints = (phones["start"].astype(float) + phones["end"]) / 2
    is_removed = np.zeros(len(phones), bool)
    for span in spans:
        is_removed |= (span.start_frame <= midpoints) & (midpoints <= span.end_frame)
    return phones.compress(~is_removed)


def _remove_vectors(embeddings: Embeddings, spans: Sequence[FrameSpan]) -> Embeddings:
    """Remove the vectors that overlap `spans` by more than half of their seconds of speech."""
    overlaps = np.zeros(len(embeddings))
    for span in spans:
        start, end = span.start_frame / FRAMES_PER_SECOND, span.end_frame / FRAMES_PER_SECOND
        overlaps += embeddings.ends.clip(start, end) - embeddings.starts.clip(start, end)
    return embeddings.select(overlaps <= embeddings.speech_seconds / 2)
