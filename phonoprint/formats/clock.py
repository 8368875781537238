"""Maps a word recognizer's times to call time when its clock restarts.

After a reconnect or a vendor's stream limit, times count from 0 again. Files and the bridge both
use `RecognizerClock` to distinguish that from a redelivered, revised or reordered result.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple
from zlib import crc32

from msgspec import Struct, msgpack
from msgspec.structs import replace

from phonoprint.formats.segments import Options, Segment
from phonoprint.schemas.limits import MAX_TIME_SECONDS
from phonoprint.schemas.messages import Utterance, Word

log = logging.getLogger(__name__)

MAX_REORDER_SECONDS = 15.0  # of call time; a larger step back is not a reordered result
_MAX_FILE_REORDER_SECONDS = 3.0  # the same for one speaker in a file, which preserves order
_JOIN_TOLERANCE_SECONDS = 0.05
_REVISION_TOLERANCE_SECONDS = 0.25
_MAX_FIRST_WORD_SECONDS = 30.0  # a new stream's first word starts by this time...
_MAX_OVERLAPPING_FIRST_WORD_SECONDS = 5.0  # ...or by this one, if it overlaps the latest result
_MIN_RECONNECT_SECONDS = 3.0  # between the arrivals of two streams' results
_ARRIVAL_TOLERANCE_SECONDS = 1.5
_INITIAL_SPANS, _INITIAL_CHECKSUMS, _LATEST_WORDS = 16, 96, 32
_MAX_CHECKSUMS_PER_STREAM, _MAX_CHECKSUMS, _MAX_STREAMS = 192, 768, 64
_encode_words = msgpack.Encoder().encode

type Relation = Literal["new", "duplicate", "revision", "restart"]


class ResultLocation(NamedTuple):
    """How a result relates to the earlier ones, and the seconds to add to its times."""

    relation: Relation
    offset: float


class Span(Struct, array_like=True, gc=False):
    """An interval of time, in seconds."""

    start: float
    end: float


class _Stream(Struct, array_like=True, gc=False):
    """The results between two restarts. It is stored by position: only append fields."""

    offset: float = 0.0
    checksums: list[int] = []  # of the first and the latest utterances


class RecognizerClock(Struct, array_like=True, gc=False):
    """The clock of one channel. It has a bounded size, and is stored by position.

    Times are the recognizer's, in the current stream, unless they are named otherwise.
    """

    streams: list[_Stream] = []  # the current one is last
    latest: Span | None = None  # the words of the result that ends last
    end: float = 0.0  # includes the silence that the recognizer reports after those words
    latest_word_checksums: list[int] = []
    initial_spans: list[Span] = []
    max_restart_time: float = MAX_TIME_SECONDS  # from this time, checksums may have been evicted
    last_arrival_time: float = 0.0
    origin_time: float | None = None  # the arrival time that corresponds to call time 0

    def locate_result(
        self,
        utterances: Sequence[Utterance],
        arrival_time: float = 0.0,
        reorder_seconds: float = MAX_REORDER_SECONDS,
        *,
        may_overlap: bool = False,
        delay_seconds: float = 0.0,
    ) -> ResultLocation:
        """Record one final result, whose `utterances` all have words, and return its location.

        `arrival_time` is in seconds of real time, and is constant for a file. A result may precede
        the latest one by `reorder_seconds`, and the transport may delay it by `delay_seconds` more.
        It `may_overlap` others if it is another speaker's.
        """
        words = [word for utterance in utterances for word in utterance.words]
        span = compute_span(words)
        checksums = [crc32(_encode_words(utterance.words)) for utterance in utterances]
        self.streams = self.streams or [_Stream()]
        known = self._find_stream(checksums)
        if known:
            checksums = [checksum for checksum in checksums if checksum not in known.checksums]
            if not checksums or known is not self.streams[-1]:
                return ResultLocation("duplicate" if not checksums else "new", known.offset)
        relation: Relation = "new"
        if self.latest and span.start < self.latest.end - _JOIN_TOLERANCE_SECONDS:
            elapsed_seconds = arrival_time - self.last_arrival_time - delay_seconds
            reorder_seconds += delay_seconds
            if not may_overlap and self._is_revision(words, span, self.latest):
                relation = "revision"
            elif span.start >= self.max_restart_time:
                if span.end < self.latest.start - reorder_seconds:
                    return ResultLocation("new", self.streams[-1].offset)  # evicts no checksum
            elif not known:
                is_after_step = self.latest.start - span.end > reorder_seconds
                if (is_after_step and span.start <= self.end / 2) or (
                    not may_overlap and self._is_restart(span, self.latest, elapsed_seconds)
                ):
                    relation = "restart"
                    self._start_stream(span, arrival_time)
        self._record_result(words, span, checksums, arrival_time)
        self.end = max(self.end, span.end, utterances[-1].end)
        return ResultLocation(relation, self.streams[-1].offset)

    def list_offsets(self) -> list[float]:
        """Return the offset of each stream that is still stored."""
        return [stream.offset for stream in self.streams] or [0.0]

    def compact_state(self) -> RecognizerClock:
        """Return a clock that has only the offsets, for a call that has ended."""
        return RecognizerClock([_Stream(offset) for offset in self.list_offsets()])

    def _find_stream(self, checksums: list[int]) -> _Stream | None:
        """Return the latest stream that has one of the utterances with `checksums`."""
        for stream in reversed(self.streams):
            if not set(checksums).isdisjoint(stream.checksums):
                return stream
        return None

    def _is_revision(self, words: list[Word], span: Span, latest: Span) -> bool:
        """Return whether `words` transcribe the audio of the latest result again."""
        if max(abs(span.start - latest.start), abs(span.end - latest.end)) < min(
            _REVISION_TOLERANCE_SECONDS, latest.end - latest.start
        ):
            return True
        earlier = compute_word_checksums([word for word in words if word.start < latest.end])
        match_count = len(set(earlier).intersection(self.latest_word_checksums))
        return match_count >= 3 or 2 * match_count > len(earlier)

    def _is_restart(self, span: Span, latest: Span, elapsed_seconds: float) -> bool:
        """Return whether `span` conflicts with an earlier result, or is too late for a reorder."""
        if _is_overlapping(span, latest):
            return span.start <= _MAX_OVERLAPPING_FIRST_WORD_SECONDS
        if span.start >= latest.start or span.start > max(_MAX_FIRST_WORD_SECONDS, self.end / 2):
            return False
        if elapsed_seconds >= max(span.end - _ARRIVAL_TOLERANCE_SECONDS, _MIN_RECONNECT_SECONDS):
            return True
        return any(_is_overlapping(span, earlier) for earlier in self.initial_spans)

    def _start_stream(self, span: Span, arrival_time: float) -> None:
        """Start a stream after the current one, later if `arrival_time` shows a longer gap."""
        origin_time = arrival_time if self.origin_time is None else self.origin_time
        offset = max(self.streams[-1].offset + self.end, arrival_time - origin_time - span.end)
        self.streams = [*self.streams[1 - _MAX_STREAMS :], _Stream(round(offset, 7))]
        while sum(len(stream.checksums) for stream in self.streams) > _MAX_CHECKSUMS:
            del self.streams[0]
        self.latest, self.end, self.max_restart_time = None, 0.0, MAX_TIME_SECONDS
        self.latest_word_checksums, self.initial_spans = [], []

    def _record_result(
        self, words: list[Word], span: Span, checksums: list[int], arrival_time: float
    ) -> None:
        stream = self.streams[-1]
        if len(stream.checksums) + len(checksums) > _INITIAL_CHECKSUMS:
            self.max_restart_time = min(self.max_restart_time, span.start)
        stream.checksums += checksums
        del stream.checksums[_INITIAL_CHECKSUMS : _INITIAL_CHECKSUMS - _MAX_CHECKSUMS_PER_STREAM]
        if len(self.initial_spans) < _INITIAL_SPANS:
            self.initial_spans.append(span)
        if self.latest is None or span.end >= self.latest.end:
            self.latest = span
            self.latest_word_checksums = compute_word_checksums(words[-_LATEST_WORDS:])
        origin_time = arrival_time - stream.offset - span.end
        if self.origin_time is None or origin_time < self.origin_time:
            self.origin_time = origin_time  # the result with the lowest latency determines it
        self.last_arrival_time = arrival_time


def compute_span(words: Sequence[Word]) -> Span:
    """Return the interval that contains all `words`, of which there is at least one."""
    return Span(min([word.start for word in words]), max([word.end for word in words]))


def compute_word_checksums(words: Sequence[Word]) -> list[int]:
    """Return the CRC-32 of each word's text, seeded with its start time in milliseconds."""
    return [crc32(word.word.encode(), int(word.start * 1000 + 0.5) & 0xFFFFFFFF) for word in words]


def shift_utterance(utterance: Utterance, seconds: float) -> Utterance:
    """Return `utterance` with `seconds` added to all of its times."""
    if not seconds:
        return utterance
    words = tuple(
        replace(word, start=round(word.start + seconds, 7), end=round(word.end + seconds, 7))
        for word in utterance.words
    )
    start, end = round(utterance.start + seconds, 7), round(utterance.end + seconds, 7)
    return replace(utterance, start=start, end=end, words=words)


def _is_overlapping(first: Span, second: Span) -> bool:
    """Return whether the spans share over half of the shorter one."""
    shared_seconds = min(first.end, second.end) - max(first.start, second.start)
    return 2 * shared_seconds > min(first.end - first.start, second.end - second.start) > 0


def join_streams(results: Iterable[Sequence[Segment]], options: Options) -> list[Segment]:
    """Return the segments of `results`, which are in order of arrival, on the call's clock.

    A repeated result counts once, and a revised one replaces the words that it covers.
    """
    timelines: dict[str | None, _Timeline] = {}
    joined: list[list[Segment]] = []
    for result in results:
        for channel in dict.fromkeys(segment.channel for segment in result):
            if channel not in timelines:
                timelines[channel] = _Timeline(options)
            segments = [segment for segment in result if segment.channel == channel]
            joined.append(timelines[channel].add_result(segments))
    unique_segments = {
        (segment.channel, segment.speaker, *segment.utterances): segment
        for segments in joined
        for segment in segments
    }
    return list(unique_segments.values())


class _Timeline:
    """The results of one channel in one file."""

    def __init__(self, options: Options) -> None:
        self._options, self._clock = options, RecognizerClock()
        self._previous: list[Segment] = []
        self._speakers: set[str] = set()
        self._restart_time: float | None = None

    def add_result(self, segments: list[Segment]) -> list[Segment]:
        """Return `segments` in call time, as a list that a later revision modifies in place."""
        utterances = [item for segment in segments for item in segment.utterances if item.words]
        if not utterances:
            return segments
        speakers = {segment.speaker for segment in segments if segment.speaker}
        previous_speakers = {segment.speaker for segment in self._previous if segment.speaker}
        may_overlap = bool(speakers and previous_speakers and speakers != previous_speakers)
        reorder_seconds = MAX_REORDER_SECONDS if may_overlap else _MAX_FILE_REORDER_SECONDS
        relation, offset = self._clock.locate_result(
            utterances, reorder_seconds=reorder_seconds, may_overlap=may_overlap
        )
        if relation == "duplicate" or (relation == "revision" and segments[0].is_reformatted):
            return []
        self._speakers |= speakers
        if relation == "restart" and self._restart_time is None:
            self._restart_time = offset
            message = "%s: the recognizer's clock restarts after %g s; later times are shifted"
            if self._options.is_whole_file and not self._options.is_probe:
                log.warning(message, self._options.source, offset)
        if self._restart_time is not None and len(self._speakers) > 1:
            raise self._options.create_error(
                f"the recognizer's clock restarts after {self._restart_time:g} s, and each stream "
                "assigns its own speaker labels; save one stream per file"
            )
        if offset:
            segments = [self._shift_segment(segment, offset) for segment in segments]
        if relation == "revision":
            words = [word for part in segments for item in part.utterances for word in item.words]
            self._previous[:] = _remove_words(self._previous, compute_span(words))
        self._previous = segments
        return segments

    def _shift_segment(self, segment: Segment, seconds: float) -> Segment:
        for utterance in segment.utterances:
            if max([utterance.end, *(w.end for w in utterance.words)]) + seconds > MAX_TIME_SECONDS:
                raise self._options.create_error(f"the times exceed {MAX_TIME_SECONDS:g} s")
        return replace(
            segment,
            utterances=[shift_utterance(utterance, seconds) for utterance in segment.utterances],
            embedding=segment.embedding and segment.embedding.shift_times(seconds),
        )


def _remove_words(segments: list[Segment], span: Span) -> list[Segment]:
    """Return `segments` without the words whose midpoint is in `span`."""
    remaining = []
    for segment in segments:
        utterances = []
        for item in segment.utterances:
            words = [w for w in item.words if not span.start <= (w.start + w.end) / 2 <= span.end]
            if words:
                utterances.append(replace(item, words=tuple(words)))
        if utterances:
            remaining.append(replace(segment, utterances=utterances))
    return remaining
