"""Orders, deduplicates and numbers one stream of a call, by call time and content.

External messages have no sequence numbers. The state has a bounded size for a call of any length.
The structs are stored by position: only append fields.
"""

from bisect import bisect_left, bisect_right, insort
from math import inf
from operator import attrgetter
from typing import Self
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from phonoprint.data.call import Phones
from phonoprint.formats.clock import Span, compute_word_checksums
from phonoprint.formats.segments import EmbeddingWindow
from phonoprint.schemas import limits
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import PhoneChunk, Utterance, WordChunk

JOIN_TOLERANCE_SECONDS = 0.015  # some recognizers' phones end a frame before the next starts
MAX_REVISION_SECONDS = 5.0  # a recognizer with a sliding window may revise this much
_INITIAL_CHECKSUMS, _MAX_CHECKSUMS = 4, 12
_MAX_GAPS, _MAX_SPANS, _RECENT_WORDS = 32, 128, 128
_MAX_INTERVALS_WHEN_CLOSED = 4
_MAX_BUFFERED_ITEMS = 512
_get_start, _get_end = attrgetter("start"), attrgetter("end")


class OtherCallError(InvalidMessageError):
    """The phones or vectors conflict with those that the session received for the same times."""

    def __init__(self, evidence_name: str = "phones") -> None:
        super().__init__(
            f"different {evidence_name} arrived earlier for the same time: the session id belongs "
            "to another call, or times restart in each message and need an offset"
        )


class PhoneChecksum(Struct, array_like=True, gc=False):
    """The start time of one sent phone, and the CRC-32 of its label."""

    start: float
    label_crc: int


class PhoneSegment(Struct, array_like=True, gc=False):
    """The phones of one message, as columns."""

    labels: list[str]
    starts: list[float]
    ends: list[float]
    log_likelihoods: list[float] | None

    @classmethod
    def from_phones(cls, phones: Phones, offset_seconds: float = 0.0) -> Self:
        """Convert `phones`, adding `offset_seconds` to each time."""
        starts, ends, scores = phones.starts, phones.ends, phones.log_likelihoods
        if offset_seconds:
            starts, ends = (starts + offset_seconds).round(7), (ends + offset_seconds).round(7)
        log_likelihoods = None if scores is None else scores.tolist()
        return cls(phones.labels, starts.tolist(), ends.tolist(), log_likelihoods)

    def slice_phones(self, start_index: int, end_index: int | None = None) -> PhoneSegment:
        """Return the phones from `start_index` up to, but excluding, `end_index`."""
        rows = slice(start_index, end_index)
        log_likelihoods = self.log_likelihoods and self.log_likelihoods[rows]
        return PhoneSegment(self.labels[rows], self.starts[rows], self.ends[rows], log_likelihoods)

    def split_into_chunks(self) -> list[PhoneSegment]:
        """Return consecutive parts of at most `MAX_PHONES_PER_CHUNK` phones."""
        count, max_count = len(self.labels), limits.MAX_PHONES_PER_CHUNK
        if count <= max_count:
            return [self]
        return [self.slice_phones(i, i + max_count) for i in range(0, count, max_count)]

    def has_phone(self, checksum: PhoneChecksum) -> bool:
        """Return whether a phone has the label of `checksum` and starts within 1 ms of it."""
        start_index = bisect_left(self.starts, checksum.start - 1e-3)
        labels = self.labels[start_index : bisect_right(self.starts, checksum.start + 1e-3)]
        return any(crc32(label.encode()) == checksum.label_crc for label in labels)


class BufferedItem(Struct, array_like=True, gc=False):
    """A segment or an utterance that waits for earlier input until `deadline` (partition clock)."""

    start: float
    deadline: float
    token_count: int
    segment: PhoneSegment | None = None
    utterance: Utterance | None = None
    required_frame: int = 0  # the phones up to this frame are evidence for the utterance
    deadline_with_phones: float = 0.0  # the deadline once those phones have been sent
    embedding: EmbeddingWindow | None = None  # `start` is then its end, by which vectors are sorted

    def limit_deadline(self, deadline: float) -> None:
        """Move the deadline to `deadline` if that is earlier."""
        self.deadline = min(self.deadline, deadline)


class StreamDeduplicator(Struct, array_like=True, gc=False):
    """The state that all kinds of stream share."""

    chunk_count: int = 0
    buffer: list[BufferedItem] = []  # sorted by `start`
    channel: str | None = None
    speaker: str | None = None

    def record_voice(self, channel: str | None, speaker: str | None) -> None:
        """Record the first `channel` and the first `speaker` that the stream's messages name."""
        self.channel, self.speaker = self.channel or channel, self.speaker or speaker

    def buffer_item(self, item: BufferedItem, *, is_over_limit: bool) -> None:
        """Buffer `item`. It expires at once if the partition `is_over_limit` of buffered tokens."""
        insort(self.buffer, item, key=_get_start)
        if is_over_limit:
            item.limit_deadline(0.0)
        elif len(self.buffer) > _MAX_BUFFERED_ITEMS:
            self.buffer[0].limit_deadline(0.0)

    def count_expired_items(self, now: float) -> int:
        """Return the number of buffered items up to the last one whose deadline has passed."""
        count = len(self.buffer)
        while count and self.buffer[count - 1].deadline > now:
            count -= 1
        return count

    def remove_items(self, count: int) -> int:
        """Remove the first `count` buffered items, and return their token count."""
        token_count = sum([item.token_count for item in self.buffer[:count]])
        del self.buffer[:count]
        return token_count

    def compact_state(self) -> None:
        """Keep only the state that distinguishes a late duplicate from another call."""


class PhoneDeduplicator(StreamDeduplicator, array_like=True, gc=False):
    """One phone stream."""

    sent_until: float = 0.0  # end time of the last chunk
    gaps: list[Span] = []
    # One phone from each of the first and the latest chunks. Another call under the same id must
    # match the latest before it can add phones.
    checksums: list[PhoneChecksum] = []

    def is_after_gap(self, start: float) -> bool:
        """Return whether phones are missing between the sent phones and `start`."""
        return start - self.sent_until > JOIN_TOLERANCE_SECONDS

    def is_contiguous(self, segment: PhoneSegment) -> bool:
        """Return whether `segment` extends the sent phones with no gap and no overlap."""
        is_joined = abs(segment.starts[0] - self.sent_until) <= JOIN_TOLERANCE_SECONDS
        return is_joined and segment.ends[-1] > self.sent_until

    def remove_duplicates(self, segment: PhoneSegment) -> PhoneSegment | None:
        """Return the part of `segment` after the sent phones, or None if there is none.

        Raise `OtherCallError` if the remainder differs from the sent phones, and
        `InvalidMessageError` if `segment` fills a gap that was skipped.
        """
        starts, sent_until = segment.starts, self.sent_until
        midpoints = [(start + end) / 2 for start, end in zip(starts, segment.ends, strict=True)]
        first_new_index = next((i for i, time in enumerate(midpoints) if time > sent_until), None)
        if first_new_index is None or sent_until - starts[0] > MAX_REVISION_SECONDS:
            matches = [
                segment.has_phone(checksum)
                for checksum in self.checksums
                if starts[0] <= checksum.start < midpoints[-1]
            ]
            if 2 * sum(matches) < len(matches):
                raise OtherCallError
        if first_new_index is not None:
            return segment.slice_phones(first_new_index)
        for gap in self.gaps:
            if bisect_right(midpoints, gap.start) < bisect_left(midpoints, gap.end):
                raise InvalidMessageError(
                    "the phones arrived after later ones were sent (reorder_seconds)"
                )
        return None

    def create_chunk(self, session_id: str, stream: str, segment: PhoneSegment) -> PhoneChunk:
        """Return `segment` as the stream's next chunk, and record it as sent."""
        starts, checksums = segment.starts, self.checksums
        chunk = PhoneChunk(
            session=session_id,
            stream=stream,
            seq=self.chunk_count,
            labels=segment.labels,
            starts=starts,
            ends=segment.ends,
            log_likelihoods=segment.log_likelihoods,
        )
        if self.is_after_gap(starts[0]):
            self.gaps = [*self.gaps[1 - _MAX_GAPS :], Span(self.sent_until, starts[0])]
        middle = len(starts) // 2
        checksums.append(PhoneChecksum(starts[middle], crc32(segment.labels[middle].encode())))
        if len(checksums) > _MAX_CHECKSUMS:
            del checksums[_INITIAL_CHECKSUMS]
        self.sent_until = max(segment.ends)
        self.chunk_count += 1
        return chunk

    def compact_state(self) -> None:
        del self.checksums[_INITIAL_CHECKSUMS:]
        del self.gaps[:-_MAX_INTERVALS_WHEN_CLOSED]


class WordDeduplicator(StreamDeduplicator, array_like=True, gc=False):
    """The word stream."""

    spans: list[Span] = []  # of the accepted utterances; sorted and disjoint
    recent_checksums: list[int] = []  # of the latest words
    recent_after: float = -1.0  # every word that starts after this time is in `recent_checksums`

    def remove_duplicates(self, utterance: Utterance) -> Utterance | None:
        """Return `utterance` without the words that were accepted before, or None if all were.

        Raise `InvalidMessageError` if most of its words conflict with accepted words.
        """
        words = utterance.words
        if not self.spans or self.spans[-1].end <= words[0].start < words[0].end:
            return utterance
        new_words, conflict_count, recent_checksums = [], 0, set(self.recent_checksums)
        for word, checksum in zip(words, compute_word_checksums(words), strict=True):
            if checksum in recent_checksums:
                continue
            if not self._is_covered((word.start + word.end) / 2):
                new_words.append(word)
            elif word.start > self.recent_after:
                conflict_count += 1
        if 2 * conflict_count > len(words):
            raise InvalidMessageError(
                "different words arrived earlier for the same time: a final result was revised, "
                "or the session id belongs to another call"
            )
        if len(new_words) + conflict_count == len(words):
            return utterance  # it overlaps an adjacent utterance, but has no duplicate word
        if not new_words:
            return None
        start = new_words[0].start
        end = max(utterance.end, start)
        return replace(utterance, start=start, end=end, words=tuple(new_words), alternatives=())

    def record_utterance(self, utterance: Utterance) -> None:
        """Record the words of `utterance` as accepted."""
        words, spans = utterance.words, self.spans
        start, end = min([word.start for word in words]), max([word.end for word in words])
        start_index = end_index = bisect_left(spans, start, key=_get_end)
        while end_index < len(spans) and spans[end_index].start <= end:
            start, end = min(start, spans[end_index].start), max(end, spans[end_index].end)
            end_index += 1
        spans[start_index:end_index] = [Span(start, end)]
        self._merge_oldest_spans(_MAX_SPANS)
        last_words = words[-_RECENT_WORDS:]
        self.recent_checksums += compute_word_checksums(last_words)
        if len(words) > _RECENT_WORDS or len(self.recent_checksums) > 2 * _RECENT_WORDS:
            self.recent_checksums = self.recent_checksums[-_RECENT_WORDS:]
            later_ends = [span.end for span in spans if span.start > end]
            self.recent_after = max(self.recent_after, last_words[0].start, *later_ends)

    def update_deadlines(self, watermark_frame: int) -> None:
        """Shorten the wait of the utterances whose phones end by `watermark_frame`."""
        for item in self.buffer:
            if item.required_frame <= watermark_frame:
                item.limit_deadline(item.deadline_with_phones)

    def create_chunks(self, session_id: str, item_count: int) -> list[WordChunk]:
        """Return the first `item_count` buffered utterances as the stream's next chunks."""
        chunks: list[WordChunk] = []
        word_count = 0
        for item in self.buffer[:item_count]:
            word_count += item.token_count
            is_full = chunks and len(chunks[-1].utterances) == limits.MAX_UTTERANCES_PER_CHUNK
            if not chunks or is_full or word_count > limits.MAX_WORDS_PER_UTTERANCE:
                chunks.append(WordChunk(session=session_id, seq=self.chunk_count, utterances=[]))
                self.chunk_count, word_count = self.chunk_count + 1, item.token_count
            if item.utterance:
                chunks[-1].utterances.append(item.utterance)
        return chunks

    def compact_state(self) -> None:
        self._merge_oldest_spans(_MAX_INTERVALS_WHEN_CLOSED)
        self.recent_checksums, self.recent_after = [], inf

    def _is_covered(self, time: float) -> bool:
        next_index = bisect_right(self.spans, time, key=_get_start)
        return next_index > 0 and time <= self.spans[next_index - 1].end

    def _merge_oldest_spans(self, max_count: int) -> None:
        if (excess := len(self.spans) - max_count) > 0:
            self.spans[: excess + 1] = [Span(self.spans[0].start, self.spans[excess].end)]
