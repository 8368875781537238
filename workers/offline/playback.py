"""Converts recorded recognizer output to the messages of a live session."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import UNSET

from phonoprint.arrays import Float64Array
from phonoprint.data.call import Call, Phones
from phonoprint.data.embeddings import Embeddings
from phonoprint.data.phone_array import FRAMES_PER_SECOND, compute_utterance_span
from phonoprint.schemas.messages import Open, Utterance
from phonoprint.schemas.results import Confidences, ScoredWord
from phonoprint.schemas.writer import SessionWriter

CHUNK_SECONDS = 0.5
EMPTY_CALL = Call({})
_ROUNDING_TOLERANCE_SECONDS = 1e-6


class CallPlayback:
    """One call, divided into steps of `step_seconds`. It can be played any number of times.

    Phones and embeddings that end after `max_seconds` are omitted.
    """

    def __init__(
        self,
        call: Call,
        utterances: Iterable[Utterance] = (),
        *,
        step_seconds: float = CHUNK_SECONDS,
        max_seconds: float | None = None,
    ) -> None:
        # A session scores a repeated utterance once, and requires utterances in time order.
        self.utterances = sorted(dict.fromkeys(utterances), key=compute_utterance_span)
        self._utterance_times = [
            compute_utterance_span(utterance).end_frame / FRAMES_PER_SECOND
            for utterance in self.utterances
        ]
        streams = {stream: phones for stream, phones in sorted(call.streams.items()) if len(phones)}
        embeddings = {stream: each for stream, each in sorted(call.embeddings.items()) if len(each)}
        all_streams: list[Phones | Embeddings] = [*streams.values(), *embeddings.values()]
        first_starts = [stream.starts.min() for stream in all_streams]
        # Embeddings do not extend the phones' watermarks, so a model that lacks them scores alike.
        phones_end = _compute_end_time(streams.values(), max_seconds)
        speech_end = _compute_end_time(all_streams, max_seconds)
        first_time = min([*first_starts, *self._utterance_times[:1]], default=0.0)
        start, end = (
            first_time // step_seconds * step_seconds,
            max([speech_end, *self._utterance_times]),
        )
        step_count = max(1, math.ceil((end - start) / step_seconds))
        self._step_seconds = step_seconds
        self._step_times = start + step_seconds * np.arange(1, step_count + 1)
        watermarks = np.minimum(self._step_times, phones_end)
        self._streams = {
            stream: _StreamChunks(phones, call.speech, watermarks)
            for stream, phones in streams.items()
        }
        self._embedding_streams = {
            stream: _EmbeddingChunks(vectors, np.minimum(self._step_times, speech_end))
            for stream, vectors in embeddings.items()
        }

    def __len__(self) -> int:
        """Return the number of steps."""
        return len(self._step_times)

    def create_open_message(self, session: str, claim: str | None = None, **options: Any) -> Open:
        """Return the open message of this call. `options` are the other fields of `Open`."""
        return Open(
            session=session,
            claim=claim,
            streams=tuple(self._streams),
            embedding_streams=tuple(self._embedding_streams) or UNSET,
            words=bool(self.utterances),
            **options,
        )

    def play(self, writer: SessionWriter) -> Iterator[float]:
        """Send every step, then the end message.

        Before each step, yields the seconds from the call's start at which that step is due.
        """
        sent_count = 0
        for step, step_time in enumerate(self._step_times):
            yield (step + 1.0) * self._step_seconds
            for stream, chunks in self._streams.items():
                chunks.send_chunk(writer, stream, step)
            for stream, embedding_chunks in self._embedding_streams.items():
                embedding_chunks.send_chunk(writer, stream, step)
            due_time = math.inf if step == len(self) - 1 else step_time
            while (
                sent_count < len(self.utterances) and self._utterance_times[sent_count] <= due_time
            ):
                writer.send_words([self.utterances[sent_count]])
                sent_count += 1
        writer.end()

    def group_words_by_utterance(
        self, results: Iterable[Confidences]
    ) -> dict[Utterance, list[ScoredWord]]:
        """Map each utterance of this call to its scored words in `results`."""
        return {self.utterances[result.utterance]: result.words for result in results}


class _StreamChunks:
    """One stream's phones, divided at `watermarks`, with the speech segments that overlap them."""

    def __init__(
        self, phones: Phones, speech: Float64Array | None, watermarks: Float64Array
    ) -> None:
        max_ends = np.maximum.accumulate(phones.ends)
        self._boundaries = _find_chunk_boundaries(max_ends, watermarks)
        self._phones, self._watermarks = phones, watermarks
        self._segments = None
        if speech is not None:
            self._segments = [(start, end) for start, end in speech.tolist()]
            segment_starts, segment_ends = speech.T
            min_starts = np.minimum.accumulate(phones.starts[::-1])[::-1]
            self._segment_start_indices = np.searchsorted(segment_ends, min_starts, "right")
            self._segment_end_indices = np.searchsorted(segment_starts, max_ends, "left")

    def send_chunk(self, writer: SessionWriter, stream: str, step: int) -> None:
        start, end = self._boundaries[step : step + 2]
        phones, segments = self._phones, self._segments
        if segments and end > start:
            segments = segments[
                self._segment_start_indices[start] : self._segment_end_indices[end - 1]
            ]
        elif segments:
            segments = []
        log_likelihoods = phones.log_likelihoods
        writer.send_phones(
            stream,
            map(phones.alphabet.__getitem__, phones.ids[start:end].tolist()),
            phones.starts[start:end].tolist(),
            phones.ends[start:end].tolist(),
            None if log_likelihoods is None else log_likelihoods[start:end].tolist(),
            speech=segments,
            until=self._watermarks.item(step),
        )


class _EmbeddingChunks:
    """One stream's embeddings, divided at `watermarks`."""

    def __init__(self, embeddings: Embeddings, watermarks: Float64Array) -> None:
        self._boundaries = _find_chunk_boundaries(embeddings.ends, watermarks)
        self._embeddings, self._watermarks = embeddings, watermarks

    def send_chunk(self, writer: SessionWriter, stream: str, step: int) -> None:
        part = self._embeddings.select(slice(*self._boundaries[step : step + 2]))
        writer.send_embeddings(
            stream,
            part.vectors.tolist(),
            part.starts.tolist(),
            part.ends.tolist(),
            part.speech_seconds.tolist(),
            until=self._watermarks.item(step),
        )


def _find_chunk_boundaries(sorted_ends: Float64Array, watermarks: Float64Array) -> list[int]:
    end_indices = np.searchsorted(sorted_ends, watermarks + _ROUNDING_TOLERANCE_SECONDS, "right")
    return [0, *end_indices.tolist()]


def _compute_end_time(streams: Iterable[Phones | Embeddings], max_seconds: float | None) -> float:
    end = max([float(stream.ends.max()) for stream in streams], default=0.0)
    return end if max_seconds is None else min(end, max_seconds)


def create_word_playbacks(
    calls: Mapping[str, Call], utterances: Sequence[tuple[str, Utterance]], step_seconds: float
) -> dict[str, CallPlayback]:
    """Return a playback for each call id in `utterances`, with its phones if `calls` has any."""
    by_call: dict[str, list[Utterance]] = {}
    for call_id, utterance in utterances:
        by_call.setdefault(call_id, []).append(utterance)
    return {
        call_id: CallPlayback(
            calls.get(call_id, EMPTY_CALL), by_call[call_id], step_seconds=step_seconds
        )
        for call_id in by_call
    }
