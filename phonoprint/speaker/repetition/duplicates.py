"""Removes the audio that one enrollment contains more than once."""

from collections.abc import Mapping

import numpy as np

from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FrameSpan
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.repetition.intervals import remove_intervals
from phonoprint.speaker.repetition.matcher import MIN_REPLAY_SCORE, AudioMatcher
from phonoprint.speaker.repetition.tokens import concatenate_tokens, extract_tokens

_MIN_LAG_FRAMES = 30  # a token must not match itself
# Twice the evidence of a replay, since each call of an enrollment can match by chance.
_MIN_DUPLICATE_SCORE = 2 * MIN_REPLAY_SCORE


def remove_duplicate_audio(
    calls: Mapping[str, SpeechWindow], inventory: Inventory
) -> dict[str, SpeechWindow]:
    """Return `calls` without the audio that an earlier call, or part of the same call, contains.

    A call that is wholly a duplicate stays in the result, with no speech.
    """
    seen_digests: set[int] = set()
    return {
        call_id: _remove_seen_vectors(window, seen_digests)
        for call_id, window in _remove_matching_intervals(calls, inventory).items()
    }


def _remove_matching_intervals(
    calls: Mapping[str, SpeechWindow], inventory: Inventory
) -> dict[str, SpeechWindow]:
    tokens_by_call = {key: extract_tokens(window, inventory) for key, window in calls.items()}
    reference = concatenate_tokens(tokens_by_call.values())
    matcher, unique_calls, position = AudioMatcher(reference), dict(calls), 0
    for call_id, tokens in tokens_by_call.items():
        if not len(tokens):
            continue
        own_offset = int(reference[position]["end"] - tokens[0]["end"])
        position += len(tokens)
        matches = matcher.find_matches(tokens, max_offset=own_offset - _MIN_LAG_FRAMES)
        if matches["score"].sum() > _MIN_DUPLICATE_SCORE:
            spans = [FrameSpan(match["start"], match["end"]) for match in matches]
            unique_calls[call_id] = remove_intervals(calls[call_id], spans)
    return unique_calls


def _remove_seen_vectors(window: SpeechWindow, seen_digests: set[int]) -> SpeechWindow:
    """Return `window` without the vectors in `seen_digests`, and add the others to that set."""
    unique_streams = {}
    for stream, embeddings in window.embeddings.items():
        is_new = np.ones(len(embeddings), bool)
        for row, digest in enumerate(embeddings.compute_digests()):
            is_new[row] = digest not in seen_digests
            seen_digests.add(digest)
        if not is_new.all():
            unique_streams[stream] = embeddings.select(is_new)
    if not unique_streams:
        return window
    return window._replace(embeddings={**window.embeddings, **unique_streams})
