"""Builds valid phones and utterances from the timed tokens that a parser extracts."""

import re
from collections.abc import Iterator, Sequence
from operator import le

import msgspec
import numpy as np

from phonoprint.arrays import BoolArray, IntArray
from phonoprint.data.call import Phones
from phonoprint.formats.segments import Interval, Options, Segment, validate_label
from phonoprint.schemas.limits import MAX_TIME_SECONDS, MAX_WORD_CHARACTERS, MAX_WORDS_PER_UTTERANCE
from phonoprint.schemas.messages import Utterance, Word

MAX_CONFIDENCE = 1.01  # allows for a recognizer's rounding error
# Excludes symbols that are spoken, such as % and &.
_PUNCTUATION = r"""[-.,;:!?"'|\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2010-\u2026\u266a\u266b\u3001\u3002\uff01\uff0c\uff1f]"""  # noqa: E501
_ONLY_PUNCTUATION = re.compile(rf"{_PUNCTUATION}*")
_NON_WORD = re.compile(rf"(?:<.*>|\[.*\]|\{{.*\}}|\+.+\+|!SIL|@|#0|_)?{_PUNCTUATION}*")
_SILENCE_WORDS = frozenset({"SIL", "sil", "sp", "spn", "SPN", "NSN"})
_WORD_START_MARK = "\u2581"  # SentencePiece
_SUBWORD_MARK = re.compile(r"\u2581|##\w|\w@@")
# Thai, Lao, Myanmar, kana and Han, in which a missing space does not continue a word.
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff]")
_MAX_MARKER_TOKENS = 6
# These two end an utterance if the recognizer reports no utterance boundaries.
_MAX_PAUSE_SECONDS = 0.7
_MAX_UTTERANCE_SECONDS = 30.0
_TOLERANCE_SECONDS = 0.5  # an aligner's word can end slightly before it starts


class Token(msgspec.Struct, gc=False):
    """A word as the recognizer reports it, not yet validated. Times are in seconds."""

    text: str
    start: float | None
    end: float | None
    confidence: float | None = None
    speaker: str | None = None


def compute_end_time(
    start: float, duration: float, options: Options, line_number: int | None = None
) -> float:
    """Return `start + duration` in seconds, rounded to 100 ns. Raises `BadFile` if out of range."""
    if not 0 <= start <= (end := start + duration) <= MAX_TIME_SECONDS:
        cause = f"a token cannot start at {start:g} s and last {duration:g} s"
        raise options.create_error(cause, line_number)
    end = (end * 1e7 + 0.5) // 1 / 1e7  # three times as fast as `round`
    return end if end > start else start


def build_phones(
    labels: Sequence[str],
    starts: Sequence[float],
    ends: Sequence[float],
    log_likelihoods: Sequence[float] | None,
    options: Options,
) -> Phones:
    """Return phones sorted by start time. `compute_end_time` must have validated the times."""
    phones = Phones.from_labels(labels, starts, ends, log_likelihoods)
    if labels:
        validate_label(max(phones.alphabet, key=len), options)
        validate_label(min(phones.alphabet), options)
    if all(map(le, starts, starts[1:], strict=False)):
        return phones
    return select_phones(phones, phones.starts.argsort(kind="stable"))


def select_phones(phones: Phones, rows: BoolArray | IntArray | slice) -> Phones:
    """Return the phones at a mask, indices or slice."""
    scores = None if phones.log_likelihoods is None else phones.log_likelihoods[rows]
    return Phones(phones.alphabet, phones.ids[rows], phones.starts[rows], phones.ends[rows], scores)


def concatenate_phones(parts: Sequence[Phones]) -> Phones:
    """Return the phones of `parts` sorted by start, with log-likelihoods if all parts have them."""
    if len(parts := [part for part in parts if len(part)] or parts[:1]) == 1:
        return parts[0]
    scores = [part.log_likelihoods for part in parts if part.log_likelihoods is not None]
    phones = Phones.from_labels(
        [label for part in parts for label in part.labels],
        np.concatenate([part.starts for part in parts]).tolist(),
        np.concatenate([part.ends for part in parts]).tolist(),
        np.concatenate(scores).tolist() if len(scores) == len(parts) else None,
    )
    return select_phones(phones, phones.starts.argsort(kind="stable"))


def build_word_segments(
    tokens: Sequence[Token],
    options: Options,
    interval: Interval | None = None,
    channel: object = None,
    call_id: str | None = None,
) -> list[Segment]:
    """Return one segment for each speaker turn in `tokens`.

    A single turn with the recognizer's `interval` is one utterance, if the interval overlaps its
    words. Other turns split at pauses. Explicitly marked subwords are joined, and markers and
    punctuation are dropped.
    """
    text = " ".join([token.text for token in tokens])
    if ("#" in text or "@" in text or _WORD_START_MARK in text) and _SUBWORD_MARK.search(text):
        tokens = join_subwords(tokens)
    if "[" in text:
        tokens = list(_join_bracketed_tokens(tokens))
    starts_with_zero = not options.is_whole_file and tokens and tokens[0].confidence == 0
    if starts_with_zero and all(token.confidence == 0 for token in tokens):
        tokens = [msgspec.structs.replace(token, confidence=None) for token in tokens]
    start, end = interval or (None, None)
    if start is None or end is None or not 0 <= start <= end <= MAX_TIME_SECONDS:
        start = end = None
    turns = _group_speaker_turns(tokens, start, end, options)
    segments = []
    for speaker, words in turns:
        is_one_utterance = len(turns) == 1 and len(words) <= MAX_WORDS_PER_UTTERANCE
        if (
            is_one_utterance
            and start is not None
            and end is not None
            and any(word.start <= end and word.end >= start for word in words)
        ):
            utterances = [Utterance(start, end, tuple(words))]
        else:
            utterances = list(_split_utterances(words))
        segments.append(Segment(call_id, format_label(channel), speaker, utterances=utterances))
    return segments


def join_subwords(tokens: Sequence[Token]) -> list[Token]:
    """Return the words that `tokens` spell, each with the mean confidence of its subwords.

    A leading space or U+2581 starts a word, and a leading `##` or a trailing `@@` continues one.
    If no token has any of these, each is a word.

    >>> pieces = [Token(" over", 0, 1, 0.5), Token("draft", 1, 2, 1.0), Token(".", 2, 3, 0.1)]
    >>> join_subwords(pieces)
    [Token(text='overdraft.', start=0, end=2, confidence=0.75, speaker=None)]
    """
    start_marks = (" ", _WORD_START_MARK)
    has_start_marks = any(token.text.startswith(start_marks) for token in tokens)
    groups: list[list[Token]] = []
    is_open = False  # whether the last group can be continued
    for token in tokens:
        text = token.text
        is_special = text.startswith(("<", "[_")) and text.endswith((">", "]"))
        if is_special or not text:  # a control token, or CTC's blank, can interrupt a word
            continue
        is_continuation = is_open and (
            groups[-1][-1].text.endswith("@@")
            or text.startswith("##")
            or (has_start_marks and not text.startswith(start_marks))
        )
        if is_continuation and not _is_script_boundary(groups[-1][-1].text, text):
            groups[-1].append(token)
        else:
            groups.append([token])
        is_open = not text.endswith(" ") or text == " "
    return list(map(_merge_tokens, groups))


def _is_script_boundary(previous_text: str, text: str) -> bool:
    has_unspaced_script = _UNSPACED_SCRIPT.search(previous_text[-1] + text[0])
    return bool(has_unspaced_script) and not _ONLY_PUNCTUATION.fullmatch(text)


def _merge_tokens(pieces: Sequence[Token]) -> Token:
    """Return one token for `pieces`. Punctuation adds to its text only."""
    texts = [
        piece.text.replace(_WORD_START_MARK, " ").removeprefix("##").removesuffix("@@")
        for piece in pieces
    ]
    spoken = [
        piece
        for piece, text in zip(pieces, texts, strict=True)
        if not _ONLY_PUNCTUATION.fullmatch(text.strip())
    ] or pieces
    scores = [piece.confidence for piece in spoken if piece.confidence is not None]
    confidence = sum(scores) / len(scores) if scores else None
    first, last = spoken[0], spoken[-1]
    return Token("".join(texts).strip(), first.start, last.end, confidence, first.speaker)


def _join_bracketed_tokens(tokens: Sequence[Token]) -> Iterator[Token]:
    """Yield `tokens`, with a marker of several words, such as `[music playing]`, as one token."""
    index = 0
    while index < len(tokens):
        count = 1
        if tokens[index].text.lstrip().startswith("["):
            candidates = enumerate(tokens[index : index + _MAX_MARKER_TOKENS], 1)
            count = next((number for number, token in candidates if "]" in token.text), 1)
        yield tokens[index] if count == 1 else _merge_tokens(tokens[index : index + count])
        index += count


def create_interval(start: float | None, end: float | None) -> Interval | None:
    """Return `(start, end)`, or None if either is missing."""
    return None if start is None or end is None else (start, end)


def format_label(value: object) -> str | None:
    """Return a channel or speaker label as a string, or None if it is missing."""
    return None if value is None else str(value)


def _group_speaker_turns(
    tokens: Sequence[Token], min_start: float | None, max_end: float | None, options: Options
) -> list[tuple[str | None, list[Word]]]:
    """Validate `tokens`, and return the speaker and words of each speaker turn.

    Tokens without times divide the gap between their neighbors (or the bounds) equally.
    """
    turns: list[tuple[str | None, list[Word]]] = []
    words: list[Word] = []
    speaker, previous_end, untimed_seconds, next_timed_index = None, min_start, 0.0, 0
    for index, token in enumerate(tokens):
        start, end, confidence = token.start, token.end, token.confidence
        if start is None or end is None:
            if index >= next_timed_index:
                default_end = previous_end if max_end is None else max_end
                next_timed_index, gap_end = _find_next_timed(tokens, index, default_end)
                if gap_end is None:
                    raise options.create_error("the words have no times; enable word timestamps")
                previous_end = gap_end if previous_end is None else previous_end
                untimed_seconds = max(gap_end - previous_end, 0) / (next_timed_index - index)
            assert previous_end is not None
            start, end = previous_end, round(previous_end + untimed_seconds, 7)
        if not (0 <= start <= MAX_TIME_SECONDS >= end >= start - _TOLERANCE_SECONDS):
            raise options.create_error(f"a word cannot start at {start:g} s and end at {end:g} s")
        if confidence is not None and not 0 <= confidence <= MAX_CONFIDENCE:
            cause = f"the confidence {confidence:g} at {start:g} s is not from 0 to 1"
            raise options.create_error(cause)
        if len(text := "_".join(token.text.split())) > MAX_WORD_CHARACTERS:
            cause = f"the word at {start:g} s has over {MAX_WORD_CHARACTERS} characters"
            raise options.create_error(cause)
        previous_end = max(start, end)
        if text not in _SILENCE_WORDS and (text.isalpha() or not _NON_WORD.fullmatch(text)):
            if not turns or token.speaker != speaker:
                speaker, words = token.speaker, []
                turns.append((speaker, words))
            words.append(Word(text, start, previous_end, None, confidence))
    return turns


def _find_next_timed(
    tokens: Sequence[Token], first_index: int, default_start: float | None
) -> tuple[int, float | None]:
    """Return the index and start of the next token with times, or the length and the default."""
    for index in range(first_index, len(tokens)):
        if tokens[index].start is not None and tokens[index].end is not None:
            return index, tokens[index].start
    return len(tokens), default_start


def _split_utterances(words: Sequence[Word]) -> Iterator[Utterance]:
    first_index, max_end = 0, words[0].end
    for index, word in enumerate(words):
        if index > first_index and (
            word.start - max_end > _MAX_PAUSE_SECONDS
            or word.end - words[first_index].start > _MAX_UTTERANCE_SECONDS
            or index - first_index == MAX_WORDS_PER_UTTERANCE
        ):
            yield Utterance(words[first_index].start, max_end, tuple(words[first_index:index]))
            first_index, max_end = index, word.end
        max_end = max(max_end, word.end)
    yield Utterance(words[first_index].start, max_end, tuple(words[first_index:]))
