"""Finds runs of digits and spelled letters, and computes the confidence of several words."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from phonoprint.confidence.normalization import NUMBER_WORDS, normalize_word

type RunKind = Literal["digits", "letters", "alphanumeric"]

# One character per word. d: a digit or number word, l: a letter, o: "oh", r: "double" or "triple",
# h: a power of ten, &: "and". D, L and M: several digits, letters or both, written as one word.
_CLASS_BY_WORD = {
    **dict.fromkeys(NUMBER_WORDS, "d"),
    **dict.fromkeys(("hundred", "thousand", "million"), "h"),
    **{"oh": "o", "double": "r", "triple": "r", "and": "&"},
}
_RUN = re.compile(r"(?:h&(?=d)|r(?=[dlo])|[dlohDLM]){2,}|[DLM]")
_SPELLED_LETTERS = re.compile(r"[^\W\d_](?:[-.][^\W\d_])+")
_CLASS_CACHE_SIZE = 20_000


class Run(NamedTuple):
    """The words from `start_index` to `end_index`, exclusive, and P(all of them are correct)."""

    kind: RunKind
    start_index: int
    end_index: int
    confidence: float


class JointCalibration(NamedTuple):
    """Exponents that map word confidences to the probability that all the words are correct.

    Errors are correlated, so the words other than the least confident count less than in a product.
    """

    minimum_exponent: float = 1.0
    remainder_exponent: float = 0.7

    def combine_confidences(self, confidences: Sequence[float]) -> float:
        """Return the joint probability for one or more `confidences`."""
        minimum, *remainder = sorted(confidences)
        if not remainder:
            return minimum
        return float(minimum**self.minimum_exponent * prod(remainder) ** self.remainder_exponent)


def find_runs(words: Sequence[str]) -> Iterator[tuple[RunKind, int, int]]:
    """Yield the kind, start index and exclusive end index of each run of two or more symbols.

    >>> list(find_runs("it is double oh 7 for J-O-E".split()))
    [('digits', 2, 5), ('letters', 6, 7)]
    """
    for match in _RUN.finditer("".join(map(_classify_word, words))):
        classes = set(match[0].lower())
        has_digits, has_letters = bool(classes & set("dhm")), bool(classes & set("lm"))
        if has_digits and has_letters:
            yield "alphanumeric", *match.span()
        else:
            yield "letters" if has_letters else "digits", *match.span()


def is_run_symbol(word: str) -> bool:
    """Return whether `word` is a number, a letter, or another word that a run can consist of."""
    return _classify_word(word) not in "-&"


@lru_cache(_CLASS_CACHE_SIZE)
def _classify_word(word: str) -> str:
    text = normalize_word(word)
    if text in _CLASS_BY_WORD:
        return _CLASS_BY_WORD[text]
    if any(map(str.isdigit, text)):
        return "M" if any(map(str.isalpha, text)) else "D" if len(text) > 1 else "d"
    if len(text) == 1 and text != text.upper():  # excludes scripts with one-character words
        return "l"
    if _SPELLED_LETTERS.fullmatch(text):
        return "L"
    return "D" if NUMBER_WORDS.issuperset(text.split("-")) else "-"
