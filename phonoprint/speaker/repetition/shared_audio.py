"""Clips that the calls of many speakers contain, such as a recorded greeting or hold music."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, Self

import numpy as np
lazy from scipy.ndimage import maximum_filter1d

from phonoprint.arrays import RecordArray
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FrameSpan
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.repetition.fingerprint import (
    MAX_PHONE_COUNT,
    decode_tokens,
    encode_tokens,
)
from phonoprint.speaker.repetition.intervals import remove_intervals
from phonoprint.speaker.repetition.matcher import MIN_REPLAY_SCORE, AudioMatcher
from phonoprint.speaker.repetition.tokens import (
    SEPARATOR_FRAMES,
    TOKEN,
    TokenArray,
    concatenate_tokens,
    extract_tokens,
)

_PART_NAME = "shared_audio"
_MIN_SPEAKERS = 3
# Clips are taken from the first calls of the sample, and counted in all of it.
_MAX_REFERENCE_TOKENS, _MAX_SAMPLE_TOKENS, _MAX_TOKENS_PER_CALL = 160_000, 900_000, 10_000
_NO_SPEAKER = -1
# Some matches continue past a clip by chance, so a token needs a fraction of its neighbors' count.
_MIN_PEAK_RATIO, _PEAK_WINDOW_TOKENS = 0.2, 300
_PADDING_FRAMES = 30  # decodings differ most at the edges of a match


class SharedAudio:
    """The shared clips of a set of calls. It is false if there are none.

    `fingerprint` has one call per clip. `SharedAudio(inventory)` is empty.
    """

    def __init__(self, inventory: Inventory, fingerprint: bytes = b"") -> None:
        self._inventory, self._fingerprint = inventory, fingerprint
        self._tokens = decode_tokens(fingerprint, inventory)
        self._matcher = AudioMatcher(self._tokens) if len(self._tokens) else None

    def __bool__(self) -> bool:
        return self._matcher is not None

    @classmethod
    def find(
        cls, calls_by_speaker: Mapping[str, Sequence[SpeechWindow]], inventory: Inventory
    ) -> Self:
        """Find the clips that calls of three or more speakers contain, in a bounded sample."""
        counter = _SpeakerCounter()
        for speaker_index, tokens in _sample_calls(calls_by_speaker, inventory):
            counter.add_call(tokens, speaker_index)
        clips = counter.get_clips()
        return cls(inventory, encode_tokens(clips, inventory) if clips else b"")

    @classmethod
    def from_parts(cls, parts: Mapping[str, Any], inventory: Inventory) -> Self:
        """Invert `to_parts`; other keys of `parts` are ignored. Damage raises `BadInput`."""
        return cls(inventory, parts[_PART_NAME].tobytes() if _PART_NAME in parts else b"")

    def to_parts(self) -> dict[str, Any]:
        """Return the arrays to store in the model file."""
        return {_PART_NAME: np.frombuffer(self._fingerprint, np.uint8)} if self else {}

    def remove_from(self, window: SpeechWindow) -> SpeechWindow:
        """Return `window`, a call or an interval of one, without the phones of the clips.

        Embeddings stay: a vector ends in a later interval than most of its audio.
        """
        if self._matcher is None:
            return window
        matches = self._matcher.find_matches(extract_tokens(window, self._inventory))
        remainder = remove_intervals(window, [self._pad_match(match) for match in matches])
        return window._replace(phones=remainder.phones)

    def _pad_match(self, match: RecordArray) -> FrameSpan:
        """Return the span of `match`, widened as far as its clip continues, up to the padding."""
        tokens = self._tokens[_locate_match(self._tokens, match, _PADDING_FRAMES)]
        starts, ends = tokens["end"] - tokens["duration"], tokens["end"]
        return FrameSpan(
            start_frame=starts.min(initial=match["start"] + match["offset"]) - match["offset"],
            end_frame=ends.max(initial=match["end"] + match["offset"]) - match["offset"],
        )


class _SpeakerCounter:
    """Retains the first occurrence of all audio, and counts the speakers whose calls repeat it."""

    def __init__(self) -> None:
        self._tokens = np.empty(0, TOKEN)
        self._matcher = AudioMatcher(self._tokens)
        capacity = _MAX_REFERENCE_TOKENS + _MAX_TOKENS_PER_CALL
        self._speakers = np.full((capacity, _MIN_SPEAKERS), _NO_SPEAKER, np.int32)  # distinct ones
        self._match_counts = np.zeros(capacity, np.int32)

    def add_call(self, tokens: TokenArray, speaker_index: int) -> None:
        is_new = np.ones(len(tokens), bool)
        for match in self._matcher.find_matches(tokens, margin=MIN_REPLAY_SCORE):
            is_new &= (tokens["end"] <= match["start"]) | (tokens["end"] > match["end"])
            rows = _locate_match(self._tokens, match, 0)
            self._match_counts[rows] += 1
            self._add_speaker(rows, speaker_index)
        if (start := len(self._tokens)) < _MAX_REFERENCE_TOKENS:
            self._tokens = concatenate_tokens([self._tokens, tokens[is_new]])
            self._matcher = AudioMatcher(self._tokens)
            self._add_speaker(slice(start, len(self._tokens)), speaker_index)

    def get_clips(self) -> list[TokenArray]:
        """Return the shared audio. Over `MAX_PHONE_COUNT`, the least repeated is omitted."""
        is_shared = self._speakers[:, -1] != _NO_SPEAKER
        if not is_shared.any():
            return []
        peak_counts = maximum_filter1d(self._match_counts, _PEAK_WINDOW_TOKENS)
        indices = np.flatnonzero(is_shared & (self._match_counts >= _MIN_PEAK_RATIO * peak_counts))
        order = np.argsort(-self._match_counts[indices], kind="stable")
        tokens = self._tokens[np.sort(indices[order[:MAX_PHONE_COUNT]])]
        boundaries = np.flatnonzero(np.diff(tokens["end"]) >= SEPARATOR_FRAMES) + 1
        return np.split(tokens, boundaries)

    def _add_speaker(self, rows: slice, speaker_index: int) -> None:
        speakers = self._speakers[rows]
        is_absent = (speakers != speaker_index).all(axis=1) & (speakers[:, -1] == _NO_SPEAKER)
        free_columns = (speakers[is_absent] == _NO_SPEAKER).argmax(axis=1)
        speakers[is_absent, free_columns] = speaker_index


def _locate_match(reference: TokenArray, match: RecordArray, padding_frames: int) -> slice:
    """Return the tokens of `reference` that end within `padding_frames` of `match`."""
    frames = match["start"] - padding_frames, match["end"] + padding_frames
    start, end = (bisect_right(reference["end"], frame + match["offset"]) for frame in frames)
    return slice(start, end)


def _sample_calls(
    calls_by_speaker: Mapping[str, Sequence[SpeechWindow]], inventory: Inventory
) -> Iterator[tuple[int, TokenArray]]:
    """Yield speaker indices and tokens: each speaker's first call, then each one's second, etc."""
    token_count = 0
    for calls in zip_longest(*(calls_by_speaker[name] for name in sorted(calls_by_speaker))):
        for speaker_index, call in enumerate(calls):
            if token_count >= _MAX_SAMPLE_TOKENS:
                return
            if call is not None:
                tokens = extract_tokens(call, inventory)[:_MAX_TOKENS_PER_CALL]
                token_count += len(tokens)
                yield speaker_index, tokens
