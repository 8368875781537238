"""Speech phones in the form that audio matching compares, independent of a model's label ids."""

import zlib
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numba import njit

from phonoprint.arrays import Int32Array, RecordArray
from phonoprint.data.inventory import UNKNOWN_LABEL_ID, Inventory
from phonoprint.data.phone_array import PhoneArray
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.schemas import limits

# Times are in frames. `stream` is an index into an inventory's streams; `label` is a hash.
TOKEN = np.dtype([("end", "<i8"), ("duration", "<i4"), ("stream", "<i2"), ("label", "<i2")])
TokenArray = RecordArray  # in order of `end`, over all streams
STREAM_COUNT, LABEL_COUNT = limits.MAX_STREAMS, 256
NO_LABEL = 0
MAX_DURATION_FRAMES = 63
SEPARATOR_FRAMES = 1000  # between concatenated sequences


def extract_tokens(window: SpeechWindow, inventory: Inventory) -> TokenArray:
    """Return a token for each phone of `window` that is speech and has a known label."""
    order = np.argsort(window.phones["end"], kind="stable")
    return _convert_phones(window.phones, order, _hash_labels(inventory))


def concatenate_tokens(sequences: Iterable[TokenArray]) -> TokenArray:
    """Put `sequences` on one clock, `SEPARATOR_FRAMES` apart. The first keeps its times."""
    parts = [tokens for tokens in sequences if len(tokens)]
    # NumPy copies bytes many times faster than records.
    joined = np.frombuffer(bytearray().join(part.tobytes() for part in parts), TOKEN)
    ends, start = joined["end"], 0
    for part in parts:
        if start:
            ends[start : start + len(part)] += ends[start - 1] + SEPARATOR_FRAMES - ends[start]
        start += len(part)
    return joined


@lru_cache(8)
def _hash_labels(inventory: Inventory) -> Int32Array:
    """Return the hash of each `[stream_index, label_id]`; `NO_LABEL` for silence and unknowns."""
    hashes = np.full((STREAM_COUNT, limits.MAX_LABELS_PER_STREAM), NO_LABEL, np.int32)
    for index, labels in enumerate(inventory.labels):
        values = [1 + zlib.crc32(label.encode()) % (LABEL_COUNT - 1) for label in labels]
        hashes[index, : len(labels)] = np.where(inventory.is_silence[index], NO_LABEL, values)
    hashes[:, UNKNOWN_LABEL_ID] = NO_LABEL
    return hashes


@njit(cache=True, nogil=True)
def _convert_phones(phones: PhoneArray, order: RecordArray, hashes: Int32Array) -> TokenArray:
    tokens, count = np.empty(len(phones), TOKEN), 0
    for index in order:
        phone, token = phones[index], tokens[count]
        token["end"], token["stream"] = phone["end"], phone["stream"]
        token["duration"] = min(max(phone["end"] - phone["start"], 0), MAX_DURATION_FRAMES)
        token["label"] = hashes[phone["stream"], phone["label"]]
        count += phone["speech"] and token["label"] != NO_LABEL
    return tokens[:count]
