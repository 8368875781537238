"""The speaker component of a model: its evidence model and its calibration."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

import msgspec
import numpy as np

from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.speaker.accumulator import SpeakerAccumulator
from phonoprint.speaker.decision import Calibration, SequentialTest
from phonoprint.speaker.embedding.model import EmbeddingModel
from phonoprint.speaker.enrollment_checks import has_several_voices
from phonoprint.speaker.evidence import EvidenceModel, EvidenceScores
from phonoprint.speaker.fused_model import FusedModel
from phonoprint.speaker.fusion import FusedTest
from phonoprint.speaker.options import (
    MIN_ENROLLMENT_SECONDS,
    SpeakerOptions,
    validate_false_accept_rate,
)
from phonoprint.speaker.phonetic.model import PhoneticModel
from phonoprint.speaker.repetition.duplicates import remove_duplicate_audio
from phonoprint.speaker.repetition.fingerprint import (
    compute_fingerprint,
    is_replay,
    merge_fingerprints,
)
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.trials import SCORING_INTERVAL_FRAMES, accumulate_call
from phonoprint.speaker.voiceprint import (
    Voiceprint,
    VoiceprintBatch,
    compute_name_digest,
)

# Format 1 lacks the fields with defaults in the headers. Only a model with embeddings has format 3.
FORMAT, _PHONE_FORMAT = 3, 2
_OTHER_SPEAKER_LLR = -4.0


class _FormatHeader(msgspec.Struct):
    format: int


class _Header(_FormatHeader):
    options: SpeakerOptions
    calibration: Calibration
    customer_digests: list[bytes] = []


class SpeakerModel:
    """Enrolls speakers, and creates the accumulators and sequential tests that verify them."""

    scoring_interval_frames = SCORING_INTERVAL_FRAMES
    min_enrollment_seconds = MIN_ENROLLMENT_SECONDS

    def __init__(
        self,
        inventory: Inventory,
        options: SpeakerOptions,
        evidence_model: EvidenceModel,
        calibration: Calibration,
        shared_audio: SharedAudio,
        customer_digests: Sequence[bytes],
    ) -> None:
        self._shared_audio, self._customer_digests = shared_audio, sorted(customer_digests)
        self.options, self.calibration = options, calibration
        self.false_accept_rate = options.false_accept_rate
        self.stream_names = list(evidence_model.stream_names)
        self._inventory, self._evidence_model = inventory, evidence_model
        self.embedding_model = _find_embedding_model(evidence_model)
        self.embedding_stream_names = (
            self.embedding_model.stream_names if self.embedding_model else []
        )
        self._get_test = lru_cache(64)(self._build_test)

    @classmethod
    def from_parts(cls, inventory: Inventory, parts: Mapping[str, Any]) -> Self:
        """Invert `to_parts`. Damaged parts or a newer format raise `BadInput`."""
        try:
            version = msgspec.json.decode(parts["header"], type=_FormatHeader).format
            if version > FORMAT:
                raise BadInput(f"speaker model format {version} needs a newer phonoprint")
            header = msgspec.json.decode(parts["header"], type=_Header)
            evidence_model = _load_evidence_model(inventory, header, parts)
            shared_audio = SharedAudio.from_parts(parts, inventory)
        except (KeyError, IndexError, msgspec.DecodeError) as error:
            raise BadInput(f"the speaker model is damaged ({error})") from None
        return cls(
            inventory,
            header.options,
            evidence_model,
            header.calibration,
            shared_audio,
            header.customer_digests,
        )

    def to_parts(self) -> dict[str, Any]:
        """Return the JSON header and the arrays to store in the model file."""
        version = FORMAT if self.embedding_model else _PHONE_FORMAT
        header = msgspec.structs.asdict(
            _Header(version, self.options, self.calibration, self._customer_digests)
        )
        header.update(self._evidence_model.get_header_fields())
        arrays = {**self._shared_audio.to_parts(), **self._evidence_model.to_parts()}
        return {"header": msgspec.json.encode(header).decode(), **arrays}

    def create_accumulator(self, state: bytes | None = None) -> SpeakerAccumulator:
        """Start a call, or restore one. A damaged or foreign `state` raises `BadInput`."""
        accumulator = self._evidence_model.create_accumulator(state)
        return SpeakerAccumulator(accumulator, self._shared_audio)

    def create_sequential_test(self, false_accept_rate: float | None = None) -> SequentialTest:
        """Return the test for `false_accept_rate`, which defaults to the model's."""
        rate = self.false_accept_rate if false_accept_rate is None else false_accept_rate
        return self._get_test(validate_false_accept_rate(rate))

    def enroll_speaker(
        self, calls: Mapping[str, Call], person: str, *, check_voices: bool = True
    ) -> Voiceprint:
        """Create a voiceprint from calls by id. Unusable speech raises `EnrolmentRefused`.

        Shared and duplicated audio is left out. With `check_voices`, calls that contain several
        voices are refused. A training speaker named `person`, or with one of these calls, is left
        out of the voiceprint's background.
        """
        windows = {call_id: self.encode_call(call) for call_id, call in calls.items()}
        return self.enroll_windows(windows, person, check_voices=check_voices)

    def enroll_windows(
        self, calls: Mapping[str, SpeechWindow], person: str, *, check_voices: bool = True
    ) -> Voiceprint:
        """Do what `enroll_speaker` does, for calls that are already encoded."""
        calls = {name: self._remove_shared_audio(call) for name, call in calls.items()}
        calls = remove_duplicate_audio(calls, self._inventory)
        template = self._evidence_model.enroll_speaker(calls, person)
        if check_voices and self._has_several_voices(calls):
            raise EnrolmentRefused("several_voices", "the calls contain more than one voice")
        fingerprints = [compute_fingerprint(call, self._inventory) for call in calls.values()]
        call_digests = list(map(compute_name_digest, calls))
        return Voiceprint(template, merge_fingerprints(fingerprints), call_digests)

    def create_unchecked_voiceprint(self, call: Call) -> Voiceprint:
        """Create a voiceprint from one call of any length, only to compare other calls with it."""
        window = self._shared_audio.remove_from(self.encode_call(call))
        model = self._evidence_model
        template = model.create_template([accumulate_call(model, window)])
        return Voiceprint(template, fingerprint=b"", call_digests=[])

    def load_voiceprint(self, data: bytes) -> Voiceprint:
        """Read a serialized voiceprint. A damaged, outdated or foreign one raises `BadInput`."""
        return Voiceprint.from_bytes(data, self._evidence_model)

    def compute_fingerprint(self, window: SpeechWindow) -> bytes:
        """Return what `is_replay` needs to recognize this audio, under any model."""
        return compute_fingerprint(self._remove_shared_audio(window), self._inventory)

    def is_replay(self, window: SpeechWindow, fingerprints: Sequence[bytes]) -> bool:
        """Return whether `window` repeats audio of `fingerprints`, apart from shared audio."""
        return is_replay(self._remove_shared_audio(window), self._inventory, fingerprints)

    def stack_voiceprints(self, voiceprints: Sequence[Voiceprint]) -> VoiceprintBatch:
        """Combine voiceprints of this model into a batch that is scored in one call."""
        return self._evidence_model.stack_templates([each.template for each in voiceprints])

    def compute_speech_seconds(self, window: SpeechWindow) -> float:
        """Return the seconds of speech in `window`, as a live session counts them."""
        return self._accumulate(window).speech_seconds

    def is_other_speaker(self, voiceprint: Voiceprint, call: Call) -> bool:
        """Return whether `call` is clearly not the speaker of `voiceprint`."""
        scores = self.score_window(self.encode_call(call), self.stack_voiceprints([voiceprint]))
        test = self._llr_test
        return bool(test.evaluate_scores(scores, np.ones(1, bool)).score[0] < _OTHER_SPEAKER_LLR)

    @property
    def adapted_customer_count(self) -> int:
        """The number of accounts that the model was adapted to; 0 for a trained model."""
        return len(self._customer_digests)

    def contains_customer(self, name: str) -> bool:
        """Return whether the model was adapted to the speech of account `name`."""
        return compute_name_digest(name) in self._customer_digests

    def is_in_background(self, calls: Sequence[SpeechWindow]) -> bool:
        """Return whether the model was fitted on any of `calls`."""
        return self._evidence_model.is_in_background(list(map(self._remove_shared_audio, calls)))

    def compute_feature_deviations(self, calls: Sequence[SpeechWindow]) -> dict[str, float]:
        """Return how far one speaker's calls are from the training data, by group of features."""
        calls = list(map(self._remove_shared_audio, calls))
        return self._evidence_model.compute_feature_deviations(calls)

    def score_window(self, window: SpeechWindow, batch: VoiceprintBatch) -> EvidenceScores:
        """Score the speech of `window` alone."""
        return self._accumulate(window).score_voiceprints(batch, include_recent=False)

    def find_watchlist_match(
        self, call: Call, batch: VoiceprintBatch, list_size: int
    ) -> int | None:
        """Return the index of the watchlist entry in `batch` that `call` matches, if any."""
        index, scores = self._accumulate(self.encode_call(call)).find_best_match(batch)
        result = self.create_sequential_test().evaluate_watchlist_match(scores, list_size)
        return index if result.is_match else None

    def encode_call(self, call: Call) -> SpeechWindow:
        """Convert a call to this model's labels. Unknown phone streams are omitted."""
        return self._inventory.encode_window(call)

    @cached_property
    def _llr_test(self) -> SequentialTest:
        """The test whose scores are LLRs, whatever the method."""
        if self.options.method == "best":
            return self.create_sequential_test()
        return SequentialTest(self.calibration, self.false_accept_rate, returns_llr=True)

    def _has_several_voices(self, calls: Mapping[str, SpeechWindow]) -> bool:
        model, windows = self._evidence_model, list(calls.values())
        if self.embedding_model:
            calibration = (
                model.calibrations.embeddings if isinstance(model, FusedModel) else self.calibration
            )
            result = self.embedding_model.has_several_voices(windows, calibration)
            if result is not None:
                return result
        # The test on phones compares against the whole background, so a speaker in it would fail.
        return not model.is_in_background(windows) and has_several_voices(
            model, self._llr_test, calls
        )

    def _build_test(self, rate: float) -> SequentialTest:
        if isinstance(model := self._evidence_model, FusedModel):
            stream_counts = len(model.phones.stream_names), len(model.stream_names)
            return FusedTest(model.calibrations, rate, *stream_counts)
        return SequentialTest(self.calibration, rate, returns_llr=self.options.method == "best")

    def _remove_shared_audio(self, window: SpeechWindow) -> SpeechWindow:
        """Return `window` without shared audio. A model without embeddings drops all vectors."""
        window = self._shared_audio.remove_from(window)
        if self.embedding_model is None:
            return SpeechWindow(window.phones)
        return self.embedding_model.remove_shared_vectors(window)

    def _accumulate(self, window: SpeechWindow) -> SpeakerAccumulator:
        accumulator = self.create_accumulator()
        accumulator.add_window(window)
        return accumulator


def _load_evidence_model(
    inventory: Inventory, header: _Header, parts: Mapping[str, Any]
) -> EvidenceModel:
    if header.format <= _PHONE_FORMAT:
        return PhoneticModel.from_parts(inventory, header.options, parts)
    embeddings = EmbeddingModel.from_parts(parts)
    if not FusedModel.is_described_by(parts["header"]):
        return embeddings
    phones = PhoneticModel.from_parts(inventory, header.options, parts)
    return FusedModel.from_header(phones, embeddings, parts["header"])


def _find_embedding_model(model: EvidenceModel) -> EmbeddingModel | None:
    if isinstance(model, FusedModel):
        return model.embeddings
    return model if isinstance(model, EmbeddingModel) else None
