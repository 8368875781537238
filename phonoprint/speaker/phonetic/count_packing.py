"""Packs counts into four bits each. Large counts follow the packed ones in full."""

import numpy as np
from numba import njit

from phonoprint.arrays import UInt16Array

_ESCAPE = 15


@njit(cache=True, nogil=True)
def pack_counts(counts: UInt16Array) -> UInt16Array:
    """Pack `counts`, whose length must be a multiple of four."""
    word_count = len(counts) // 4
    packed = np.empty(word_count + len(counts) + 1, np.uint16)
    for i in range(word_count):
        word = 0
        for nibble in range(4):
            word |= min(counts[4 * i + nibble], _ESCAPE) << 4 * nibble
        packed[i] = word
    size = word_count
    for i in range(word_count):
        word = packed[i]
        if word & word >> 1 & word >> 2 & word >> 3 & 0x1111:  # any nibble is _ESCAPE
            for nibble in range(4):
                packed[size] = counts[4 * i + nibble]
                size += counts[4 * i + nibble] >= _ESCAPE
    return packed[:size]


@njit(cache=True, nogil=True)
def unpack_counts(packed: UInt16Array, counts: UInt16Array) -> int:
    """Fill `counts`, and return the number of words that it needs: `len(packed)` unless damaged."""
    size = word_count = len(counts) // 4
    for i in range(min(word_count, len(packed))):
        for nibble in range(4):
            value = packed[i] >> 4 * nibble & _ESCAPE
            if value == _ESCAPE:
                value = packed[min(size, len(packed) - 1)]
                size += 1
            counts[4 * i + nibble] = value
    return size
