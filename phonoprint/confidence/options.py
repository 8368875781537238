"""Training options for word confidence."""

from dataclasses import dataclass
from pathlib import Path

from phonoprint.errors import BadInput

METHODS = {  # name: title in the `compare` table
    "lsr": "LSR alone",
    "sas": "SAS alone",
    "rsr": "RSR alone",
    "bayes": "Bayesian classifier",
    "mlp": "MLP",
    "paper": "The paper's eight rules",
    "paper3": "The paper's rules with RSR",
    "best": "Tuned rules",
}


@dataclass(frozen=True)
class ConfidenceOptions:
    """Training options. Raises BadInput if `method` is not a key of METHODS."""

    method: str = "best"
    lexicon: Path | None = None  # CMUdict if None
    lsr_stream: str = "en"  # the phone loop scored by the same acoustic model as the words

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BadInput(
                f"unknown word confidence method {self.method!r}; choose from {', '.join(METHODS)}"
            )
