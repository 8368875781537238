"""Fits whichever kinds of evidence the training calls have, with a calibration for each subset."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray
from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.speaker.calibration import fit_calibration
from phonoprint.speaker.decision import Calibration
from phonoprint.speaker.embedding.model import (
    EmbeddingModel,
    compute_embedding_seconds,
    find_stream_dimensions,
)
from phonoprint.speaker.evidence import EvidenceModel, TrainingCall
from phonoprint.speaker.fused_model import FusedModel
from phonoprint.speaker.fusion import Calibrations, fuse_scores
from phonoprint.speaker.options import (
    MIN_ADAPTATION_CUSTOMERS,
    MIN_SPEECH_SECONDS,
    MIN_TRAINING_SPEAKERS,
    SpeakerOptions,
)
from phonoprint.speaker.phonetic.features import select_speech_phones
from phonoprint.speaker.phonetic.model import PhoneticModel
from phonoprint.speaker.trials import CrossValidation, Trials, run_trials, select_common_trials

log = logging.getLogger(__name__)
_MIN_PHONES = 50  # in one stream of a training call


def has_enough_phones(call: SpeechWindow, inventory: Inventory) -> bool:
    """Return whether a call has enough phones to train on."""
    if not len(call.phones):
        return False
    streams = select_speech_phones(call.phones, inventory)["stream"]
    return bool(np.bincount(streams, minlength=1).max() >= _MIN_PHONES)


def has_enough_embeddings(call: SpeechWindow) -> bool:
    """Return whether a call has enough vectors to train on."""
    return compute_embedding_seconds(call) >= MIN_SPEECH_SECONDS


class Kinds(NamedTuple):
    """The evidence that enough training speakers have."""

    has_phones: bool
    embedding_dimensions: Mapping[str, int]  # by stream

    def remove_unused_evidence(
        self, calls: Sequence[TrainingCall], inventory: Inventory
    ) -> list[TrainingCall]:
        """Return the calls that have enough of these kinds, without any other evidence."""
        output = []
        for call in calls:
            phones = call.window.phones
            embeddings = {
                stream: vectors
                for stream, vectors in call.window.embeddings.items()
                if vectors.dimension == self.embedding_dimensions.get(stream)
            }
            if not (self.has_phones and has_enough_phones(call.window, inventory)):
                phones = phones[:0]
            if len(phones) or has_enough_embeddings(SpeechWindow(phones, embeddings)):
                output.append(call._replace(window=SpeechWindow(phones, embeddings)))
        return output


def select_kinds(calls: Sequence[TrainingCall], inventory: Inventory) -> Kinds:
    """Return the kinds to fit, and log those that too few speakers have."""
    speaker_count = len({call.speaker for call in calls})
    min_count = min(max(speaker_count * 3 // 4, MIN_TRAINING_SPEAKERS), MIN_ADAPTATION_CUSTOMERS)
    dimensions = find_stream_dimensions(calls, min_count)
    if len(dimensions) > limits.MAX_EMBEDDING_STREAMS:
        raise BadInput(
            f"there are {len(dimensions)} embedding streams; "
            f"the limit is {limits.MAX_EMBEDDING_STREAMS}"
        )
    if names := sorted(dimensions.keys() & set(inventory.streams)):
        raise BadInput(f"{names[0]} is the name of both a phone stream and an embedding stream")
    with_phones = {call.speaker for call in calls if has_enough_phones(call.window, inventory)}
    has_phones = len(with_phones) >= min_count or not dimensions
    omitted = {
        f"vectors of dimension {vectors.dimension} in {stream}"
        for call in calls
        for stream, vectors in call.window.embeddings.items()
        if vectors and vectors.dimension != dimensions.get(stream)
    }
    for evidence in sorted(omitted) + ["phones"] * bool(with_phones and not has_phones):
        log.warning("the model omits the %s, which too few of the speakers have", evidence)
    return Kinds(has_phones, dimensions)


@dataclass(frozen=True)
class EvidenceTrainer:
    """Fits models to `calls`. Thresholds aim at `margin` times a false-accept rate."""

    calls: Sequence[TrainingCall]
    inventory: Inventory
    options: SpeakerOptions
    plan: CrossValidation
    margin: float

    def fit_kinds(self, kinds: Kinds) -> tuple[EvidenceModel, Calibration]:
        """Return the model of `kinds`, and the calibration of its first kind."""
        if not kinds.has_phones:
            embeddings, trials = self._fit_embeddings(kinds.embedding_dimensions)
            return embeddings, self._calibrate_embeddings(trials, logs_warning=True)
        phones, phone_trials = self._fit_phones()
        phone_calibration = fit_calibration(phone_trials, self.margin)
        if not kinds.embedding_dimensions:
            return phones, phone_calibration
        try:
            embeddings, trials = self._fit_embeddings(kinds.embedding_dimensions)
            phone_trials, common_trials = select_common_trials(phone_trials, trials)
        except BadInput as error:
            log.warning("the model omits the embeddings: %s", error)
            return phones, phone_calibration
        calibration = self._calibrate_embeddings(trials)
        scores = fuse_scores(
            phone_trials.scores, common_trials.scores, phone_calibration, calibration
        )
        fused_calibration = self._calibrate_embeddings(common_trials._replace(scores=scores))
        calibrations = Calibrations(phone_calibration, calibration, fused_calibration)
        return FusedModel(phones, embeddings, calibrations), phone_calibration

    def _calibrate_embeddings(self, trials: Trials, *, logs_warning: bool = False) -> Calibration:
        calibration = fit_calibration(trials, self.margin, logs_warning=logs_warning)
        return msgspec.structs.replace(calibration, has_embeddings=True)

    def _fit_phones(self) -> tuple[PhoneticModel, Trials]:
        calls, inventory, options = self.calls, self.inventory, self.options
        has_phones = np.array([len(call.window.phones) > 0 for call in calls])
        speaker_count = len({call.speaker for call in compress(calls, has_phones)})
        model = PhoneticModel.fit(list(compress(calls, has_phones)), inventory, options)

        def fit_fold(mask: BoolArray) -> PhoneticModel:
            # The paper's bigram method takes only term weights from held-out calls, which is
            # harmless. The others would center on those calls or select rare terms from them, and
            # so would separate held-out impostors better than real ones.
            if options.method == "paper" and not options.trigrams:
                return model.restrict_background(mask)
            background = list(compress(calls, mask & has_phones))
            return PhoneticModel.fit(background, inventory, options, speaker_count)

        return model, run_trials(fit_fold, calls, self.plan)

    def _fit_embeddings(self, dimensions: Mapping[str, int]) -> tuple[EmbeddingModel, Trials]:
        def fit_fold(mask: BoolArray) -> EmbeddingModel:
            return EmbeddingModel.fit(list(compress(self.calls, mask)), dimensions)

        return EmbeddingModel.fit(self.calls, dimensions), run_trials(
            fit_fold, self.calls, self.plan
        )
