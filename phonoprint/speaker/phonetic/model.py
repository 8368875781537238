"""The evidence model for phone streams."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray
from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.options import (
    MIN_ENROLLMENT_SECONDS,
    MIN_SPEECH_SECONDS,
    MIN_TRAINING_SPEAKERS,
    SpeakerOptions,
    validate_speech_seconds,
)
from phonoprint.speaker.phonetic.accumulator import FeatureSpace, PhoneAccumulator
from phonoprint.speaker.phonetic.backends.base import Backend
from phonoprint.speaker.phonetic.backends.ngram_llr import NgramLlrBackend
from phonoprint.speaker.phonetic.backends.svm import SvmBackend
from phonoprint.speaker.phonetic.backends.whitening import WhiteningBackend
from phonoprint.speaker.phonetic.background import Background, hash_names
from phonoprint.speaker.phonetic.counting import ScoringTables
from phonoprint.speaker.phonetic.kernels import TemplateBatch
from phonoprint.speaker.phonetic.residual_profile import ResidualProfile
from phonoprint.speaker.phonetic.vocabulary import LENGTH_COUNT, Vocabulary

_FORMAT = 1  # of templates and accumulator states; part of the fingerprint
_FULL_COHORT_SPEAKERS = 50
_BACKENDS: dict[str, type[Backend]] = {
    "best": WhiteningBackend,
    "paper": SvmBackend,
    "llr-bigram": NgramLlrBackend,
    "llr-trigram": NgramLlrBackend,
}
_TABLE_FIELDS = {  # by archive key
    "shares": "shares",
    "term_weights": "term_weights",
    "probes": "projections",
    "probe_scales": "projection_scales",
    "probe_offsets": "projection_means",
}


class _Header(msgspec.Struct):
    vector_form: int = msgspec.field(name="form")
    events_per_second: float
    fingerprint: bytes
    cohort_weight: float = 1.0
    expected_cohort_std: float = 1.0


@dataclass(frozen=True, eq=False, repr=False)
class PhoneTemplate:
    """A speaker's weight for every term, as a batch of one."""

    fingerprint: bytes
    batch: TemplateBatch

    def to_bytes(self) -> bytes:
        return b"".join([self.fingerprint, *(array.tobytes() for array in self.batch)])


class PhoneticModel:
    """Implements `evidence.EvidenceModel`. The back end loads on the first enrollment."""

    def __init__(
        self,
        space: FeatureSpace,
        options: SpeakerOptions,
        parts: Mapping[str, Any],
        backend: Backend | None = None,
        background_mask: BoolArray | None = None,
    ) -> None:
        self.stream_names = space.stream_names
        self._space, self._options, self._parts = space, options, parts
        self._backend, self._backend_lock = backend, threading.Lock()
        every_call = np.ones(len(parts["calls"]), bool)
        self._background_mask = every_call if background_mask is None else background_mask

    @classmethod
    def fit(
        cls,
        calls: Sequence[TrainingCall],
        inventory: Inventory,
        options: SpeakerOptions,
        speaker_count: int | None = None,
    ) -> Self:
        """Fit the vocabulary and the back end, with `calls` as the background.

        A cross-validation fold gives the final model's `speaker_count`, to be regularized alike.
        """
        vocabulary, counts = Vocabulary.fit(inventory, options, [c.window.phones for c in calls])
        speaker_digests = hash_names(call.speaker for call in calls)
        background = Background(counts, speaker_digests, hash_names(call.name for call in calls))
        speaker_count = speaker_count or len(np.unique(speaker_digests))
        cohort_weight = min(speaker_count / _FULL_COHORT_SPEAKERS, 1.0)
        backend = _BACKENDS[options.method](vocabulary, background, options, cohort_weight)
        tables = backend.build_tables(np.ones(len(calls), bool))
        parts = {
            "quartiles": vocabulary.index.quartiles,
            "kept": vocabulary.retained_terms,
            "rates": vocabulary.rates,
            "means": vocabulary.means,
            **{key: getattr(tables, field) for key, field in _TABLE_FIELDS.items()},
            **background.to_parts(),
        }
        digest = hashlib.sha256(msgspec.json.encode([_FORMAT, options, inventory.labels]))
        for array in parts.values():
            digest.update(array.tobytes())
        space = FeatureSpace(inventory.streams, vocabulary, tables, digest.digest()[:16])
        return cls(space, options, parts, backend)

    @classmethod
    def from_parts(
        cls, inventory: Inventory, options: SpeakerOptions, parts: Mapping[str, Any]
    ) -> Self:
        """Load the model from the speaker component's header and arrays."""
        header = msgspec.json.decode(parts["header"], type=_Header)
        arrays = {key: parts[key] for key in parts if key != "header"}
        vocabulary = replace(
            Vocabulary.from_terms(inventory, options, arrays["quartiles"], arrays["kept"]),
            rates=arrays["rates"],
            means=arrays["means"],
            events_per_second=header.events_per_second,
        )
        tables = ScoringTables(
            slots=vocabulary.slots,
            blocks=vocabulary.blocks,
            rates=vocabulary.rates,
            vector_form=header.vector_form,
            cohort_weight=header.cohort_weight,
            expected_cohort_std=header.expected_cohort_std,
            **{field: arrays[key] for key, field in _TABLE_FIELDS.items()},
        )
        space = FeatureSpace(inventory.streams, vocabulary, tables, header.fingerprint)
        return cls(space, options, arrays)

    def get_header_fields(self) -> Mapping[str, object]:
        space = self._space
        header = _Header(
            vector_form=space.tables.vector_form,
            events_per_second=space.vocabulary.events_per_second,
            fingerprint=space.fingerprint,
            cohort_weight=space.tables.cohort_weight,
            expected_cohort_std=space.tables.expected_cohort_std,
        )
        return dict(msgspec.to_builtins(header))

    def to_parts(self) -> Mapping[str, Any]:
        return self._parts

    def restrict_background(self, mask: BoolArray) -> PhoneticModel:
        """Return a model whose cohort and `create_template` use only the calls in `mask`."""
        backend = self._load_backend()
        space = replace(self._space, tables=backend.build_tables(mask))
        return PhoneticModel(space, self._options, self._parts, backend, mask)

    def create_accumulator(self, state: bytes | None = None) -> PhoneAccumulator:
        return PhoneAccumulator(self._space, state)

    def accumulate(self, call: SpeechWindow) -> PhoneAccumulator:
        """Return a new accumulator that contains the whole of `call`."""
        accumulator = self.create_accumulator()
        accumulator.add_window(call)
        return accumulator

    def enroll_speaker(self, calls: Mapping[str, SpeechWindow], person: str) -> PhoneTemplate:
        accumulators = [self.accumulate(call) for call in calls.values()]
        usable = [a for a in accumulators if a.assess_blocks().speech_seconds >= MIN_SPEECH_SECONDS]
        seconds = sum(accumulator.speech_seconds for accumulator in usable)
        streams = sorted({s for a in accumulators for s in a.find_mismatched_streams()})
        if seconds < MIN_ENROLLMENT_SECONDS and streams:
            message = f"the model does not know the phones of {', '.join(streams)}"
            raise EnrolmentRefused("phone_set_mismatch", message)
        validate_speech_seconds(seconds)
        backend = self._load_backend()
        counts = np.array([accumulator.statistics.counts for accumulator in usable])
        mask = backend.background.select_other_speakers(backend.vocabulary, person, calls, counts)
        if len(np.unique(backend.background.speaker_digests[mask])) < MIN_TRAINING_SPEAKERS // 2:
            raise BadInput(f"the calls of {person} match most of the model's training speakers")
        return PhoneTemplate(self._space.fingerprint, backend.create_template(usable, mask))

    def create_template(self, accumulators: Sequence[PhoneAccumulator]) -> PhoneTemplate:
        batch = self._load_backend().create_template(accumulators, self._background_mask)
        return PhoneTemplate(self._space.fingerprint, batch)

    def load_template(self, data: bytes) -> PhoneTemplate:
        fingerprint, layout = self._space.fingerprint, self._get_template_layout()
        self._validate_fingerprint(data[: len(fingerprint)])
        if len(data) != len(fingerprint) + layout.itemsize:
            raise BadInput("the voiceprint is damaged: it has the wrong length")
        batch = _to_batch(np.frombuffer(data, layout, offset=len(fingerprint)))
        if not all(np.isfinite(array).all() for array in batch if array is not batch.weights):
            raise BadInput("the voiceprint is damaged: it contains values that are not finite")
        return PhoneTemplate(fingerprint, batch)

    def stack_templates(self, templates: Sequence[PhoneTemplate]) -> TemplateBatch:
        for template in templates:
            self._validate_fingerprint(template.fingerprint)
        batches = [template.batch for template in templates]
        if len(batches) == 1:
            return batches[0]
        batches.append(_to_batch(np.empty(0, self._get_template_layout())))
        return TemplateBatch._make(map(np.concatenate, zip(*batches, strict=True)))

    def is_in_background(self, calls: Sequence[SpeechWindow]) -> bool:
        backend, accumulators = self._load_backend(), map(self.accumulate, calls)
        counts = np.array([accumulator.statistics.counts for accumulator in accumulators])
        mask = backend.background.select_other_speakers(backend.vocabulary, "", (), counts)
        return not mask.all()

    def compute_feature_deviations(self, calls: Sequence[SpeechWindow]) -> dict[str, float]:
        return self._residual_profile.compute_deviations(list(map(self.accumulate, calls)))

    @cached_property
    def _residual_profile(self) -> ResidualProfile:
        return ResidualProfile(self._space, self._load_backend().background)

    def _get_template_layout(self) -> np.dtype[np.void]:
        vocabulary = self._space.vocabulary
        return np.dtype(
            [
                ("weights", "i1", (vocabulary.column_count,)),
                ("scales", "<f4", (len(vocabulary.blocks),)),
                ("offsets", "<f4", (len(vocabulary.blocks), LENGTH_COUNT)),
                ("impostor_moments", "<f4", (len(self.stream_names), 2)),
                ("enrollment_seconds", "<f4"),
            ]
        )

    def _validate_fingerprint(self, fingerprint: bytes) -> None:
        if fingerprint != self._space.fingerprint:
            raise BadInput("the voiceprint was made by another model")

    def _load_backend(self) -> Backend:
        with self._backend_lock:
            if self._backend is None:
                vocabulary, options = self._space.vocabulary, self._options
                background = Background.from_parts(vocabulary, self._parts)
                self._backend = _BACKENDS[options.method](
                    vocabulary, background, options, self._space.tables.cohort_weight
                )
            return self._backend


def _to_batch(records: Any) -> TemplateBatch:
    return TemplateBatch(**{field: records[field].copy() for field in TemplateBatch._fields})
