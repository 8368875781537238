"""Text normalization: converts recognizer spellings to those of a lexicon or a reference."""

import re
import unicodedata
from itertools import takewhile

_VARIANT_SUFFIX = re.compile(r"(?<=.)\(\d{1,2}\)$")
_WITHOUT_OUTER_PUNCTUATION = re.compile(r"[\w'](?:.*[\w'])?", re.DOTALL)
_ABBREVIATIONS = {"mr": "mister", "mrs": "missus", "dr": "doctor"}
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = frozenset(f"{_ONES} {_TENS}".split())


def split_variant(word: str, *, fold_spelling: bool = True) -> tuple[str, str]:
    """Return `word` case-folded and without outer punctuation, and its pronunciation suffix.

    >>> split_variant("And(2)"), split_variant(' "Don’t!"')
    (('and', '(2)'), ("don't", ''))
    """
    text = unicodedata.normalize("NFKC", word)
    text = (text.casefold() if fold_spelling else text.lower()).replace("’", "'").strip()
    variant = match[0] if (match := _VARIANT_SUFFIX.search(text)) else ""
    text = text.removesuffix(variant)
    if not (match := _WITHOUT_OUTER_PUNCTUATION.search(text)):
        return "", variant
    return "".join([match[0], *takewhile(_is_mark, text[match.end() :])]), variant


def strip_final_marks(text: str) -> str:
    """Return `text` without final combining marks, as words are stored in models of format 1."""
    return text[: len(text) - len([*takewhile(_is_mark, reversed(text))])]


def _is_mark(character: str) -> bool:
    """Return whether `character` is a combining mark, such as an Indic or Thai vowel sign."""
    return unicodedata.category(character).startswith("M")


def normalize_word(word: str, *, fold_spelling: bool = True) -> str:
    """Return the canonical form, in which two spellings of one spoken word are equal.

    `fold_spelling` also equates letters that only have the same upper case, such as ß and ss.

    >>> normalize_word("Mr.") == normalize_word("MISTER")
    True
    """
    text, _ = split_variant(word, fold_spelling=fold_spelling)
    text = text.strip("'")
    return _ABBREVIATIONS.get(text, text)


def is_identifier(text: str) -> bool:
    """Return whether `text` has three or more digits, as a card number or a postcode does."""
    return sum(map(str.isdigit, text)) >= 3


def verbalize_digits(digits: str) -> list[str]:
    """Return the most likely English reading; digit by digit if long, as for account numbers.

    >>> verbalize_digits("42"), verbalize_digits("007")
    (['forty', 'two'], ['zero', 'zero', 'seven'])
    """
    ones = _ONES.split()
    if len(digits) > 4 or digits.startswith("0"):
        return [ones[int(digit)] for digit in digits]
    number = int(digits)
    if number < 20:
        return [ones[number]]
    if number < 100:
        words, remainder = [_TENS.split()[number // 10 - 2]], number % 10
    elif number < 1000:
        words, remainder = [ones[number // 100], "hundred"], number % 100
    elif number % 1000 < 10:
        words, remainder = [ones[number // 1000], "thousand"], number % 1000
    else:
        suffix = verbalize_digits(digits[2:]) if number % 100 else ["hundred"]
        return verbalize_digits(digits[:2]) + suffix
    return words + (verbalize_digits(str(remainder)) if remainder else [])
