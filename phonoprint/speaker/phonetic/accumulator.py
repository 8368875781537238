"""The phone statistics of one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from phonoprint.data.phone_array import FRAMES_PER_SECOND
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker.evidence import EvidenceScores
from phonoprint.speaker.phonetic import counting, features, kernels
from phonoprint.speaker.phonetic.count_packing import pack_counts, unpack_counts
from phonoprint.speaker.phonetic.vocabulary import Vocabulary

_RECENT_SECONDS = 14.0  # of speech, scored separately to detect a change of speaker
_MIN_DRIFT_LOG_SECONDS = 2


@dataclass(frozen=True, eq=False)
class FeatureSpace:
    """The parameters that all accumulators of one model share."""

    stream_names: Sequence[str]
    vocabulary: Vocabulary
    tables: counting.ScoringTables
    fingerprint: bytes  # identifies the model in serialized states and templates


class PhoneAccumulator:
    """Implements `evidence.Accumulator` with term counts, whose size is independent of length."""

    __slots__ = ("_space", "_state", "speech_seconds", "statistics")

    def __init__(self, space: FeatureSpace, serialized: bytes | None = None) -> None:
        vocabulary = space.vocabulary
        streams, history = features.create_stream_states(len(space.stream_names))
        ring_length = 1 + int(_RECENT_SECONDS * vocabulary.events_per_second)
        self._space, self.speech_seconds = space, 0.0
        self._state = counting.ExtractionState(
            streams=streams,
            history=history,
            ring_state=np.zeros(1, counting.RING_STATE),
            recent_events=np.zeros(ring_length, np.int32),
        )
        self.statistics = counting.CountStatistics(
            counts=np.zeros(vocabulary.column_count, np.uint16),
            totals=np.zeros(len(vocabulary.blocks), np.int32),
            products=np.zeros(space.tables.projection_scales.shape, np.int32),
        )
        if serialized is not None:
            self._restore(serialized)

    def add_window(self, window: SpeechWindow) -> None:
        """Count the phones of the call's next interval."""
        space = self._space
        frames = counting.add_phones(
            window.phones, space.vocabulary.index, space.tables, self._state, self.statistics
        )
        self.speech_seconds = frames / FRAMES_PER_SECOND

    def score_templates(
        self, templates: kernels.TemplateBatch, *, include_recent: bool
    ) -> EvidenceScores:
        """Return a row per template."""
        tables = self._space.tables
        return EvidenceScores(
            kernels.score_templates(tables, self._state, self.statistics, templates, include_recent)
        )

    def assess_blocks(self) -> kernels.BlockQuality:
        """Return how usable each block of the counts is."""
        return kernels.assess_blocks(self._space.tables, self._state.streams, self.statistics)

    def find_mismatched_streams(self) -> list[str]:
        """Return the streams whose phone set is not the one that the model was trained on."""
        return list(compress(self._space.stream_names, self.assess_blocks().is_mismatched))

    def compute_drift(self) -> dict[str, float]:
        """Return how far each stream's bigram similarity to the background falls short of 1."""
        quality, blocks = self.assess_blocks(), self._space.vocabulary.blocks
        mask = blocks["term_type"] == features.BIGRAM
        mask &= quality.log_seconds > _MIN_DRIFT_LOG_SECONDS
        similarities = zip(blocks["stream"][mask], quality.background_similarity[mask], strict=True)
        return {self._space.stream_names[s]: max(1 - float(value), 0) for s, value in similarities}

    def to_bytes(self) -> bytes:
        """Serialize the fingerprint, the extraction state and the packed counts."""
        arrays = (*self._state, pack_counts(self.statistics.counts))
        return b"".join([self._space.fingerprint, *(array.tobytes() for array in arrays)])

    def _restore(self, data: bytes) -> None:
        if not data.startswith(self._space.fingerprint):
            raise BadInput("this call was saved under another model")
        offset = len(self._space.fingerprint)
        try:
            for array in self._state:
                array.flat = np.frombuffer(data, array.dtype, array.size, offset)
                offset += array.nbytes
            packed = np.frombuffer(data, np.uint16, offset=offset)
            if unpack_counts(packed, self.statistics.counts) != len(packed):
                raise ValueError("its counts have the wrong length")
            self._validate_indices()
        except ValueError as error:
            raise BadInput(f"the saved call is damaged: {error}") from None
        counting.recompute_sums(self._space.tables, self.statistics)
        self.speech_seconds = int(self._state.streams["speech_frames"].max()) / FRAMES_PER_SECOND

    def _validate_indices(self) -> None:
        """Raise `ValueError` for a value that the kernels would use as an index out of bounds."""
        state, vocabulary = self._state, self._space.vocabulary
        label_counts = np.diff(vocabulary.index.label_offsets)
        token_counts = label_counts + features.MARKER_COUNT
        for values, start, end in (
            (state.streams["last_token"], features.NO_TOKEN, token_counts),
            (state.streams["previous_token"], features.NO_TOKEN, token_counts),
            (state.streams["history_length"], 0, features.HISTORY_LENGTH + 1),
            (state.history["label"], 0, label_counts[:, None]),
            (state.ring_state["position"], 0, len(state.recent_events)),
            (state.recent_events, 0, len(vocabulary.slots) << features.WEIGHT_BITS),
        ):
            if ((values < start) | (values >= end)).any():
                raise ValueError("a value is out of range")
