"""Pronunciations from PocketSphinx's CMUdict or a user's file, with a fallback for other words."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, Self

from pocketsphinx import get_model_path

from phonoprint.confidence.normalization import (
    normalize_word,
    split_variant,
    strip_final_marks,
    verbalize_digits,
)
from phonoprint.errors import BadFile
from phonoprint.formats.text import quote_excerpt, read_rows

ARPABET_GROUPS = (  # confusability groups: phones that a recognizer often substitutes
    "P T K B D G",
    "F TH V DH HH",
    "S Z SH ZH CH JH",
    "M N NG",
    "L R W ER",
    "IY IH EY Y",
    "EH AE AH AY",
    "AA AO AW OW OY UH UW",
)
ARPABET = tuple(sorted(" ".join(ARPABET_GROUPS).split()))
SILENCE_ID = 0  # phone ids start at 1
MAX_PHONES_PER_WORD = 48  # a longer pronunciation is truncated
_MAX_PHONE_SET_SIZE = 255
_DIGITS_OR_LETTERS = re.compile(r"[0-9]+|[^\W\d_]+")
_PROBABILITY = re.compile(r"\d*\.\d+(e-?\d+)?")
_MIN_STEM_LENGTH, _MAX_STEM_LENGTH = 4, 16
_GRAPHEME_RULES = (
    "tion:SH AH N,ing:IH NG,ch:CH,sh:SH,th:TH,ph:F,ck:K,qu:K W,ee:IY,ea:IY,oo:UW,ou:AW,ai:EY,"
    "ay:EY,er:ER,ed:D,ly:L IY,a:AE,b:B,c:K,d:D,e:EH,f:F,g:G,h:HH,i:IH,j:JH,k:K,l:L,m:M,n:N,o:AA,"
    "p:P,q:K,r:R,s:S,t:T,u:AH,v:V,w:W,x:K S,y:IY,z:Z"
)
_PHONES_BY_GRAPHEME = dict(rule.split(":") for rule in _GRAPHEME_RULES.split(","))


class Pronunciation(NamedTuple):
    """A word's phone names and ids, and whether they come from a lexicon entry."""

    phones: list[str]
    phone_ids: bytes
    is_listed: bool


class Lexicon:
    """A pronunciation dictionary. `text` has one `word phone...` a line; empty means CMUdict."""

    def __init__(self, text: str = "") -> None:
        self.text = text
        phone_set = {phone for line in text.splitlines() for phone in line.split()[1:]}
        self.phones = ARPABET if phone_set <= set(ARPABET) else tuple(sorted(phone_set))
        self.phone_ids = {phone: index for index, phone in enumerate(self.phones, 1)}

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read CMUdict's or Kaldi's format, or raise BadFile. A repeated word is a new variant."""
        entries: dict[str, list[str]] = {}
        counts = Counter[str]()
        for line_number, (word, *phones) in read_rows(path, (";;", "#")):
            phones = phones[: phones.index("#")] if "#" in phones else phones
            while phones and _PROBABILITY.fullmatch(phones[0]):
                del phones[0]
            if not phones:
                raise BadFile(path, f"expected `word phone...`: {quote_excerpt(word)}", line_number)
            text, variant = split_variant(word)
            if text and " " not in text:
                counts[text] += 1
                default_variant = f"({counts[text]})" if counts[text] > 1 else ""
                entries[text + (variant or default_variant)] = phones
        labels = {phone for phones in entries.values() for phone in phones}
        names = map_to_arpabet(labels) or {label: label for label in labels}
        if not 2 <= len(set(names.values())) <= _MAX_PHONE_SET_SIZE:
            cause = f"has {len(labels)} distinct phones; expected 2 to {_MAX_PHONE_SET_SIZE}"
            raise BadFile(path, cause)
        lines = (
            " ".join([word, *(names[phone] for phone in phones if phone in names)])
            for word, phones in entries.items()
        )
        return cls("\n".join(line for line in lines if " " in line))

    @cached_property
    def entries(self) -> dict[str, str]:
        """Space-separated phones by word. Variants have a suffix, as in `and(2)`."""
        return _parse_entries(self.text) if self.text else _load_cmudict()

    def pronounce_word(self, word: str) -> Pronunciation:
        """Look up `word` as a recognizer spells it, or estimate its phones if it is not listed."""
        text, variant = split_variant(word)
        lookup = self.entries.get
        entry = lookup(text + variant) or lookup(text) or lookup(normalize_word(word))
        entry = entry or lookup(strip_final_marks(text) + variant)
        names = entry or " ".join(self._estimate_phones(text[: 2 * MAX_PHONES_PER_WORD]))
        phones = [name for name in names.split() if name in self.phone_ids][:MAX_PHONES_PER_WORD]
        return Pronunciation(phones, bytes(map(self.phone_ids.__getitem__, phones)), bool(entry))

    def _estimate_phones(self, text: str) -> Iterator[str]:
        for token in _DIGITS_OR_LETTERS.findall(text):
            for word in verbalize_digits(token) if token.isascii() and token.isdigit() else [token]:
                if len(word) > 1 and word in self.entries:
                    yield self.entries[word]
                else:
                    yield from self._convert_graphemes(word)

    def _convert_graphemes(self, letters: str) -> Iterator[str]:
        """Convert by longest match against the entries and, for ARPAbet, English letter rules."""
        phones_by_grapheme = _PHONES_BY_GRAPHEME if self.phones == ARPABET else {}
        while letters:
            length = min(len(letters), _MAX_STEM_LENGTH)
            while length:
                prefix = letters[:length]
                stem = self.entries.get(prefix) if length >= _MIN_STEM_LENGTH else None
                if phones := stem or phones_by_grapheme.get(prefix):
                    yield phones
                    break
                length -= 1
            letters = letters[max(length, 1) :].lstrip(letters[0] if length == 1 else "")


def map_to_arpabet(labels: set[str]) -> dict[str, str]:
    """Map `labels` to ARPAbet, ignoring case and stress. The map is empty for another phone set."""
    names = {label: name for label in labels if (name := label.upper().rstrip("012")) in ARPABET}
    # Other phone sets share single letters with ARPAbet, but not its two-letter vowels.
    has_vowels = any(name[0] in "AEIOU" for name in names.values())
    return names if has_vowels and len(names) >= 0.8 * len(labels) else {}


def _parse_entries(text: str) -> dict[str, str]:
    return dict(line.split(" ", 1) for line in text.splitlines())


@cache
def _load_cmudict() -> dict[str, str]:
    path = Path(get_model_path("en-us/cmudict-en-us.dict"))
    return _parse_entries(path.read_text(encoding="utf-8"))
