"""Training options and limits. The command line imports this module, so it avoids NumPy."""

from dataclasses import dataclass
from typing import Literal, get_args

from phonoprint.errors import BadInput, EnrolmentRefused

Method = Literal["best", "paper", "llr-bigram", "llr-trigram"]
Weighting = Literal["tfllr", "tfidf"]
MIN_FALSE_ACCEPT_RATE, MAX_FALSE_ACCEPT_RATE = 1e-9, 0.5
MIN_TRAINING_SPEAKERS = 6
MIN_ADAPTATION_CUSTOMERS, MAX_ADAPTATION_CUSTOMERS = 15, 300
MAX_CHECKED_CUSTOMERS = 200  # the calibration check reads the most recently enrolled
MIN_ENROLLMENT_SECONDS = 15.0
MIN_SPEECH_SECONDS = 3.0  # for an accept or a reject, and for an enrollment call to be used


def validate_false_accept_rate(rate: float) -> float:
    """Return `rate`, or raise `BadInput` if it is outside the supported range."""
    if not MIN_FALSE_ACCEPT_RATE <= rate <= MAX_FALSE_ACCEPT_RATE:
        raise BadInput(
            f"the false-accept rate is {rate}; give a fraction from {MIN_FALSE_ACCEPT_RATE} to "
            f"{MAX_FALSE_ACCEPT_RATE}, such as 0.01 for 1%"
        )
    return rate


def validate_speech_seconds(seconds: float) -> None:
    """Raise `EnrolmentRefused` if `seconds` of usable speech are too few for a voiceprint."""
    if seconds < MIN_ENROLLMENT_SECONDS:
        raise EnrolmentRefused(
            "not_enough_speech",
            f"there are {seconds:.1f} s of usable speech; enrollment needs "
            f"{MIN_ENROLLMENT_SECONDS:.0f} s",
        )


@dataclass(frozen=True)
class SpeakerOptions:
    """The options of `train` for the speaker component. Invalid values raise `BadInput`."""

    method: Method = "best"
    weighting: Weighting = "tfllr"  # of the paper's SVM
    trigrams: bool = False
    false_accept_rate: float = 0.01

    def __post_init__(self) -> None:
        for value, literal in ((self.method, Method), (self.weighting, Weighting)):
            if value not in get_args(literal):
                raise BadInput(f"{value!r} is not one of {', '.join(get_args(literal))}")
        if self.weighting != "tfllr" and self.method != "paper":
            raise BadInput(f"the weighting {self.weighting!r} requires the method 'paper'")
        if self.trigrams and self.method == "llr-bigram":
            raise BadInput("for trigram likelihood ratios use the method 'llr-trigram'")
        validate_false_accept_rate(self.false_accept_rate)

    @property
    def uses_embeddings(self) -> bool:
        """Whether the method scores embeddings. The published methods use phones alone."""
        return self.method == "best"
