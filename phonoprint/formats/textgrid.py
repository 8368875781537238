"""Praat's TextGrid, in the long or the short text form ("TextGrid file formats" in its manual).

Both forms are the same sequence of free-standing numbers, "strings" and <flags>; the rest is
comment. `Options.tier` selects the tier; the default is the phone or word tier. The Montreal
Forced Aligner's `NAME - phones` tiers are speakers. An empty interval is silence.
"""

import re
from collections.abc import Iterator

from phonoprint.errors import BadFile
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.text import decode_text, quote_excerpt
from phonoprint.formats.tokens import Token, build_phones, build_word_segments, compute_end_time

_LabeledInterval = tuple[str, float, float]  # text, start, end
_STRING_GROUP, _NUMBER_GROUP = 1, 2  # of `_VALUE`
_VALUE = re.compile(r'"((?:[^"]|"")*+)"?|![^\n]*|(?<![^\s=])([-+.\d][-+.\deE]*+)(?![^\s!])')
_TIER_NAMES = {
    "phones": re.compile(r"(?:(?P<speaker>.+?) ?[-_/] ?)?(?:phon(?:e|eme)?s?|segments?)|MAU", re.I),
    "words": re.compile(r"(?:(?P<speaker>.+?) ?[-_/] ?)?words?|ORT(?:-MAU)?", re.I),
}
_SILENCE_LABELS = {"": "sil", "<p:>": "sil"}


class _Lexer:
    """Reads the strings and numbers of a TextGrid in order."""

    def __init__(self, text: str, options: Options) -> None:
        self._text, self._options, self._offset = text, options, 0
        self._matches = (match for match in _VALUE.finditer(text) if match.lastindex)

    def _read_value(self, group: int, expected: str) -> str:
        if (match := next(self._matches, None)) is None:
            raise self._options.create_error(f"is truncated or not a TextGrid: expected {expected}")
        self._offset = match.start()
        if match.lastindex != group:
            raise self.create_error(f"expected {expected}: {quote_excerpt(match[0])}")
        return match[group]

    def create_error(self, cause: str) -> BadFile:
        return self._options.create_error(cause, self._text.count("\n", 0, self._offset) + 1)

    def read_string(self) -> str:
        return self._read_value(_STRING_GROUP, "a quoted string").replace('""', '"').strip()

    def read_number(self) -> float:
        try:
            return float(self._read_value(_NUMBER_GROUP, "a number"))
        except ValueError:
            raise self.create_error("expected a number") from None

    def read_count(self) -> int:
        if not (count := self.read_number()).is_integer() or count < 0:
            raise self.create_error("expected a count")
        return int(count)

    def expect_end(self) -> None:
        if match := next(self._matches, None):
            self._offset = match.start()
            raise self.create_error("there are more values than the counts declare")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the phones or words (`options.kind`) of the selected tier of each speaker."""
    tiers = list(_read_tiers(_Lexer(decode_text(data, options.source), options)))
    selected: list[tuple[str | None, list[_LabeledInterval]]] = []
    for name, intervals in tiers:
        if options.tier is None and len(name) < 200:  # bounds the pattern's backtracking
            if match := _TIER_NAMES[options.kind].fullmatch(name):
                selected.append((match["speaker"], intervals))
        elif name == options.tier:
            selected.append((None, intervals))
    speakers = {speaker for speaker, _ in selected}
    # Beside a speaker's tier, a tier without a speaker may be anyone's.
    if not selected or (len(selected) > 1 and len(speakers - {None}) < len(selected)):
        names = ", ".join(quote_excerpt(name) for name, _ in tiers[:10]) or "none"
        raise options.create_error(
            f"select the tier of the {options.kind} with `phonoprint import --tier`; "
            f"the interval tiers are {names}"
        )
    segments = []
    for speaker, intervals in selected:
        segments += _convert_tier(speaker, intervals, options)
    return segments


def _read_tiers(lexer: _Lexer) -> Iterator[tuple[str, list[_LabeledInterval]]]:
    """Yield the name and intervals of each interval tier. Point tiers are skipped."""
    if not lexer.read_string().startswith("ooTextFile") or lexer.read_string() != "TextGrid":
        raise lexer.create_error("is not a TextGrid in Praat's text form")
    lexer.read_number(), lexer.read_number()  # xmin, xmax
    for _ in range(lexer.read_count()):
        tier_class, name = lexer.read_string(), lexer.read_string()
        lexer.read_number(), lexer.read_number()  # xmin, xmax
        if tier_class == "TextTier":
            for _ in range(lexer.read_count()):
                lexer.read_number(), lexer.read_string()
            continue
        if tier_class != "IntervalTier":
            raise lexer.create_error(f"expected a tier, not {quote_excerpt(tier_class)}")
        intervals = []
        for _ in range(lexer.read_count()):
            start, end = lexer.read_number(), lexer.read_number()
            intervals.append((lexer.read_string(), start, end))
        yield name, intervals
    lexer.expect_end()


def _convert_tier(
    speaker: str | None, intervals: list[_LabeledInterval], options: Options
) -> list[Segment]:
    if options.kind == "words":
        tokens = [Token(text, start, end, None, speaker) for text, start, end in intervals]
        return build_word_segments(tokens, options)
    labels = [_SILENCE_LABELS.get(text, text) for text, _, _ in intervals]
    starts = [start for _, start, _ in intervals]
    ends = [compute_end_time(start, end - start, options) for _, start, end in intervals]
    return [Segment(speaker=speaker, phones=build_phones(labels, starts, ends, None, options))]
