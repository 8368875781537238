"""A frame classifier that combines all phone streams, in any phone sets.

For each frame, its one-hot inputs are each stream's current, previous and next phone. It has one
ReLU hidden layer, and its output classes are silence and the lexicon's phones.
"""

from itertools import compress
from typing import NamedTuple, Self

import numpy as np
from numba import njit
from numpy.typing import NDArray

from phonoprint.arrays import Float32Array, Int64Array
from phonoprint.confidence.lexicon import (
    ARPABET,
    ARPABET_GROUPS,
    SILENCE_ID,
    Lexicon,
    map_to_arpabet,
)
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import PhoneArray

INPUTS_PER_STREAM = 3  # the current, previous and next phone
_POSITIONS = 3  # each input also encodes which third of the current phone contains the frame
_FIRST_LABEL_ID = 2  # lower inventory ids stand for unknown labels
_UNROLL_FACTOR = 4


class PhoneNetwork(NamedTuple):
    """The network's parameters. The field names are archive keys."""

    first_inputs: Int64Array  # each stream's first row of `embeddings`; 0 for an unused stream
    embeddings: Float32Array  # [input, hidden unit]; row 0 is the bias
    weights: Float32Array  # [hidden unit, class]
    bias: Float32Array
    log_priors: Float32Array

    @classmethod
    def create_untrained(cls, inventory: Inventory, lexicon: Lexicon) -> Self:
        """Build a network for the ARPAbet streams from phone names and confusability groups."""
        class_count = len(lexicon.phones) + 1
        arpabet_maps = [
            map_to_arpabet({labels[i] for i in np.flatnonzero(~is_silence) if i >= _FIRST_LABEL_ID})
            for labels, is_silence in zip(inventory.labels, inventory.is_silence, strict=True)
        ]
        is_used = [bool(names) and lexicon.phones == ARPABET for names in arpabet_maps]
        first_inputs, input_count = compute_input_layout(inventory, is_used)
        embeddings = np.zeros((input_count, class_count), np.float32)
        for stream in np.flatnonzero(is_used):
            logits = np.zeros((len(inventory.labels[stream]), class_count))
            logits[inventory.is_silence[stream], SILENCE_ID] = 3
            for label, name in arpabet_maps[stream].items():
                group = next(group.split() for group in ARPABET_GROUPS if name in group.split())
                row = logits[inventory.label_ids[stream][label]]
                row[[lexicon.phone_ids[phone] for phone in group]] = 1.5
                row[lexicon.phone_ids[name]] = 3
            # [input, position]: a neighboring phone has a small weight, in the adjacent third only.
            weights = np.array([[1, 1, 1], [0.3, 0, 0], [0, 0, 0.3]]) / sum(is_used)
            rows = (logits[:, None, None] * weights[:, :, None]).reshape(-1, class_count)
            embeddings[first_inputs[stream] :][: len(rows)] = rows
        uniform = np.full(class_count, -np.log(class_count), np.float32)
        identity = np.eye(class_count, dtype=np.float32)
        return cls(first_inputs, embeddings, weights=identity, bias=uniform, log_priors=uniform)

    def with_inventory(self, source: Inventory, target: Inventory) -> Self:
        """Renumber the inputs of `source` for `target`. Streams that differ become unused."""
        maps = [map_stream(source, target, stream) for stream in target.streams]
        is_used = [bool(mapped and self.first_inputs[mapped.stream]) for mapped in maps]
        first_inputs, _ = compute_input_layout(target, is_used)
        offsets = np.arange(INPUTS_PER_STREAM * _POSITIONS)
        rows = [
            (self.first_inputs[stream] + len(offsets) * label_ids[:, None] + offsets).ravel()
            for stream, label_ids in filter(None, compress(maps, is_used))
        ]
        embeddings = self.embeddings[np.concatenate([[0], *rows])]
        return self._replace(first_inputs=first_inputs, embeddings=embeddings)


class StreamMap(NamedTuple):
    """A stream's index in one inventory, and the id there of each of its labels in another."""

    stream: int
    label_ids: Int64Array


def map_stream(source: Inventory, target: Inventory, name: str) -> StreamMap | None:
    """Locate the stream `name` of `target` in `source`; None unless they share most labels."""
    if name not in source.stream_indices or name not in target.stream_indices:
        return None
    stream, labels = source.stream_indices[name], target.labels[target.stream_indices[name]]
    label_ids = np.array([source.label_ids[stream][label] for label in labels], np.int64)
    shared_count = np.count_nonzero(label_ids >= _FIRST_LABEL_ID)
    label_count = min(len(labels), len(source.labels[stream])) - _FIRST_LABEL_ID
    return StreamMap(stream, label_ids) if 2 * shared_count > label_count else None


def compute_input_layout(inventory: Inventory, is_used: list[bool]) -> tuple[Int64Array, int]:
    """Return each stream's first input (0 unless `is_used`), and the total number of inputs."""
    sizes = np.array([len(labels) for labels in inventory.labels], np.int64)
    sizes *= INPUTS_PER_STREAM * _POSITIONS * np.array(is_used, np.int64)
    return np.where(sizes, 1 + sizes.cumsum() - sizes, 0), 1 + int(sizes.sum())


@njit(cache=True, nogil=True)
def find_first_phone(phones: PhoneArray, stream: int, frame: int) -> int:
    """Return the index of the first phone of `stream` to end after `frame`, or the stream's end."""
    low, high = 0, len(phones)
    while low < high:
        middle = (low + high) // 2
        phone = phones[middle]
        if phone["stream"] > stream or (phone["stream"] == stream and phone["end"] > frame):
            high = middle
        else:
            low = middle + 1
    return low


@njit(cache=True, nogil=True)
def compute_frame_inputs(
    phones: PhoneArray, first_inputs: Int64Array, start_frame: int, end_frame: int
) -> Int64Array:
    """Return the active inputs as [frame, stream * INPUTS_PER_STREAM + slot]; 0 means none."""
    inputs = np.zeros((end_frame - start_frame, len(first_inputs) * INPUTS_PER_STREAM), np.int64)
    for stream in range(len(first_inputs)):
        if not first_inputs[stream]:
            continue
        i, next_frame = find_first_phone(phones, stream, start_frame), start_frame
        while i < len(phones) and phones[i]["stream"] == stream and next_frame < end_frame:
            start, end = phones[i]["start"], phones[i]["end"]
            for slot, j in enumerate((i, i - 1, i + 1)):
                if 0 <= j < len(phones) and phones[j]["stream"] == stream:
                    offset = (phones[j]["label"] * INPUTS_PER_STREAM + slot) * _POSITIONS
                    base, column = first_inputs[stream] + offset, stream * INPUTS_PER_STREAM + slot
                    for frame in range(max(start, next_frame), min(end, end_frame)):
                        center = _POSITIONS * (2 * (frame - start) + 1)  # in sixths of a frame
                        third = int(center >= 2 * (end - start)) + (center >= 4 * (end - start))
                        inputs[frame - start_frame, column] = base + third
            i, next_frame = i + 1, end
    return inputs


@njit(inline="always")
def _add_weighted_rows(
    total: Float32Array,
    matrix: Float32Array,
    rows: NDArray[np.uint32],
    factors: Float32Array,
    count: int,
) -> None:
    """Add `factors[:count] @ matrix[rows[:count]]` to `total`. Pads `rows` and `factors`."""
    for i in range(count, count + _UNROLL_FACTOR):
        rows[i], factors[i] = 0, 0
    for i in range(0, count, _UNROLL_FACTOR):
        a, b, c, d = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        w, x, y, z = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        for j in range(len(total)):
            total[j] = (
                total[j] + w * matrix[a, j] + x * matrix[b, j] + y * matrix[c, j] + z * matrix[d, j]
            )


@njit(cache=True, nogil=True, fastmath=True)
def compute_frame_scores(inputs: Int64Array, network: PhoneNetwork) -> Float32Array:
    """Return log P(class | inputs) / P(class) as [frame, class]; 0 for a frame with no inputs."""
    _, embeddings, weights, bias, log_priors = network
    unit_count, class_count = weights.shape
    scores = np.zeros((len(inputs), class_count), np.float32)
    hidden, logits = np.empty(unit_count, np.float32), np.empty(class_count, np.float32)
    capacity = max(unit_count, inputs.shape[1]) + _UNROLL_FACTOR
    rows, factors = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    for frame in range(0, len(inputs), 2):  # adjacent frames are almost equal
        input_count = active_count = 0  # rows are collected without branches, which mispredict
        for column in range(inputs.shape[1]):
            rows[input_count], factors[input_count] = inputs[frame, column], 1
            input_count += inputs[frame, column] > 0
        if not input_count:
            continue
        for unit in range(unit_count):
            hidden[unit] = embeddings[0, unit]
        _add_weighted_rows(hidden, embeddings, rows, factors, input_count)
        for unit in range(unit_count):
            rows[active_count], factors[active_count] = unit, hidden[unit]
            active_count += hidden[unit] > 0
        for phone in range(class_count):
            logits[phone] = bias[phone]
        _add_weighted_rows(logits, weights, rows, factors, active_count)
        max_logit, total = logits[0], np.float32(0)
        for phone in range(class_count):
            max_logit = max(max_logit, logits[phone])
        for phone in range(class_count):
            total += np.exp(logits[phone] - max_logit)
        log_sum = max_logit + np.log(total)
        for i in range(frame, min(frame + 2, len(inputs))):
            for phone in range(class_count):
                scores[i, phone] = logits[phone] - log_sum - log_priors[phone]
    return scores
