"""NIST's segment time mark files, as sclite reads them: the reference transcripts.

    call channel speaker start end [<labels>] word...

`;;` starts a comment line. `{ um / uh / @ }` lists alternatives, which may nest and need no
spaces, and `@` is the empty word. `(word)` is optional. `word;tag` carries a tag, and `\\;` is a
semicolon. A segment with IGNORE_TIME_SEGMENT_IN_SCORING is not scored.
The specification is `doc/infmts.htm` in SCTK.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from phonoprint.errors import BadFile
from phonoprint.formats.text import create_row_error, read_rows
from phonoprint.schemas import limits

type Transcript = list[str | list[Transcript]]  # words, and lists of alternatives
MAX_NESTING = 16
_IGNORE_MARKER = "ignore_time_segment_in_scoring"
_BRACE = re.compile(r"[{}]")
_TAG = re.compile(r"(?<!\\);.*")


class Reference(NamedTuple):
    """One reference segment. Times are in seconds; `line` is its line number."""

    call: str
    channel: str
    speaker: str
    start: float
    end: float
    transcript: Transcript | None  # None if the segment is excluded from scoring
    line: int


def read_references(path: Path) -> list[Reference]:
    """Return the segments of an STM file in file order. Raises `BadFile`."""
    references = []
    for line_number, fields in read_rows(path, (";;", "#")):
        try:
            call_id, channel, speaker, start_field, end_field, *words = fields
            start, end = float(start_field), float(end_field)
        except ValueError:
            expected = "`call channel speaker start end word...`"
            raise create_row_error(path, expected, fields, line_number) from None
        if not 0 <= start <= end <= limits.MAX_TIME_SECONDS:
            raise BadFile(path, f"a segment cannot run from {start} to {end} s", line_number)
        if words and words[0].startswith("<") and words[0].endswith(">"):
            del words[0]
        text = " ".join(words)
        try:
            transcript = None if _IGNORE_MARKER in text.lower() else parse_transcript(text)
        except ValueError as error:
            raise BadFile(path, str(error), line_number) from None
        references.append(Reference(call_id, channel, speaker, start, end, transcript, line_number))
    return references


def parse_transcript(text: str) -> Transcript:
    """Return the words of `text`, with each alternation as a list of transcripts.

    Raises `ValueError` if braces are unbalanced or nest deeper than `MAX_NESTING`.

    >>> parse_transcript("well { um / @ } (yes)")
    ['well', [['um'], []], [['yes'], []]]
    """
    alternation_stack: list[list[Transcript]] = [[[]]]
    for token in _BRACE.sub(r" \g<0> ", text).split():
        current = alternation_stack[-1][-1]
        if token == "{":
            if len(alternation_stack) > MAX_NESTING:
                raise ValueError(f"alternatives nest deeper than the limit of {MAX_NESTING}")
            alternation_stack.append([[]])
            current.append(alternation_stack[-1])
        elif token == "}":
            if len(alternation_stack) == 1:
                raise ValueError("a } has no {")
            alternation_stack.pop()
        else:
            first, *others = token.split("/") if len(alternation_stack) > 1 else [token]
            current += _parse_word(first)
            alternation_stack[-1] += map(_parse_word, others)
    if len(alternation_stack) > 1:
        raise ValueError("a { has no }")
    return alternation_stack[0][0]


def _parse_word(token: str) -> Transcript:
    word = _TAG.sub("", token).replace("\\;", ";")
    if word in ("@", ""):
        return []
    return [[[word[1:-1]], []]] if word[0] + word[-1] == "()" else [word]


def flatten_transcript(transcript: Transcript) -> Iterator[str]:
    """Yield the words of `transcript`, taking the first of each set of alternatives."""
    for item in transcript:
        yield from [item] if isinstance(item, str) else flatten_transcript(item[0])
