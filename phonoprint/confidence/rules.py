"""Sugeno rule bases, and their editable text format.

    phonoprint rules 1

    when lsr and sas: average           # the first block whose features a word has applies to it
      lsr is low: falls -3 0            # also rises A B, triangle A B C, trapezoid A B C D
      lsr is high: rises -3 0
      if lsr is low then 0.1            # `and` multiplies memberships
      if lsr is high then 0.9 + 0.05 * sas

    otherwise: log-odds
      always 0.4

`average` outputs the weighted average of the consequents, and `log-odds` the logistic function of
their weighted sum. A rule that reads a missing feature does not fire.
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from phonoprint.confidence.features import FEATURE_DESCRIPTIONS
from phonoprint.errors import BadFile
from phonoprint.formats.text import quote_excerpt, split_rows

_HEADER = "phonoprint rules 1"
_MAX_LINES = 10_000
_MAX_LINE_CHARACTERS = 2_000
_MAX_MAGNITUDE = 1e15
_POINT_COUNTS = {"falls": 2, "rises": 2, "triangle": 3, "trapezoid": 4}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_BLOCK = re.compile(r"(?:when (?P<features>.+?)|otherwise) ?: ?(?P<mode>average|log-odds)")
_TERM = re.compile(r"(?P<feature>\w+) is (?P<name>[\w-]+)")
_MEMBERSHIP = re.compile(rf"(?P<term>{_TERM.pattern}) ?: ?(?P<shape>\w+) (?P<points>.+)")
_RULE = re.compile(r"(?:if (?P<conditions>.+?) then|always) (?P<consequent>.+)")
_SUMMAND = re.compile(rf" ?(?P<sign>[-+]?) ?(?P<number>{_NUMBER})(?: ?\* ?(?P<feature>\w+))?")


class Term(NamedTuple):
    """A linguistic term of one feature, such as `lsr is low`."""

    feature: str
    name: str

    def __str__(self) -> str:
        return f"{self.feature} is {self.name}"


class Corners(NamedTuple):
    """The feature values at the corners of a trapezoidal membership function."""

    rise_start: float
    rise_end: float
    fall_start: float
    fall_end: float


class Membership(NamedTuple):
    """A membership function, as written in a rule file."""

    shape: str
    points: tuple[float, ...]

    @property
    def corners(self) -> Corners:
        """The equivalent trapezoid."""
        rise_start, rise_end = (-math.inf, -math.inf) if self.shape == "falls" else self.points[:2]
        fall_start, fall_end = (math.inf, math.inf) if self.shape == "rises" else self.points[-2:]
        return Corners(rise_start, rise_end, fall_start, fall_end)

    def __str__(self) -> str:
        return " ".join([self.shape, *(f"{point:.10g}" for point in self.points)])


class Rule(NamedTuple):
    """A conjunction of terms, and a consequent that is linear in the features."""

    conditions: tuple[Term, ...]
    constant: float
    slopes: tuple[tuple[str, float], ...] = ()  # feature name and coefficient

    def __str__(self) -> str:
        conditions = " and ".join(map(str, self.conditions))
        premise = f"if {conditions} then" if conditions else "always"
        slopes = (f"{'+-'[slope < 0]} {abs(slope):.10g} * {name}" for name, slope in self.slopes)
        return " ".join([premise, f"{self.constant:.10g}", *slopes])


@dataclass
class Block:
    """The terms and rules for words that have all of `required_features`."""

    required_features: tuple[str, ...]
    is_log_odds: bool
    memberships: dict[Term, Membership] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)

    @property
    def heading(self) -> str:
        """The block's first line in a rule file."""
        features = " and ".join(self.required_features)
        scope = f"when {features}" if features else "otherwise"
        return f"{scope}: {'log-odds' if self.is_log_odds else 'average'}"

    @property
    def input_features(self) -> set[str]:
        """The features that the rules read."""
        in_conditions = {term.feature for rule in self.rules for term in rule.conditions}
        return in_conditions | {name for rule in self.rules for name, _ in rule.slopes}

    def add_rule(self, rule: Rule) -> None:
        """Append `rule`, whose terms may be defined later."""
        self.rules.append(rule)

    def add_term(self, term: Term, membership: Membership) -> None:
        """Define `term`. Raises ValueError if it is already defined."""
        if term in self.memberships:
            raise ValueError(f"`{term}` is defined twice")
        self.memberships[term] = membership

    def add_terms(self, feature: str, names: tuple[str, ...], peaks: list[float]) -> list[Term]:
        """Define and return terms with ascending `peaks`, whose memberships always sum to 1."""
        terms = [Term(feature, name) for name in names]
        for i, term in enumerate(terms):
            shape = "falls" if i == 0 else "rises" if i == len(terms) - 1 else "triangle"
            self.add_term(term, Membership(shape, tuple(peaks[max(i - 1, 0) : i + 2])))
        return terms

    def __str__(self) -> str:
        """Format the block, with each feature's terms just before the first rule that uses them."""
        lines, pending = [self.heading], dict(self.memberships)

        def write_terms(feature: str) -> None:
            if terms := [term for term in pending if term.feature == feature]:
                lines.extend(["", f"  # {feature}: {FEATURE_DESCRIPTIONS[feature]}"])
                lines.extend(f"  {term}: {pending.pop(term)}" for term in terms)

        for rule in self.rules:
            for term in rule.conditions:
                write_terms(term.feature)
            lines.append(f"  {rule}")
        for term in list(pending):
            write_terms(term.feature)
        return "\n".join(lines)


@dataclass
class RuleBase:
    """Blocks in order of precedence. The last one requires no feature."""

    blocks: list[Block]

    def __str__(self) -> str:
        return "\n\n".join([_HEADER, *map(str, self.blocks)]) + "\n"

    @classmethod
    def parse(cls, text: str, source: Path | str) -> Self:
        """Parse a rule file. Raises BadFile with `source` and, where one applies, the line."""
        blocks: list[Block] = []
        term_uses: list[tuple[int, Block, Term]] = []
        for index, (line_number, fields) in enumerate(split_rows(text, ("#",))):
            line = " ".join(fields).partition("#")[0].strip().lower()
            try:
                if index >= _MAX_LINES or len(line) > _MAX_LINE_CHARACTERS:
                    raise ValueError(
                        f"the limit is {_MAX_LINES} lines of {_MAX_LINE_CHARACTERS} characters"
                    )
                if index:
                    terms = _parse_line(line, blocks)
                    term_uses += [(line_number, blocks[-1], term) for term in terms]
                elif line != _HEADER:
                    raise ValueError(f"a rule file starts with `{_HEADER}`")
            except ValueError as error:
                raise BadFile(source, f"{error}: {quote_excerpt(line)}", line_number) from None
        for line_number, block, term in term_uses:
            if term not in block.memberships:
                raise BadFile(source, f"this block does not define `{term}`", line_number)
        if not blocks or blocks[-1].required_features:
            raise BadFile(source, "needs a last block, `otherwise:`, that applies to any word")
        for block in blocks:
            if not block.rules:
                raise BadFile(source, f"the block `{block.heading}` has no rules")
        return cls(blocks)


def round_significant(value: float) -> float:
    """Round to four significant digits, which keeps a rule file readable."""
    return float(f"{value:.4g}")


def _parse_line(line: str, blocks: list[Block]) -> tuple[Term, ...]:
    """Add `line` to `blocks`, and return the terms that it refers to."""
    if match := _BLOCK.fullmatch(line):
        if blocks and not blocks[-1].required_features:
            raise ValueError("a block after `otherwise:` is unreachable")
        names = match["features"].split(" and ") if match["features"] else ()
        is_log_odds = match["mode"] == "log-odds"
        blocks.append(Block(tuple(map(_parse_feature, names)), is_log_odds))
    elif not blocks:
        raise ValueError("expected `when FEATURE and ...: average` or `otherwise: log-odds`")
    elif match := _MEMBERSHIP.fullmatch(line):
        term = _parse_term(match["term"])
        blocks[-1].add_term(term, _parse_membership(match["shape"], match["points"]))
    elif match := _RULE.fullmatch(line):
        texts = match["conditions"].split(" and ") if match["conditions"] else ()
        conditions = tuple(map(_parse_term, texts))
        blocks[-1].add_rule(_parse_rule(conditions, match["consequent"]))
        return conditions
    else:
        raise ValueError("expected a block heading, `FEATURE is TERM: SHAPE ...` or `if ... then`")
    return ()


def _parse_feature(name: str) -> str:
    if name not in FEATURE_DESCRIPTIONS:
        raise ValueError(f"unknown feature {quote_excerpt(name)}")
    return name


def _parse_number(text: str) -> float:
    if not re.fullmatch(rf"[-+]?{_NUMBER}", text) or abs(float(text)) > _MAX_MAGNITUDE:
        raise ValueError(f"expected a number such as -1.5, of magnitude at most {_MAX_MAGNITUDE:g}")
    return float(text)


def _parse_membership(shape: str, text: str) -> Membership:
    if shape not in _POINT_COUNTS:
        raise ValueError(f"the shape must be one of {', '.join(_POINT_COUNTS)}")
    points = list(map(_parse_number, text.split()))
    if len(points) != _POINT_COUNTS[shape] or points != sorted(points):
        raise ValueError(f"{shape} takes {_POINT_COUNTS[shape]} numbers in ascending order")
    return Membership(shape, tuple(points))


def _parse_term(text: str) -> Term:
    if not (match := _TERM.fullmatch(text)):
        raise ValueError("expected conditions such as `lsr is low`, joined by `and`")
    return Term(_parse_feature(match["feature"]), match["name"])


def _parse_rule(conditions: tuple[Term, ...], consequent: str) -> Rule:
    constant, slopes, offset = 0.0, [], 0
    while offset < len(consequent):
        match = _SUMMAND.match(consequent, offset)
        if not match or (offset and not match["sign"]):
            raise ValueError("expected a result such as `0.5` or `0.5 - 0.1 * lsr`")
        value, offset = _parse_number(match["sign"] + match["number"]), match.end()
        if match["feature"]:
            slopes.append((_parse_feature(match["feature"]), value))
        else:
            constant += value
    return Rule(conditions, constant, tuple(slopes))
