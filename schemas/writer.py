"""Builds one session's messages and numbers its chunks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec import UNSET

from phonoprint.schemas.messages import (
    Claim,
    EmbeddingChunk,
    End,
    Input,
    Open,
    PhoneChunk,
    Utterance,
    WordChunk,
)


class SessionWriter:
    """Passes each message of one session to `send`, starting with `open_message`."""

    def __init__(self, open_message: Open, send: Callable[[Input], None]) -> None:
        self.id = open_message.session
        self._send = send
        self._phone_chunk_counts: Counter[str] = Counter()
        self._embedding_chunk_counts: Counter[str] = Counter()
        self._word_chunk_count = 0
        self._latest_seconds = 0.0  # the latest time of any speech that was sent
        send(open_message)

    def claim(self, speaker: str) -> None:
        """Send the caller's claimed identity, as of the end of the speech sent so far."""
        self._send(Claim(session=self.id, claim=speaker, at=self._latest_seconds or UNSET))

    def send_phones(
        self,
        stream: str,
        labels: Iterable[str],
        starts: Iterable[float],
        ends: Iterable[float],
        log_likelihoods: Iterable[float] | None = None,
        *,
        speech: Iterable[tuple[float, float]] | None = None,
        until: float = 0.0,
    ) -> None:
        """Send the next phones of `stream`, as columns of equal length. Times are in seconds.

        `speech` lists the speech segments; None means that all phones are speech. `until` declares
        that every phone that ends by that time has been sent.
        """
        self._send_stream_chunk(
            PhoneChunk(
                session=self.id,
                stream=stream,
                seq=self._phone_chunk_counts[stream],
                labels=list(labels),
                starts=list(starts),
                ends=list(ends),
                log_likelihoods=None if log_likelihoods is None else list(log_likelihoods),
                speech=None if speech is None else list(speech),
                until=until,
            )
        )
        self._phone_chunk_counts[stream] += 1

    def send_embeddings(
        self,
        stream: str,
        vectors: Iterable[Iterable[float]],
        starts: Iterable[float],
        ends: Iterable[float],
        speech_seconds: Iterable[float] | None = None,
        *,
        until: float = 0.0,
    ) -> None:
        """Send the next speaker embeddings of `stream`, each with its window in seconds.

        `speech_seconds` defaults to the windows' durations. `until` declares that every vector
        that ends by that time has been sent.
        """
        self._send_stream_chunk(
            EmbeddingChunk(
                session=self.id,
                stream=stream,
                seq=self._embedding_chunk_counts[stream],
                vectors=[list(map(float, vector)) for vector in vectors],
                starts=list(starts),
                ends=list(ends),
                speech_seconds=None if speech_seconds is None else list(speech_seconds),
                until=until,
            )
        )
        self._embedding_chunk_counts[stream] += 1

    def send_words(self, utterances: Iterable[Utterance]) -> None:
        """Send the word recognizer's next final results."""
        self._send(
            WordChunk(session=self.id, seq=self._word_chunk_count, utterances=list(utterances))
        )
        self._word_chunk_count += 1

    def send_recognition(
        self,
        stream: str,
        labels: Iterable[str],
        starts: Iterable[float],
        ends: Iterable[float],
        log_likelihoods: Iterable[float] | None = None,
        *,
        speech: Iterable[tuple[float, float]] | None = None,
        until: float = 0.0,
        utterances: Sequence[Utterance] = (),
    ) -> None:
        """Send the recognizer output for one audio segment: its phones, then any `utterances`.

        The phone chunk is sent even if it is empty, because it advances the stream to `until`.
        """
        self.send_phones(stream, labels, starts, ends, log_likelihoods, speech=speech, until=until)
        if utterances:
            self.send_words(utterances)

    def end(self) -> None:
        """End the session, declaring how many chunks were sent."""
        self._send(
            End(
                session=self.id,
                phone_chunks=dict(self._phone_chunk_counts),
                word_chunks=self._word_chunk_count,
                embedding_chunks=dict(self._embedding_chunk_counts) or UNSET,
            )
        )

    def _send_stream_chunk(self, chunk: PhoneChunk | EmbeddingChunk) -> None:
        self._send(chunk)
        self._latest_seconds = max(self._latest_seconds, chunk.until, *chunk.ends[-1:])
