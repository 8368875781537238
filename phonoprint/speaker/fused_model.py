"""The evidence model of phones and embeddings together. A call or voiceprint may lack either."""

import logging
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.speaker import evidence
from phonoprint.speaker.decision import Calibration
from phonoprint.speaker.embedding.accumulator import EmbeddingAccumulator, PooledVectors
from phonoprint.speaker.embedding.model import EmbeddingModel, EmbeddingTemplate
from phonoprint.speaker.evidence import EvidenceScores
from phonoprint.speaker.fusion import LAG_PENALTY, Calibrations, fuse_scores
from phonoprint.speaker.options import MIN_SPEECH_SECONDS
from phonoprint.speaker.phonetic.accumulator import PhoneAccumulator
from phonoprint.speaker.phonetic.kernels import TemplateBatch
from phonoprint.speaker.phonetic.model import PhoneTemplate, PhoneticModel
from phonoprint.speaker.voiceprint import join_parts, split_parts

log = logging.getLogger(__name__)
_MIN_REPLAY_TEST_SECONDS = 2.0  # of phones, in a call that has any, before a decision
_MAX_EMBEDDING_GAP_SECONDS = 12.0  # of phones with no usable vector, before embeddings are dropped
_SECONDS = struct.Struct("<d")


class _Header(msgspec.Struct):
    calibration: Calibration
    embedding_calibration: Calibration
    fused_calibration: Calibration


@dataclass(frozen=True, eq=False, repr=False)
class FusedTemplate:
    """A speaker's template of each kind. Missing embeddings are a template of 0 seconds."""

    phones: PhoneTemplate | None
    embeddings: EmbeddingTemplate

    def to_bytes(self) -> bytes:
        phones = self.phones.to_bytes() if self.phones else b""
        return join_parts([phones, self.embeddings.to_bytes()])


class FusedBatch(NamedTuple):
    has_phones: BoolArray  # by template
    phones: TemplateBatch  # of the templates that have phones
    embeddings: Mapping[str, PooledVectors]


class FusedAccumulator:
    """Implements `evidence.Accumulator` with one accumulator per kind."""

    __slots__ = ("_calibrations", "_phone_seconds_at_last_vector", "embeddings", "phones")

    def __init__(
        self,
        phones: PhoneAccumulator,
        embeddings: EmbeddingAccumulator,
        calibrations: Calibrations,
        phone_seconds_at_last_vector: float,
    ) -> None:
        self.phones, self.embeddings, self._calibrations = phones, embeddings, calibrations
        self._phone_seconds_at_last_vector = phone_seconds_at_last_vector

    @property
    def speech_seconds(self) -> float:
        return max(self.phones.speech_seconds, self.embeddings.speech_seconds)

    def add_window(self, window: SpeechWindow) -> None:
        previous_seconds = self.embeddings.speech_seconds
        self.phones.add_window(window)
        self.embeddings.add_window(window)
        if self.embeddings.speech_seconds > previous_seconds:
            self._phone_seconds_at_last_vector = self.phones.speech_seconds

    def score_templates(self, templates: FusedBatch, *, include_recent: bool) -> EvidenceScores:
        """Score each template on the kinds that both it and the call have."""
        phone_rows = self.phones.score_templates(templates.phones, include_recent=include_recent)
        phone_width = phone_rows.table.shape[1]
        width = phone_width + len(self.embeddings.streams)
        table = np.zeros((len(templates.has_phones), width))
        table[:, evidence.FIRST_STREAM_SCORE :] = np.nan
        table[templates.has_phones, :phone_width] = phone_rows.table
        if not self.embeddings.speech_seconds:
            return EvidenceScores(table)
        phones, calibrations = EvidenceScores(table[:, :phone_width]), self._calibrations
        embeddings = self.embeddings.score_templates(
            templates.embeddings, include_recent=include_recent
        )
        fused = fuse_scores(phones, embeddings, calibrations.phones, calibrations.embeddings)
        phone_seconds = self.phones.speech_seconds
        if 0 < phone_seconds < _MIN_REPLAY_TEST_SECONDS:
            fused.table[:, evidence.TEST_SECONDS] = np.minimum(fused.test_seconds, phone_seconds)
        prefers_phones = embeddings.test_seconds < MIN_SPEECH_SECONDS
        if phone_seconds - self._phone_seconds_at_last_vector > _MAX_EMBEDDING_GAP_SECONDS:
            # The vectors are no evidence about the current speaker.
            _, std = calibrations.phones.interpolate_moments(phones.test_seconds)
            table[:, evidence.NORMALIZED_SCORE] -= LAG_PENALTY * std * embeddings.is_scored
            prefers_phones[:] = True
        prefers_phones &= phones.test_seconds >= MIN_SPEECH_SECONDS
        is_fused = embeddings.is_scored & ~prefers_phones
        return EvidenceScores(np.where(is_fused[:, None], fused.table, table))

    def find_mismatched_streams(self) -> list[str]:
        return self.phones.find_mismatched_streams() + self.embeddings.find_mismatched_streams()

    def compute_drift(self) -> dict[str, float]:
        return self.phones.compute_drift() | self.embeddings.compute_drift()

    def to_bytes(self) -> bytes:
        seconds = _SECONDS.pack(self._phone_seconds_at_last_vector)
        return join_parts([seconds, self.phones.to_bytes(), self.embeddings.to_bytes()])


class FusedModel:
    """Implements `evidence.EvidenceModel`. Its scores need a `fusion.FusedTest`."""

    def __init__(
        self, phones: PhoneticModel, embeddings: EmbeddingModel, calibrations: Calibrations
    ) -> None:
        self.phones, self.embeddings, self.calibrations = phones, embeddings, calibrations
        self.stream_names = [*phones.stream_names, *embeddings.stream_names]

    @staticmethod
    def is_described_by(header: str) -> bool:
        """Return whether the speaker component's JSON `header` is that of a fused model."""
        return set(_Header.__struct_fields__) <= set(msgspec.json.decode(header))

    @classmethod
    def from_header(cls, phones: PhoneticModel, embeddings: EmbeddingModel, header: str) -> Self:
        """Combine the kinds with the calibrations in the speaker component's JSON `header`."""
        fields = msgspec.json.decode(header, type=_Header)
        return cls(phones, embeddings, Calibrations(*msgspec.structs.astuple(fields)))

    def get_header_fields(self) -> Mapping[str, object]:
        return {
            **self.phones.get_header_fields(),
            **self.embeddings.get_header_fields(),
            **msgspec.structs.asdict(_Header(*self.calibrations)),
        }

    def to_parts(self) -> Mapping[str, Any]:
        return {**self.phones.to_parts(), **self.embeddings.to_parts()}

    def create_accumulator(self, state: bytes | None = None) -> FusedAccumulator:
        seconds, phones, embeddings = bytes(_SECONDS.size), None, None
        if state is not None:
            seconds, phones, embeddings = split_parts(state, 3)
            if len(seconds) != _SECONDS.size:
                raise BadInput("this call was saved under another model")
        return FusedAccumulator(
            self.phones.create_accumulator(phones),
            self.embeddings.create_accumulator(embeddings),
            self.calibrations,
            *_SECONDS.unpack(seconds),
        )

    def enroll_speaker(self, calls: Mapping[str, SpeechWindow], person: str) -> FusedTemplate:
        """Require enough speech of one kind. A few seconds of embeddings may accompany phones."""
        try:
            phones = self.phones.enroll_speaker(calls, person)
        except EnrolmentRefused as phone_refusal:
            try:
                template = FusedTemplate(None, self.embeddings.enroll_speaker(calls, person))
            except EnrolmentRefused:
                has_phones = any(len(call.phones) for call in calls.values())
                if has_phones or not any(call.embeddings for call in calls.values()):
                    raise phone_refusal from None
                raise
            if phone_refusal.outcome != "not_enough_speech":
                log.warning("a voiceprint has embeddings alone: %s", phone_refusal)
            return template
        accumulators = list(map(self.embeddings.accumulate, calls.values()))
        if streams := sorted({s for a in accumulators for s in a.find_mismatched_streams()}):
            message = (
                "a voiceprint omits vectors of %s that are of another extractor, or not speech"
            )
            log.warning(message, ", ".join(streams))
        embeddings = self.embeddings.create_template(accumulators)
        if embeddings.seconds < MIN_SPEECH_SECONDS:
            embeddings = self.embeddings.create_template([])
        return FusedTemplate(phones, embeddings)

    def create_template(self, accumulators: Sequence[FusedAccumulator]) -> FusedTemplate:
        phones = [call.phones for call in accumulators if call.phones.speech_seconds]
        return FusedTemplate(
            self.phones.create_template(phones) if phones else None,
            self.embeddings.create_template([call.embeddings for call in accumulators]),
        )

    def load_template(self, data: bytes) -> FusedTemplate:
        phones, embeddings = split_parts(data, 2)
        embedding_template = self.embeddings.load_template(embeddings)
        return FusedTemplate(
            self.phones.load_template(phones) if phones else None, embedding_template
        )

    def stack_templates(self, templates: Sequence[FusedTemplate]) -> FusedBatch:
        if not all(isinstance(template, FusedTemplate) for template in templates):
            raise BadInput("the voiceprint was made by another model")
        return FusedBatch(
            has_phones=np.array([template.phones is not None for template in templates], bool),
            phones=self.phones.stack_templates([t.phones for t in templates if t.phones]),
            embeddings=self.embeddings.stack_templates([t.embeddings for t in templates]),
        )

    def is_in_background(self, calls: Sequence[SpeechWindow]) -> bool:
        with_phones = [call for call in calls if len(call.phones)]
        return self.embeddings.is_in_background(calls) or (
            bool(with_phones) and self.phones.is_in_background(with_phones)
        )

    def compute_feature_deviations(self, calls: Sequence[SpeechWindow]) -> dict[str, float]:
        with_phones = [call for call in calls if len(call.phones)]
        deviations = self.phones.compute_feature_deviations(with_phones) if with_phones else {}
        return deviations | self.embeddings.compute_feature_deviations(calls)
