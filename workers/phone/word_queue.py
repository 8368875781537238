"""A session's utterances that wait for their phones, and the evidence that is built from them."""

from collections.abc import Iterator
from typing import NamedTuple

from phonoprint.data.phone_array import PhoneArray, compute_utterance_span
from phonoprint.model import Model
from phonoprint.schemas.evidence import SessionContext, WordEvidence
from phonoprint.schemas.messages import Utterance
from phonoprint.workers.phone.chunks import compute_digest
from phonoprint.workers.phone.rows import OpenRow, UtteranceDigest, WordWait

_MAX_RECENT_UTTERANCES = 32


class ReadyUtterance(NamedTuple):
    """An utterance with the phones that it is scored on."""

    utterance_index: int
    utterance: Utterance
    phones: PhoneArray
    origin_frame: int

    def build_evidence(self, model: Model, context: SessionContext) -> WordEvidence:
        """Compute the confidence features of the words."""
        measured = model.confidence.measure_words(self.utterance, self.phones, self.origin_frame)
        return WordEvidence(
            context=context,
            index=self.utterance_index,
            utterance=self.utterance,
            features=measured.features.tobytes(),
            evidence=measured.evidence,
            phones=measured.phones,
            phone_confidences=measured.phone_confidences,
        )


class WordQueue:
    """Utterances in order. Each waits until the watermark passes it, or for `word_timeout`."""

    __slots__ = ("next_index", "pending", "recent", "timed_out_count", "wait")

    def __init__(self, row: OpenRow) -> None:
        self.pending = row.input.pending_utterances
        self.recent = row.input.recent_utterances
        self.next_index = row.progress.next_utterance_index  # of the first pending utterance
        self.wait = row.progress.word_wait
        self.timed_out_count = row.progress.timed_out_utterance_count  # lower indices do not wait

    def add_utterance(self, utterance: Utterance) -> None:
        """Append `utterance`, unless it equals a recent one."""
        digest = UtteranceDigest(utterance.start, compute_digest(utterance))
        if digest not in self.recent:
            self.recent = [*self.recent[1 - _MAX_RECENT_UTTERANCES :], digest]
            self.pending.append(utterance)

    def pop_ready_utterances(self, watermark_frame: int) -> Iterator[tuple[int, Utterance]]:
        """Yield the index and value of each ready utterance, and remove it on resumption."""
        while self.pending:
            utterance = self.pending[0]
            is_timed_out = self.next_index < self.timed_out_count
            if compute_utterance_span(utterance).end_frame > watermark_frame and not is_timed_out:
                return
            yield self.next_index, utterance
            del self.pending[0]
            self.next_index += 1

    def process_timeout(self, now: float, timeout_seconds: float) -> bool:
        """Make the utterances that waited `timeout_seconds` ready; return whether any did."""
        if not self.pending:
            self.wait = None
        elif self.wait is None or self.wait.end_index <= self.next_index:
            self.wait = WordWait(end_index=self.next_index + len(self.pending), since=now)
        elif now - self.wait.since >= timeout_seconds:
            self.timed_out_count = self.wait.end_index
            return True
        return False
