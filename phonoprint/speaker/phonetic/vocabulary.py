"""The terms that a method counts, and their statistics in the background."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba import njit

from phonoprint.arrays import (
    BoolArray,
    Float32Array,
    Float64Array,
    FloatArray,
    Int8Array,
    Int32Array,
    Int64Array,
    RecordArray,
    UInt16Array,
)
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray
from phonoprint.errors import BadInput
from phonoprint.speaker.options import SpeakerOptions
from phonoprint.speaker.phonetic import features
from phonoprint.speaker.phonetic.counting import BLOCK, BLOCK_BITS, BLOCK_MASK
from phonoprint.speaker.phonetic.features import (
    MARKER_COUNT,
    OVERLAP,
    TRIGRAM,
    WEIGHT_BITS,
    WEIGHT_MASK,
    FeatureIndex,
)
from phonoprint.speaker.phonetic.kernels import ROOTS, compute_dot_product, compute_vector

LENGTH_COUNT = 12  # means are tabulated for 1, 2, 4, ... 2048 s of speech
_MAX_POSSIBLE_TERMS = 1 << 25
_MAX_TERMS = {"best": 24_000, "paper": 40_000, "llr-bigram": 60_000, "llr-trigram": 60_000}
_MAX_QUARTILE_CALLS, _QUARTILES = 150, np.array([0.25, 0.5, 0.75])


@dataclass(eq=False)
class Vocabulary:
    """Maps terms to columns: a block has one per retained term, and a last one for the rest."""

    index: FeatureIndex
    retained_terms: Int64Array  # ascending
    slots: Int32Array  # the next three fields are as in `ScoringTables`
    blocks: RecordArray
    rates: Float64Array
    means: Float32Array  # [log2 of seconds, column]: of the square roots of the probabilities
    events_per_second: float

    @classmethod
    def from_terms(
        cls,
        inventory: Inventory,
        options: SpeakerOptions,
        quartiles: Float32Array,
        retained_terms: Int64Array,
    ) -> Self:
        """Assign columns to `retained_terms`. The background statistics are zero."""
        index, blocks = _build_feature_index(inventory, options, quartiles)
        slots, start = np.empty(blocks["end"][-1], np.int32), 0
        for b, block in enumerate(blocks):
            first, last = np.searchsorted(retained_terms, [block["start"], block["end"]])
            terms = retained_terms[first:last]
            end = start + (len(terms) // 32 + 1) * 32  # whole vector registers
            slots[block["start"] : block["end"]] = (end - 1) << BLOCK_BITS | b
            slots[terms] = np.arange(start, start + len(terms)) << BLOCK_BITS | b
            block["start"], block["end"], start = start, end, end
        means = np.zeros((LENGTH_COUNT, start), np.float32)
        return cls(index, retained_terms, slots, blocks, np.zeros(len(blocks)), means, 0.0)

    @classmethod
    def fit(
        cls, inventory: Inventory, options: SpeakerOptions, calls: Sequence[PhoneArray]
    ) -> tuple[Self, UInt16Array]:
        """Retain the most frequent terms of `calls`. Also returns the counts, as [call, column]."""
        quartiles = _compute_quartiles(inventory, calls if options.method == "best" else [])
        index, term_blocks = _build_feature_index(inventory, options, quartiles)
        events, stream_states, term_count = [], [], term_blocks["end"][-1]
        frequencies, identity = (
            np.zeros(term_count, np.int64),
            np.arange(term_count, dtype=np.int32),
        )
        for call in calls:
            states, history = features.create_stream_states(len(inventory.streams))
            events.append(features.extract_events(call, index, states, history).copy())
            stream_states.append(states)
            _add_events(events[-1], identity, 0, frequencies)
        terms = np.flatnonzero(frequencies)
        terms = terms[np.argsort(-frequencies[terms], kind="stable")[: _MAX_TERMS[options.method]]]
        vocabulary = cls.from_terms(inventory, options, quartiles, np.sort(terms))
        counts = np.array(list(map(vocabulary._count_events, events, stream_states, strict=True)))
        frames = np.array([states["speech_frames"].max() for states in stream_states])
        vocabulary._fit_statistics(
            events, vocabulary.sum_blocks(counts), frames / FRAMES_PER_SECOND
        )
        return vocabulary, counts

    @property
    def column_count(self) -> int:
        return int(self.blocks["end"][-1])

    @property
    def block_slices(self) -> list[slice]:
        """The columns of each block."""
        return [slice(start, end) for start, end in self.blocks[["start", "end"]].tolist()]

    def sum_blocks(self, values: Any) -> Float64Array:
        """Sum the last axis of `values` over each block's columns."""
        sums = [values[..., columns].sum(axis=-1, dtype=float) for columns in self.block_slices]
        return np.stack(sums, -1)

    def expand_blocks(self, block_values: Any) -> Any:
        """Repeat each block's value for each of its columns."""
        return np.repeat(block_values, self.blocks["end"] - self.blocks["start"], axis=-1)

    def compute_block_seconds(self, counts: UInt16Array) -> Float64Array:
        """Return the seconds of background speech that would give each block's total count."""
        return np.asarray(self.sum_blocks(counts) / self.rates.clip(1e-9))

    def compute_centered_roots(self, counts: UInt16Array) -> Float32Array:
        """Return each call's root vector minus the mean for its length. Empty blocks are zero."""
        vectors, totals = np.empty(counts.shape, np.float32), self.sum_blocks(counts)
        no_weights = np.empty(0, np.float32)
        for i, call_totals in enumerate(totals.astype(np.int32)):
            vectors[i] = compute_vector(self.blocks, ROOTS, no_weights, counts[i], call_totals)
        seconds = totals / self.rates.clip(1e-9)
        log_seconds = np.log2(seconds.clip(1, 2 ** (LENGTH_COUNT - 1.001)))
        for b, columns in enumerate(self.block_slices):
            lower, means = log_seconds[:, b].astype(int), self.means[:, columns]
            fraction = (log_seconds[:, b, None] % 1).astype(np.float32)
            vectors[:, columns] -= means[lower] * (1 - fraction) + means[lower + 1] * fraction
            vectors[totals[:, b] == 0, columns] = 0
        return vectors

    def impute_pause_counts(self, counts: UInt16Array, is_untimed: BoolArray) -> UInt16Array:
        """Return `counts` with the expected counts of pause N-grams in the untimed streams.

        Synthetic times distort pauses in the same way for every caller, which resembles identity.
        """
        counts, slots = counts.copy(), self.slots[self.retained_terms]
        for b, (term_type, stream) in enumerate(self.blocks[["term_type", "stream"]].tolist()):
            if term_type <= TRIGRAM and is_untimed[stream]:
                is_in_block = slots & BLOCK_MASK == b
                base = np.diff(self.index.label_offsets)[stream] + MARKER_COUNT
                terms = (
                    self.retained_terms[is_in_block] - self.index.term_offsets[stream, term_type]
                )
                tokens = np.array(np.unravel_index(terms, (base,) * (term_type + 1)))
                columns = slots[is_in_block][(tokens < MARKER_COUNT).any(axis=0)] >> BLOCK_BITS
                expected = self.means[-1, columns] ** 2 * counts[self.block_slices[b]].sum()
                counts[columns] = np.diff(np.rint(expected.cumsum()), prepend=0)
        return counts

    def quantize_weights(self, weights: FloatArray) -> tuple[Int8Array, Float32Array]:
        """Return `weights` in 8 bits, and each block's scale."""
        scales = np.maximum.reduceat(np.abs(weights), self.blocks["start"], axis=-1) / 127
        divisors = self.expand_blocks(np.where(scales > 0, scales, 1))
        return np.rint(weights / divisors).astype(np.int8), scales.astype(np.float32)

    def compute_mean_products(self, weights: Int8Array, scales: Float32Array) -> Float32Array:
        """Return the background's mean score for quantized weights, as [block, log2 of seconds]."""
        products = _multiply_means(weights, self.means, self.blocks)
        products *= scales[:, None]
        return products

    def _count_events(self, events: Int32Array, stream_states: RecordArray) -> UInt16Array:
        """Return a training call's counts, without the timing terms of untimed streams."""
        counts, blocks = np.zeros(self.column_count, np.int64), self.blocks
        _add_events(events, self.slots, BLOCK_BITS, counts)
        if counts.max() > 0xFFFF:
            counts = counts * 0xFFFF // counts.max()
        if (is_untimed := features.find_untimed_streams(stream_states)).any():
            lacks_times = is_untimed[blocks["stream"]] | is_untimed[blocks["partner"]]
            counts[self.expand_blocks(lacks_times & (blocks["term_type"] > TRIGRAM))] = 0
        return counts.astype(np.uint16)

    def _fit_statistics(
        self, events: Sequence[Int32Array], totals: Float64Array, seconds: Float64Array
    ) -> None:
        """Set the rates and means from each call's events, block totals and seconds of speech."""
        self.rates = totals.sum(axis=0) / np.maximum(seconds @ (totals > 0), 1e-9)
        self.events_per_second = float(sum(map(len, events)) / max(seconds.sum(), 1e-9))
        sizes = np.zeros((len(events), len(self.blocks)), np.int64)
        for call_events, call_sizes in zip(events, sizes, strict=True):
            _scatter_by_block(call_events, self.slots, call_sizes, np.empty(0, np.int32))
        bounds = np.cumsum([0, *sizes.sum(axis=0)])
        sorted_events, positions = np.empty(bounds[-1], np.int32), bounds[:-1].copy()
        for call_events in events:
            _scatter_by_block(call_events, self.slots, positions, sorted_events)
        for b, columns in enumerate(self.block_slices):
            if self.rates[b]:
                call_starts = (sizes[:, b].cumsum() - sizes[:, b])[sizes[:, b] > 0]
                block_events = sorted_events[bounds[b] : bounds[b + 1]]
                self.means[:, columns] = _compute_mean_roots(
                    block_events, call_starts, self.slots, self.blocks[b], self.rates[b]
                )


def _select_term_types(options: SpeakerOptions) -> list[int]:
    """Return the term types that the method counts within one stream."""
    types = [features.UNIGRAM, features.BIGRAM] if options.method == "paper" else [features.BIGRAM]
    if options.trigrams or options.method == "llr-trigram":
        types.append(TRIGRAM)
    return [*types, features.DURATION, features.LIKELIHOOD] if options.method == "best" else types


def _build_feature_index(
    inventory: Inventory, options: SpeakerOptions, quartiles: Float32Array
) -> tuple[FeatureIndex, RecordArray]:
    """Return the index, and its blocks with ranges of terms in `start` and `end`."""
    sizes = [len(labels) for labels in inventory.labels]
    term_offsets = np.full((len(sizes), OVERLAP + features.PARTNER_COUNT), -1, np.int64)
    blocks, pairs, start = [], set(), 0
    for s, size in enumerate(sizes):
        stream_blocks = [
            (n, s, (size + MARKER_COUNT) ** (n + 1) if n <= TRIGRAM else 4 * size)
            for n in _select_term_types(options)
        ]
        for partner in range(features.PARTNER_COUNT if options.method == "best" else 0):
            t = (s + partner + 1) % len(sizes)
            if t != s and (t, s) not in pairs:
                pairs.add((s, t))
                stream_blocks.append((OVERLAP + partner, t, size * sizes[t]))
        for term_type, t, term_count in stream_blocks:
            term_offsets[s, term_type] = start
            blocks.append((min(term_type, OVERLAP), s, t, start, start + term_count))
            start += term_count
    if start > _MAX_POSSIBLE_TERMS:
        raise BadInput(
            f"these phone sets have {start:,} possible terms; the limit is "
            f"{_MAX_POSSIBLE_TERMS:,}. Train without trigrams."
        )
    label_offsets = features.compute_label_offsets(inventory)
    index = FeatureIndex(label_offsets, np.hstack(inventory.is_silence), quartiles, term_offsets)
    return index, np.array(blocks, BLOCK)


def _compute_quartiles(inventory: Inventory, calls: Sequence[PhoneArray]) -> Float32Array:
    """Return `FeatureIndex.quartiles`, from a sample of `calls`."""
    label_offsets = features.compute_label_offsets(inventory)
    quartiles = np.zeros((label_offsets[-1], 2, 3), np.float32)
    if calls:
        phones = np.concatenate(calls[:: 1 + len(calls) // _MAX_QUARTILE_CALLS])
        is_long_enough = phones["end"] - phones["start"] >= features.MIN_PHONE_FRAMES
        phones = phones[phones["speech"] & is_long_enough]
        labels = (label_offsets[phones["stream"]] + phones["label"]).astype(np.uint16)
        durations = phones["end"] - phones["start"]
        quantities = np.stack([durations, phones["log_likelihood"] / durations])
        groups = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
        for label, group in enumerate(groups):
            for quantity, values in enumerate(quantities[:, group]):
                if count := len(values := np.sort(values[np.isfinite(values)])):
                    ranks = _QUARTILES * (count - 1)  # np.quantile is slow on small arrays
                    quartiles[label, quantity] = np.interp(ranks, np.arange(count), values)
    return quartiles


@njit(cache=True, nogil=True)
def _add_events(events: Int32Array, slots: Int32Array, shift: int, counts: Int64Array) -> None:
    for event in events:
        counts[slots[event >> WEIGHT_BITS] >> shift] += event & WEIGHT_MASK


@njit(cache=True, nogil=True)
def _scatter_by_block(
    events: Int32Array, slots: Int32Array, positions: Int64Array, output: Int32Array
) -> None:
    """Advance each block's position by its events, writing them unless `output` is empty."""
    for event in events:
        block = slots[event >> WEIGHT_BITS] & BLOCK_MASK
        if len(output):
            output[positions[block]] = event
        positions[block] += 1


@njit(cache=True, nogil=True, fastmath=True)
def _compute_mean_roots(
    events: Int32Array, call_starts: Int64Array, slots: Int32Array, block: Any, rate: float
) -> Float32Array:
    """Return one block's part of `Vocabulary.means`.

    The square root of a probability is biased low in short speech, by an amount that differs by
    term. So each length is sampled from each call's start, continuing into the next calls.
    """
    counts = np.zeros(block["end"] - block["start"], np.float32)
    means, sample_counts = np.zeros((LENGTH_COUNT, len(counts)), np.float32), np.zeros(LENGTH_COUNT)
    for call_index, position in enumerate(call_starts):
        counts[:] = total = 0
        for length in range(LENGTH_COUNT):
            if length > 6 and call_index % (1 << length - 5):  # long samples overlap: take fewer
                break
            while total < rate * 2**length:
                event = events[position % len(events)]
                weight = event & WEIGHT_MASK
                counts[(slots[event >> WEIGHT_BITS] >> BLOCK_BITS) - block["start"]] += weight
                total += weight
                position += 1
            sample_counts[length] += 1
            scale, row = np.float32(1 / total), means[length]
            for i in range(len(counts)):
                row[i] += np.sqrt(counts[i] * scale)
    for length in range(LENGTH_COUNT):
        for i in range(len(counts)):
            means[length, i] /= sample_counts[length]
    return means


@njit(cache=True, nogil=True, fastmath=True)
def _multiply_means(weights: Int8Array, means: Float32Array, blocks: RecordArray) -> Float32Array:
    products = np.empty((len(blocks), LENGTH_COUNT), np.float32)
    for b in range(len(blocks)):
        start, end = blocks[b]["start"], blocks[b]["end"]
        for length in range(LENGTH_COUNT):
            products[b, length] = compute_dot_product(weights[start:end], means[length, start:end])
    return products
