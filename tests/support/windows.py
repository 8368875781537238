"""Cuts, joins and distorts speech windows, to simulate repeated audio."""

import numpy as np

from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import PHONE, select_ending_between
from phonoprint.data.speech_window import SpeechWindow


def shift_window(window, frames):
    """Return the phones of `window`, `frames` later."""
    phones = window.phones.copy()
    phones["start"] += frames
    phones["end"] += frames
    return SpeechWindow(phones)


def cut_window(window, start_frame, end_frame):
    """Return the phones that lie within an interval, timed from its start."""
    phones = select_ending_between(window.phones, start_frame, end_frame)
    return shift_window(SpeechWindow(phones[phones["start"] >= start_frame]), -start_frame)


def join_windows(*windows):
    """Return one call in which each of `windows` starts where the previous one ends."""
    parts, end_frame = [], 0
    for window in windows:
        parts.append(shift_window(window, end_frame))
        end_frame = parts[-1].phones["end"].max()
    return SpeechWindow.concatenate(parts)


def select_stream(window, stream_index):
    """Return the phones of one stream."""
    return SpeechWindow(window.phones[window.phones["stream"] == stream_index])


def round_times(window, grid_frames):
    """Simulate recognizers whose frame shift is `grid_frames`."""
    phones = window.phones.copy()
    for field in ("start", "end"):
        phones[field] = np.rint(phones[field] / grid_frames) * grid_frames
    return _drop_empty_phones(phones)


def simulate_decoding(window, seed):
    """Simulate another decoding: 30% of speech labels change, and boundaries move by a frame."""
    rng, phones = np.random.default_rng(seed), window.phones.copy()
    for stream in np.unique(phones["stream"]):
        rows = np.flatnonzero(phones["stream"] == stream)
        shifts = rng.choice([-1, 0, 0, 1], len(rows) - 1)
        phones["end"][rows[:-1]] += shifts
        phones["start"][rows[1:]] += shifts
        changed = rows[(rng.random(len(rows)) < 0.3) & (phones["end"] - phones["start"] < 25)[rows]]
        phones["label"][changed] = rng.permutation(phones["label"][changed])
    return _drop_empty_phones(phones)


def _drop_empty_phones(phones):
    """Restore the invariant of encoded calls, that ends strictly increase within a stream."""
    keys = (phones["stream"].astype(np.int64) << 32) + phones["end"]
    return SpeechWindow(phones[np.diff(np.maximum.accumulate(keys), prepend=-(2**40)) > 0])


def add_vectors(window, seed, vector_count):
    """Return `window`, or no phones if it is None, with a random embedding of each 3 s."""
    vectors = np.random.default_rng(seed).normal(size=(vector_count, 8)).tolist()
    starts = 3.0 * np.arange(vector_count)
    embeddings = Embeddings.from_columns(vectors, starts.tolist(), (starts + 3).tolist())
    return SpeechWindow(np.empty(0, PHONE) if window is None else window.phones, {"x": embeddings})
