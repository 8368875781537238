"""Speaker verification, independent of the kind of evidence.

The names load on first use, so that importing `options` does not import NumPy and Numba.
"""

from phonoprint.speaker.options import SpeakerOptions
lazy from phonoprint.speaker.accumulator import SpeakerAccumulator
lazy from phonoprint.speaker.decision import SequentialTest, TestResults
lazy from phonoprint.speaker.evidence import EvidenceScores
lazy from phonoprint.speaker.model import SpeakerModel
lazy from phonoprint.speaker.training import train_speaker_model
lazy from phonoprint.speaker.voiceprint import Voiceprint, VoiceprintBatch

__all__ = [
    "EvidenceScores",
    "SequentialTest",
    "SpeakerAccumulator",
    "SpeakerModel",
    "SpeakerOptions",
    "TestResults",
    "Voiceprint",
    "VoiceprintBatch",
    "train_speaker_model",
]
