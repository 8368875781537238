"""Trains the phone network: on recognized words first, then on its alignment of the references."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.neural_network import MLPClassifier

from phonoprint.arrays import BoolArray, Int32Array, Int64Array
from phonoprint.confidence.examples import EncodedCall, Example
from phonoprint.confidence.lexicon import SILENCE_ID, Lexicon
from phonoprint.confidence.network import (
    INPUTS_PER_STREAM,
    PhoneNetwork,
    compute_frame_inputs,
    compute_frame_scores,
    compute_input_layout,
)
from phonoprint.confidence.word_matching import (
    MAX_FRAMES_PER_WORD,
    STATES_PER_PHONE,
    find_best_path,
)
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import ceil_to_frame
from phonoprint.formats.stm import flatten_transcript

_HIDDEN_UNITS = 64
_EPOCHS, _REALIGNMENT_EPOCHS, _REALIGNMENTS = 5, 2, 2
_FRAMES_PER_EPOCH = 80_000
_BATCH_SIZE = 1024
_LEARNING_RATE, _WEIGHT_DECAY = 0.005, 0.03
_INPUT_DROPOUT, _STREAM_DROPOUT = 0.2, 0.1
_MIN_TRAINING_FRAMES = _BATCH_SIZE // 4
_MAX_TRAINING_FRAMES = 1_500_000  # four hours; more is subsampled
_MAX_SEGMENT_FRAMES = 6_000
_MIN_PAUSE_FRAMES = 20


class _Segment(NamedTuple):
    """An interval of a call, and the phone id of each alignment state of its transcript."""

    call: EncodedCall
    start_frame: int
    end_frame: int
    states: Int64Array


class AlignedSegment(NamedTuple):
    """An interval of a call, with the network's inputs and target phone id for each frame."""

    call: EncodedCall
    start_frame: int
    inputs: Int32Array
    targets: Int64Array


class NetworkTrainer:
    """Aligns the training speech once, into `segments`; then fits networks to subsets of the calls.

    `word_masks` selects, for each of `examples`, the words that are assumed to be correct.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        word_masks: Sequence[BoolArray],
        inventory: Inventory,
        lexicon: Lexicon,
    ) -> None:
        calls = list(dict.fromkeys(example.call for example in examples))
        streams = {stream for call in calls for stream in np.unique(call.phones["stream"])}
        is_used = [stream in streams for stream in range(len(inventory.streams))]
        self._first_inputs, self._input_count = compute_input_layout(inventory, is_used)
        self._lexicon, self._class_count = lexicon, len(lexicon.phones) + 1

        recognized = [
            segment
            for example, mask in zip(examples, word_masks, strict=True)
            for segment in self._find_word_segments(example, mask)
        ]
        recognized += [segment for call in calls for segment in _find_pauses(call, inventory)]
        self.segments = self._align_segments(recognized, network=None)
        transcribed = [segment for call in calls for segment in self._find_reference_segments(call)]
        untranscribed = [segment for segment in recognized if not segment.call.references]
        segments = transcribed + untranscribed if transcribed else recognized
        for _ in range(_REALIGNMENTS):
            if (network := self.fit_network(epoch_count=_REALIGNMENT_EPOCHS)) is None:
                break
            self.segments = self._align_segments(segments, network)

    def fit_network(
        self, held_out_calls: Collection[EncodedCall] = (), epoch_count: int = _EPOCHS
    ) -> PhoneNetwork | None:
        """Fit a network without `held_out_calls`. Returns None if too little speech remains."""
        segments = [segment for segment in self.segments if segment.call not in held_out_calls]
        if not any(segment.targets.any() for segment in segments):
            return None
        inputs = np.concatenate([segment.inputs for segment in segments])
        targets = np.concatenate([segment.targets for segment in segments])
        # Use only a third of the silent frames.
        mask = inputs.any(axis=1) & ((targets != SILENCE_ID) | (np.arange(len(targets)) % 3 == 0))
        inputs, targets = inputs[mask], targets[mask]
        if len(targets) < _MIN_TRAINING_FRAMES:
            return None
        rng = np.random.default_rng(0)
        classifier = MLPClassifier(
            (_HIDDEN_UNITS,),
            alpha=_WEIGHT_DECAY,
            batch_size=_BATCH_SIZE,
            learning_rate_init=_LEARNING_RATE,
            random_state=0,
        )
        for _ in range(epoch_count):
            sample = rng.integers(len(targets), size=min(4 * len(targets), _FRAMES_PER_EPOCH))
            one_hot = self._encode_with_dropout(inputs[sample], rng)
            classifier.partial_fit(one_hot, targets[sample], classes=np.arange(self._class_count))
        (embeddings, weights), (hidden_bias, bias) = classifier.coefs_, classifier.intercepts_
        is_trained = np.bincount(inputs.ravel(), minlength=self._input_count) > 0
        embeddings *= (1 - _INPUT_DROPOUT) * is_trained[:, None]
        embeddings[0] = hidden_bias
        counts = np.bincount(targets, minlength=self._class_count) + 20
        return PhoneNetwork(
            first_inputs=self._first_inputs,
            embeddings=np.array(embeddings, np.float32),
            weights=np.array(weights, np.float32),
            bias=np.array(bias, np.float32),
            log_priors=np.log(counts / counts.sum()).astype(np.float32),
        )

    def _encode_with_dropout(self, inputs: Int32Array, rng: np.random.Generator) -> csr_matrix:
        """Return one-hot rows without some inputs and some whole streams, as in live calls."""
        streams = rng.random((len(inputs), len(self._first_inputs))) >= _STREAM_DROPOUT
        streams |= ~(streams & (inputs[:, ::INPUTS_PER_STREAM] > 0)).any(axis=1, keepdims=True)
        mask = streams.repeat(INPUTS_PER_STREAM, axis=1) & (inputs > 0)
        mask &= rng.random(inputs.shape) >= _INPUT_DROPOUT
        values, row_offsets = np.ones(mask.sum(), np.float32), np.append(0, mask.sum(1).cumsum())
        return csr_matrix((values, inputs[mask], row_offsets), (len(inputs), self._input_count))

    def _align_segments(
        self, segments: list[_Segment], network: PhoneNetwork | None
    ) -> list[AlignedSegment]:
        """Align by Viterbi with `network`, or without one give all phones equal durations."""
        frame_count = sum(segment.end_frame - segment.start_frame for segment in segments)
        aligned = []
        for call, start, end, states in segments[:: 1 + frame_count // _MAX_TRAINING_FRAMES]:
            inputs = compute_frame_inputs(call.phones, self._first_inputs, start, end)
            if network is None:
                inner = states[1:-1] if len(states) > 1 else states
                targets = inner[np.arange(len(inputs)) * len(inner) // len(inputs)]
            else:
                targets = states[find_best_path(compute_frame_scores(inputs, network), states)]
            aligned.append(AlignedSegment(call, start, inputs.astype(np.int32), targets))
        return aligned

    def _build_states(self, words: Iterable[str]) -> Int64Array:
        """Return the alignment states of `words`, with a silence state around each word."""
        pronunciations = (self._lexicon.pronounce_word(word).phone_ids for word in words)
        joined = bytes([SILENCE_ID]).join([b"", *pronunciations, b""])
        phone_ids = np.frombuffer(joined, np.uint8).astype(np.int64)
        return phone_ids.repeat(np.where(phone_ids == SILENCE_ID, 1, STATES_PER_PHONE))

    def _find_word_segments(self, example: Example, mask: BoolArray) -> Iterator[_Segment]:
        origin_frame = example.call.origin_frame
        for word, is_selected in zip(example.utterance.words, mask, strict=True):
            start, end = (ceil_to_frame(time) - origin_frame for time in (word.start, word.end))
            if is_selected and 0 < end - start <= MAX_FRAMES_PER_WORD:
                states = self._build_states([word.word])
                if states.any():
                    yield _Segment(example.call, start, end, states)

    def _find_reference_segments(self, call: EncodedCall) -> Iterator[_Segment]:
        for reference in call.references:
            start = ceil_to_frame(reference.start) - call.origin_frame
            end = ceil_to_frame(reference.end) - call.origin_frame
            if reference.transcript and 0 < end - start <= _MAX_SEGMENT_FRAMES:
                states = self._build_states(flatten_transcript(reference.transcript))
                if len(states) <= 2 * (end - start):
                    yield _Segment(call, start, end, states)


def _find_pauses(call: EncodedCall, inventory: Inventory) -> Iterator[_Segment]:
    """Yield the final part of each long silence in the call's first stream."""
    phones = call.phones[call.phones["stream"] == call.phones["stream"][:1].sum()]
    for start, end, label, stream in phones[["start", "end", "label", "stream"]].tolist():
        if end - start >= _MIN_PAUSE_FRAMES and inventory.is_silence[stream][label]:
            yield _Segment(call, max(start, end - MAX_FRAMES_PER_WORD), end, np.array([SILENCE_ID]))
