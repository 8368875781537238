"""The speaker evidence of one open call, over all evidence kinds."""

import numpy as np

from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.evidence import Accumulator, EvidenceScores
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.voiceprint import VoiceprintBatch


class SpeakerAccumulator:
    """Passes a call's speech, without shared audio, to the evidence model's accumulator."""

    __slots__ = ("_accumulator", "_shared_audio")

    def __init__(self, accumulator: Accumulator, shared_audio: SharedAudio) -> None:
        self._accumulator, self._shared_audio = accumulator, shared_audio

    @property
    def speech_seconds(self) -> float:
        return self._accumulator.speech_seconds

    def add_window(self, window: SpeechWindow) -> None:
        """Add the call's next interval, without the audio that many calls share."""
        self._accumulator.add_window(self._shared_audio.remove_from(window))

    def score_voiceprints(self, batch: VoiceprintBatch, *, include_recent: bool) -> EvidenceScores:
        """Return a row per voiceprint. Detecting a change of speaker needs `include_recent`."""
        return self._accumulator.score_templates(batch, include_recent=include_recent)

    def find_best_match(self, batch: VoiceprintBatch) -> tuple[int, EvidenceScores]:
        """Return the index and the row of the voiceprint with the highest normalized score."""
        scores = self.score_voiceprints(batch, include_recent=False)
        index = int(np.where(scores.test_seconds > 0, scores.normalized_score, -np.inf).argmax())
        return index, EvidenceScores(scores.table[index : index + 1])

    def find_mismatched_streams(self) -> list[str]:
        """Return the streams whose content is unlike the training data, and so is not scored."""
        return self._accumulator.find_mismatched_streams()

    def compute_drift(self) -> dict[str, float]:
        """Return each stream's distance from the training data, from 0 to 1."""
        return self._accumulator.compute_drift()

    def to_bytes(self) -> bytes:
        """Serialize the state for `SpeakerModel.create_accumulator`."""
        return self._accumulator.to_bytes()
