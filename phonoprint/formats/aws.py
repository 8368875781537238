"""Amazon Transcribe: batch transcripts, `TranscriptEvent` and Call Analytics' `UtteranceEvent`.

Channels are `ch_0` and `ch_1`, or `CUSTOMER` and `AGENT`. Speakers are `spk_0`... in batch and
`0`... in streams. Punctuation is dropped, and a result with `IsPartial` is interim.
"""

from bisect import bisect_right

import msgspec

from phonoprint.formats.documents import DocumentDecoder, create_recognizer_error
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, create_interval


class _Alternative(msgspec.Struct, gc=False):
    content: str
    confidence: float | None = None


class _Item(msgspec.Struct, gc=False):
    alternatives: list[_Alternative]
    type: str = "pronunciation"
    start_time: float | None = None
    end_time: float | None = None
    speaker_label: str | None = None
    channel_label: str | None = None


class _Channel(msgspec.Struct, gc=False):
    channel_label: str
    items: list[_Item]


class _ChannelLabels(msgspec.Struct, gc=False):
    channels: list[_Channel]


class _SpeakerTurn(msgspec.Struct, gc=False):
    start_time: float
    speaker_label: str


class _SpeakerLabels(msgspec.Struct, gc=False):
    segments: list[_SpeakerTurn] = []


class _BatchResults(msgspec.Struct, gc=False):
    items: list[_Item] | None = None
    channel_labels: _ChannelLabels | None = None
    speaker_labels: _SpeakerLabels | list[_SpeakerLabels] | None = None


class _StreamItem(msgspec.Struct, rename="pascal", gc=False):
    content: str
    type: str = "pronunciation"
    item_type: str | None = None  # the Chime SDK's name for `Type`
    start_time: float | None = None
    end_time: float | None = None
    begin_offset_millis: float | None = None
    end_offset_millis: float | None = None
    confidence: float | None = None
    speaker: str | None = None


class _StreamEvent(msgspec.Struct, rename="pascal", gc=False):
    """Any level of a streaming event: clients forward the event or a part of it."""

    transcript_event: _StreamEvent | None = None
    utterance_event: _StreamEvent | None = None
    transcript: _StreamEvent | list[_StreamEvent] | str | None = None
    results: list[_StreamEvent] | None = None
    alternatives: list[_StreamEvent] | None = None
    items: list[_StreamItem] | None = None
    is_partial: bool = False
    start_time: float | None = None
    end_time: float | None = None
    channel_id: str | None = None
    participant_role: str | None = None


class _Failure(msgspec.Struct, rename="pascal", gc=False):
    """An exception event, an SDK's error, or the status of a batch job."""

    code: str | None = None
    message: str | None = None
    transcription_job_status: str | None = None
    failure_reason: str | None = None


class _Document(_StreamEvent):
    batch: _BatchResults | None = msgspec.field(default=None, name="results")
    recording_id: str | None = msgspec.field(default=None, name="jobName")
    detail_type: str | None = msgspec.field(default=None, name="detail-type")  # the Chime SDK
    exception_type: str | None = msgspec.field(default=None, name="__type")
    message: str | None = None
    category_event: dict[str, object] | None = None
    transcription_job: _Failure | None = None
    error: _Failure | None = None
    bad_request_exception: _Failure | None = None
    conflict_exception: _Failure | None = None
    internal_failure_exception: _Failure | None = None
    limit_exceeded_exception: _Failure | None = None
    service_unavailable_exception: _Failure | None = None


_DECODER = DocumentDecoder(_Document, "Amazon Transcribe")
_FAILURE_FIELDS = {
    field.name: field.encode_name
    for field in msgspec.structs.fields(_Document)
    if field.name.endswith(("_exception", "error"))
}


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Amazon Transcribe documents."""
    return _DECODER.decode_segments(data, options, _convert_document)


def _convert_document(document: _Document, options: Options) -> list[Segment]:
    if document.batch:
        return _convert_batch(document.batch, options)
    event = document.transcript_event or document.utterance_event or document
    event = event.transcript if isinstance(event.transcript, _StreamEvent) else event
    results = event.transcript if isinstance(event.transcript, list) else event.results
    if results is None and event.alternatives is None and event.items is None:
        _validate_event(document, options)
        return []
    segments = []
    for result in [event] if results is None else results:
        best = result.alternatives[0] if result.alternatives else result
        if not result.is_partial:
            items = [item for item in best.items or () if _is_word(item.item_type or item.type)]
            tokens = list(map(_convert_item, items))
            interval = create_interval(result.start_time, result.end_time)
            channel = result.participant_role or result.channel_id
            segments += build_word_segments(tokens, options, interval, channel)
    return segments


def _validate_event(document: _Document, options: Options) -> None:
    """Raise `BadFile` unless `document`, which has no words, is a normal event."""
    for attribute, name in _FAILURE_FIELDS.items():
        if failure := getattr(document, attribute):
            raise create_recognizer_error(options, failure.code or name, failure.message)
    if document.exception_type or document.message:
        raise create_recognizer_error(options, document.exception_type, document.message)
    if job := document.transcription_job:
        if job.failure_reason:
            raise create_recognizer_error(options, job.transcription_job_status, job.failure_reason)
        raise options.create_error("is a job's status; save the file at its TranscriptFileUri")
    is_event = document.transcript_event or document.utterance_event or document.detail_type
    if not is_event and document.category_event is None:
        raise _DECODER.create_format_error(options, "it has no `results`, `Transcript` or `Items`")


def _is_word(item_type: str) -> bool:
    return item_type.lower() not in ("punctuation", "speaker-change")


def _convert_item(item: _StreamItem) -> Token:
    start, end = item.start_time, item.end_time
    if item.begin_offset_millis is not None and item.end_offset_millis is not None:
        start, end = item.begin_offset_millis / 1000, item.end_offset_millis / 1000
    return Token(item.content, start, end, item.confidence, item.speaker)


def _convert_batch(batch: _BatchResults, options: Options) -> list[Segment]:
    channels: dict[str | None, list[_Item]] = {}
    if batch.channel_labels:
        channels = {entry.channel_label: entry.items for entry in batch.channel_labels.channels}
    elif batch.items is None:
        raise _DECODER.create_format_error(options, "its `results` have no `items`")
    else:
        for item in batch.items:
            channels.setdefault(item.channel_label, []).append(item)
    # Older transcripts label speakers only in a separate list of speaker turns.
    labels = batch.speaker_labels
    turns = labels.segments if isinstance(labels, _SpeakerLabels) else []
    turns.sort(key=lambda turn: turn.start_time)
    turn_starts = [turn.start_time for turn in turns]
    segments = []
    for channel, items in channels.items():
        tokens = []
        for item in items:
            if _is_word(item.type) and item.alternatives:
                best, speaker, start = item.alternatives[0], item.speaker_label, item.start_time
                if speaker is None and (turn_count := bisect_right(turn_starts, start or 0)):
                    speaker = turns[turn_count - 1].speaker_label
                tokens.append(Token(best.content, start, item.end_time, best.confidence, speaker))
        segments += build_word_segments(tokens, options, channel=channel)
    return segments
