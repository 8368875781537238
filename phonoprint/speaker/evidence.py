"""The interfaces that a kind of speaker evidence implements, and the scores that it returns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from phonoprint.arrays import BoolArray, Float64Array
from phonoprint.data.speech_window import SpeechWindow

# Columns of a score table. Evidence messages contain these rows, so the order is a wire format.
RAW_SCORE = 0  # the method's score
NORMALIZED_SCORE = 1  # comparable between voiceprints and between calls
SCORE_SCALE = 2  # raw score per unit of normalized score
TEST_SECONDS = 3
COVERAGE = 4  # the fraction of the model's features that both call and voiceprint have
ENROLLMENT_SECONDS = 5
RECENT_SCORE = 6  # the normalized score of the latest speech alone
RECENT_SECONDS = 7  # 0 if the latest speech was not scored
FIRST_STREAM_SCORE = 8  # one column per stream follows; NaN for a stream that was not used

ALL_FEATURES = "features"  # the key of `compute_feature_deviations` for all groups together


class EvidenceScores:
    """A table with one row per comparison of a call with a voiceprint."""

    __slots__ = ("table",)

    def __init__(self, table: Float64Array) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray, stream_count: int) -> Self:
        """Read the concatenated results of one or more `to_bytes` calls."""
        return cls(np.frombuffer(bytearray(data)).reshape(-1, FIRST_STREAM_SCORE + stream_count))

    def to_bytes(self) -> bytes:
        """Serialize the rows as doubles."""
        return self.table.tobytes()

    @property
    def raw_score(self) -> Float64Array:
        return self.table[..., RAW_SCORE]

    @property
    def normalized_score(self) -> Float64Array:
        return self.table[..., NORMALIZED_SCORE]

    @property
    def test_seconds(self) -> Float64Array:
        return self.table[..., TEST_SECONDS]

    @property
    def enrollment_seconds(self) -> Float64Array:
        return self.table[..., ENROLLMENT_SECONDS]

    @property
    def coverage(self) -> Float64Array:
        return self.table[..., COVERAGE]

    @property
    def is_scored(self) -> BoolArray:
        """Whether the call and the voiceprint have any evidence in common."""
        return (self.test_seconds > 0) & (self.coverage > 0) & np.isfinite(self.normalized_score)

    @property
    def stream_scores(self) -> Float64Array:
        return self.table[..., FIRST_STREAM_SCORE:]


class TrainingCall(NamedTuple):
    """An encoded call with its labels. `gender` is empty where it is unknown."""

    name: str
    speaker: str
    recording: str
    gender: str
    window: SpeechWindow


class Template(Protocol):
    """One kind's part of a voiceprint."""

    def to_bytes(self) -> bytes: ...


class Accumulator(Protocol):
    """One kind's statistics of one call. They do not depend on how the call is windowed."""

    @property
    def speech_seconds(self) -> float: ...

    def add_window(self, window: SpeechWindow) -> None:
        """Add this kind's records of the call's next interval."""

    def score_templates(self, templates: Any, *, include_recent: bool) -> EvidenceScores:
        """Score the call against a result of `EvidenceModel.stack_templates`."""

    def find_mismatched_streams(self) -> list[str]:
        """Return the streams whose content is unlike the training data, and so is not scored."""

    def compute_drift(self) -> dict[str, float]:
        """Return each stream's distance from the training data, from 0 to 1."""

    def to_bytes(self) -> bytes:
        """Serialize the state for `EvidenceModel.create_accumulator`."""


class EvidenceModel(Protocol):
    """The trained parameters of one kind of evidence."""

    @property
    def stream_names(self) -> Sequence[str]: ...

    def create_accumulator(self, state: bytes | None = None) -> Accumulator:
        """Start a call, or restore one. A damaged or foreign `state` raises `BadInput`."""

    def enroll_speaker(self, calls: Mapping[str, SpeechWindow], person: str) -> Template:
        """Create a template from calls by id. Unusable speech raises `EnrolmentRefused`.

        `person` is the speaker's name in the training data, if they occur there.
        """

    def create_template(self, accumulators: Sequence[Any]) -> Template:
        """Create a template from one accumulator per call, without the enrollment checks."""

    def load_template(self, data: bytes) -> Template:
        """Read a serialized template. A damaged or foreign one raises `BadInput`."""

    def stack_templates(self, templates: Sequence[Any]) -> Any:
        """Combine templates into a batch that an accumulator scores in one call."""

    def is_in_background(self, calls: Sequence[SpeechWindow]) -> bool:
        """Return whether the model was fitted on any of `calls`, based on their content."""

    def compute_feature_deviations(self, calls: Sequence[SpeechWindow]) -> dict[str, float]:
        """Return how far one speaker's calls are from the training data, by group of features.

        The keys are descriptions for an operator, and the values are standard deviations.
        """

    def get_header_fields(self) -> Mapping[str, object]:
        """Return this kind's fields of the speaker component's JSON header."""

    def to_parts(self) -> Mapping[str, Any]:
        """Return the arrays to store in the model file, under names that no other kind uses."""
