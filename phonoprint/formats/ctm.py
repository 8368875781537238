"""NIST's CTM, of phones or words: `call channel start duration token [score [type [speaker]]]`.

Times are in seconds. `;;` starts a comment, and `word;tag` is `word`. Of alternatives between
`<ALT_BEGIN>` and `<ALT_END>` the first is read. A word's score is its confidence, unless all scores
are one placeholder. Phones' scores are log-likelihoods, unless all are from 0 to 1.
`Options.symbols` maps Kaldi's integer ids; its suffixes `_B`, `_I`, `_E` and `_S` are dropped.
"""

import re
from array import array
from collections.abc import Iterable, Iterator
from itertools import takewhile
from math import isnan, nan
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from phonoprint.formats.segments import Options, Segment, validate_name
from phonoprint.formats.text import create_row_error, decode_text, split_rows
from phonoprint.formats.tokens import (
    MAX_CONFIDENCE,
    Token,
    build_phones,
    build_word_segments,
    compute_end_time,
)

_CALL, _CHANNEL, _START, _DURATION, _TOKEN, _SCORE, _TYPE, _SPEAKER = range(8)  # field indices
_POSITION_SUFFIXES = ("_B", "_I", "_E", "_S")
_AFFRICATE = "t_S"  # X-SAMPA; `_S` is a position suffix only if other labels have one
_MISSING_VALUES = frozenset({"na", "<na>", "n/a", "-", "*", "null", "none", "unknown"})
_NON_WORD_TYPES = frozenset({"non-lex", "misc", "noscore"})
_TYPES = _NON_WORD_TYPES | {"lex", "frag", "fp", "un-lex", "for-lex"}
_ALTERNATION_MARKERS = frozenset(
    {"<ALT_BEGIN>", "<ALT>", "<ALT_END>", "<alt_begin>", "<alt>", "<alt_end>", "@"}
)
_TAG = re.compile(r"(?<=[^\\]);.*")
_DECIMAL = re.compile(r"-?\d*\.\d+")  # a second score, where the type would be
_PLACEHOLDER_SCORES = frozenset({0, 1})
_UNKNOWN_CONFIDENCE = -1
_MIN_CONSTANT_SCORE_COUNT = 5  # for any other constant to be a placeholder
_MAX_LOG_LIKELIHOOD = 1e12
_MAX_OVERLAP_FRACTION = 0.25  # of the tokens, and of one token's duration
_OVERLAP_TOLERANCE_SECONDS = 0.02


class _Track(NamedTuple):
    """One speaker on one channel of one call."""

    call_id: str
    channel: str
    speaker: str | None


class _Columns(NamedTuple):
    """The tokens of one track. A missing score is NaN."""

    labels: list[str]
    starts: array[float]
    ends: array[float]
    scores: array[float]


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the phones or words (`options.kind`) of each speaker and channel of each call."""
    tracks, labels = _read_tracks(decode_text(data, options.source), options)
    if options.is_whole_file:
        for track, columns in tracks.items():
            _reject_overlaps(track, columns, options)
    if options.kind == "words":
        return list(_convert_words(tracks, options))
    if options.is_whole_file and labels and not options.symbols and all(map(str.isdigit, labels)):
        raise options.create_error("the phones are integer ids; provide Kaldi's phones.txt")
    base_labels = {label: label[:-2] for label in labels if label.endswith(_POSITION_SUFFIXES, 1)}
    if len(base_labels) == 1:
        base_labels.pop(_AFFRICATE, None)
    return [_convert_phones(*item, base_labels, options) for item in tracks.items()]


def _read_tracks(text: str, options: Options) -> tuple[dict[_Track, _Columns], set[str]]:
    """Return the tokens of each track, and the distinct labels."""
    tracks: dict[_Track, _Columns] = {}
    symbols: dict[str, str] = {}  # the label of each distinct token
    is_words = options.kind == "words"
    min_score = 0 if is_words else -_MAX_LOG_LIKELIHOOD
    max_score = MAX_CONFIDENCE if is_words else _MAX_LOG_LIKELIHOOD
    call_id, channel, speaker = "", "", None
    is_alternative = False
    for line_number, fields in split_rows(text, (";", "#")):
        try:
            token = fields[_TOKEN]
            if token in _ALTERNATION_MARKERS and (token != "@" or fields[_START] == "*"):
                is_alternative = is_alternative if token == "@" else token.upper() == "<ALT>"
                continue
            if is_alternative:
                continue
            start, duration = float(fields[_START]), float(fields[_DURATION])
            score = _parse_score(fields[_SCORE]) if len(fields) > _SCORE else nan
        except IndexError, ValueError:
            expected = "`call channel start duration token [score]`"
            raise create_row_error(options.source, expected, fields, line_number) from None
        if is_words and score == _UNKNOWN_CONFIDENCE:
            score = nan
        if score < min_score or score > max_score:
            cause = f"the score {fields[_SCORE]} is not from {min_score:g} to {max_score:.1g}"
            raise options.create_error(cause, line_number)
        row_speaker = None
        if len(fields) > _TYPE:
            if is_words and fields[_TYPE].lower() in _NON_WORD_TYPES:
                continue
            row_speaker = _parse_speaker(fields)
        if fields[_CALL] != call_id or fields[_CHANNEL] != channel or row_speaker != speaker:
            call_id = validate_name(fields[_CALL], options, line_number)
            channel, speaker = fields[_CHANNEL], row_speaker
            if (track := _Track(call_id, channel, speaker)) not in tracks:
                tracks[track] = _Columns([], array("d"), array("d"), array("d"))
            labels, starts, ends, scores = tracks[track]
        if token not in symbols:
            symbols[token] = _parse_label(token, options, line_number)
        labels.append(symbols[token])
        starts.append(start)
        ends.append(compute_end_time(start, duration, options, line_number))
        scores.append(score)
    if is_alternative:
        raise options.create_error("is truncated: an <ALT_BEGIN> has no <ALT_END>")
    return tracks, set(symbols.values())


def _parse_score(field: str) -> float:
    return nan if field.lower() in _MISSING_VALUES else float(field)


def _parse_speaker(fields: list[str]) -> str | None:
    """Return the speaker of a row with over six fields. Some writers omit the type before it."""
    column = fields[_TYPE].lower()
    has_type = column in _TYPES or column in _MISSING_VALUES or _DECIMAL.fullmatch(column)
    names = takewhile(lambda field: field[0] != ";", fields[_SPEAKER if has_type else _TYPE :])
    speaker = "_".join(names)
    return speaker if speaker and speaker.lower() not in _MISSING_VALUES else None


def _parse_label(token: str, options: Options, line_number: int) -> str:
    if options.symbols and token.isdigit() and token not in options.symbols:
        raise options.create_error(f"the id {token} is not in the symbol table", line_number)
    label = options.symbols.get(token, token)
    return _TAG.sub("", label).replace("\\;", ";") if options.kind == "words" else label


def _reject_overlaps(track: _Track, columns: _Columns, options: Options) -> None:
    """Raise `BadFile` if the times restart and many tokens start in the middle of another."""
    starts, ends = np.array(columns.starts), np.array(columns.ends)
    if (starts[1:] >= starts[:-1]).all():
        return
    order = starts.argsort(kind="stable")
    overlaps = ends[order][:-1] - starts[order][1:]
    max_overlaps = _MAX_OVERLAP_FRACTION * (ends - starts)[order][:-1] + _OVERLAP_TOLERANCE_SECONDS
    overlap_count = np.count_nonzero(overlaps > max_overlaps)
    if overlap_count > _MAX_OVERLAP_FRACTION * len(starts):
        raise options.create_error(
            f"the times of call {track.call_id} restart and its tokens overlap; "
            "give each call its own id, and each speaker its own channel"
        )


def _convert_phones(
    track: _Track, columns: _Columns, base_labels: dict[str, str], options: Options
) -> Segment:
    labels, starts, ends, scores = columns
    has_likelihoods = any(score < 0 or score > MAX_CONFIDENCE for score in scores)
    if has_likelihoods and isnan(sum(scores)):
        cause = f"only some phones of call {track.call_id} have a log-likelihood"
        raise options.create_error(cause)
    if base_labels:
        labels = list(map(base_labels.get, labels, labels, strict=True))
    phones = build_phones(labels, starts, ends, scores if has_likelihoods else None, options)
    return Segment(track.call_id, track.channel, track.speaker, phones=phones)


def _convert_words(tracks: dict[_Track, _Columns], options: Options) -> Iterator[Segment]:
    """Yield the speaker turns of each channel, so that no utterance spans another's words."""
    has_scores = not (options.is_whole_file and _has_placeholder_scores(tracks.values()))
    tokens_by_channel: dict[tuple[str, str], list[Token]] = {}
    for (call_id, channel, speaker), columns in tracks.items():
        # Files of several recognizers may be concatenated, and only some calls have zeros.
        is_scored = has_scores and (len(columns.scores) == 1 or any(columns.scores))
        tokens_by_channel.setdefault((call_id, channel), []).extend(
            Token(text, start, end, score if is_scored and not isnan(score) else None, speaker)
            for text, start, end, score in zip(*columns, strict=True)
        )
    for (call_id, channel), tokens in tokens_by_channel.items():
        tokens.sort(key=attrgetter("start"))
        yield from build_word_segments(tokens, options, channel=channel, call_id=call_id)


def _has_placeholder_scores(tracks: Iterable[_Columns]) -> bool:
    scores = [score for columns in tracks for score in columns.scores if not isnan(score)]
    return len(set(scores)) == 1 and (
        scores[0] in _PLACEHOLDER_SCORES or len(scores) >= _MIN_CONSTANT_SCORE_COUNT
    )
