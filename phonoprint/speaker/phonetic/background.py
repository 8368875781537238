"""The background: the training calls that every template is contrasted with."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba import njit
from numpy.typing import NDArray

from phonoprint.arrays import BoolArray, Float32Array, Float64Array, RecordArray, UInt16Array
from phonoprint.errors import BadInput
from phonoprint.speaker.phonetic.count_packing import pack_counts, unpack_counts
from phonoprint.speaker.phonetic.features import BIGRAM
from phonoprint.speaker.phonetic.vocabulary import Vocabulary
from phonoprint.speaker.voiceprint import compute_name_digest

_TILE_VALUES = 1 << 16  # of the output, so that a tile fits the CPU cache
# The fraction of the shorter call's bigrams that a duplicate shares. Other calls of the same
# speaker stay under 0.7.
_DUPLICATE_FRACTION = 0.9


def hash_names(names: Iterable[str]) -> NDArray[np.uint64]:
    """Return a digest per name."""
    return np.frombuffer(b"".join(map(compute_name_digest, names)), "<u8")


@dataclass(frozen=True, eq=False)
class Background:
    """The term counts of the training calls, with digests of their speakers and ids."""

    counts: UInt16Array  # [call, column]
    speaker_digests: NDArray[np.uint64]  # [call]
    call_digests: NDArray[np.uint64]  # [call]

    def select_other_speakers(
        self, vocabulary: Vocabulary, person: str, call_ids: Iterable[str], counts: UInt16Array
    ) -> BoolArray:
        """Mark the calls of all speakers but one, identified by name, call id or call content."""
        is_same = self.speaker_digests == hash_names([person])
        is_same |= np.isin(self.call_digests, hash_names(call_ids))
        bigram_blocks = vocabulary.blocks[vocabulary.blocks["term_type"] == BIGRAM]
        for call_counts in counts:
            is_same |= _find_duplicates(self.counts, call_counts, bigram_blocks)
        return ~np.isin(self.speaker_digests, self.speaker_digests[is_same])

    def to_parts(self) -> dict[str, Any]:
        """Return the arrays to store in the model file."""
        packed = pack_counts(self.counts.ravel()).copy()
        return {"counts": packed, "speakers": self.speaker_digests, "calls": self.call_digests}

    @classmethod
    def from_parts(cls, vocabulary: Vocabulary, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`. Damaged counts raise `BadInput`."""
        packed = np.frombuffer(parts["counts"].tobytes(), np.uint16)
        counts = np.empty((len(parts["speakers"]), vocabulary.column_count), np.uint16)
        if unpack_counts(packed, counts.ravel()) != len(packed):
            raise BadInput("the model's background is damaged")
        return cls(counts, parts["speakers"], parts["calls"])


@njit(cache=True, nogil=True)
def _find_duplicates(
    background: UInt16Array, counts: UInt16Array, blocks: RecordArray
) -> BoolArray:
    """Mark the calls that contain this call or are part of it, by the first stream in both."""
    is_duplicate = np.zeros(len(background), np.bool_)
    for call_index in range(len(background)):
        for block in blocks:
            target_counts = counts[block["start"] : block["end"]]
            background_counts = background[call_index, block["start"] : block["end"]]
            shared = target_total = background_total = np.int32(0)
            for i in range(len(target_counts)):
                shared = np.int32(shared + min(target_counts[i], background_counts[i]))
                target_total = np.int32(target_total + target_counts[i])
                background_total = np.int32(background_total + background_counts[i])
            if target_total and background_total:
                smaller = min(target_total, background_total)
                # Much longer speech contains nearly all of any call's bigrams by chance.
                is_comparable = 4 * smaller > max(target_total, background_total)
                is_duplicate[call_index] = is_comparable and shared > _DUPLICATE_FRACTION * smaller
                break
    return is_duplicate


class QuantizedVectors:
    """A 16-bit vector per background call. No result depends on the number of threads."""

    def __init__(self, vectors: Float32Array) -> None:
        """Quantize `vectors`, overwriting them."""
        self._scale = max(float(vectors.max()), -float(vectors.min()), 1e-9) / 32767
        vectors *= np.float32(1 / self._scale)
        self._values = np.rint(vectors, out=vectors).astype(np.int16)
        self._transposed = np.ascontiguousarray(self._values.T)

    def compute_gram_matrix(self, column_slices: Iterable[slice]) -> Float64Array:
        """Return the calls' dot products with each other, over the given columns."""
        gram = np.zeros((len(self._values), len(self._values)))
        for columns in column_slices:
            values = self._values[:, columns].astype(float)  # integers, so the sums are exact
            gram += values @ values.T
        gram *= self._scale**2
        return gram

    def compute_products(self, vectors: Float32Array, columns: slice) -> Float64Array:
        """Return dot products over `columns`, as [vector, call]."""
        weights = np.ascontiguousarray(vectors[:, columns])
        products = _sum_rows(self._transposed[columns], weights, 0, len(self._values))
        return np.asarray(products * self._scale, float)

    def sum_calls(self, weights: Float64Array, columns: slice) -> Float32Array:
        """Return for each row of `weights` the weighted sum of the calls, over `columns`."""
        scaled = (weights * self._scale).astype(np.float32)
        return _sum_rows(self._values, scaled, columns.start, columns.stop)


@njit(cache=True, nogil=True, fastmath=True)
def _sum_rows(
    values: NDArray[np.int16], weights: Float32Array, start: int, end: int
) -> Float32Array:
    """Return `weights @ values[:, start:end]`, skipping zero weights."""
    output = np.zeros((len(weights), end - start), np.float32)
    tile_width = max(_TILE_VALUES // len(weights), 256)
    for tile_start in range(start, end, tile_width):
        tile_end = min(tile_start + tile_width, end)
        for n in range(len(values)):
            for w in range(len(weights)):
                weight = weights[w, n]
                if weight:
                    row = values[n, tile_start:tile_end]
                    total = output[w, tile_start - start : tile_end - start]
                    for i in range(len(row)):
                        total[i] += weight * np.float32(row[i])
    return output
