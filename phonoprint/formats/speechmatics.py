"""Speechmatics' `json-v2` transcripts and its real-time `AddTranscript` messages.

Speakers start at `S1`, and `UU` means unknown. Channels have the labels of the job's settings.
Punctuation is dropped, and an entity is read in its spoken form.
"""

import msgspec

from phonoprint.formats.documents import Document, DocumentDecoder, create_recognizer_error
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments

_EVENT_NAMES = frozenset(
    {"RecognitionStarted", "AudioAdded", "ChannelAudioAdded", "AddPartialTranscript", "Info"}
    | {"EndOfUtterance", "EndOfTranscript", "AudioEventStarted", "AudioEventEnded", "Warning"}
    | {"AddTranslation", "AddPartialTranslation", "SpeakersResult", "LanguageInfo"}
)


class _Alternative(msgspec.Struct, gc=False):
    content: str
    confidence: float | None = None
    speaker: str | None = None


class _Result(msgspec.Struct, gc=False):
    start_time: float
    end_time: float
    type: str = "word"
    channel: str | None = None
    alternatives: list[_Alternative] = []
    spoken_form: list[_Result] = []


class _Job(msgspec.Struct, gc=False):
    id: str | None = None
    status: str | None = None
    errors: list[dict[str, str]] = []


class _Message(Document, gc=False):
    message: str | None = None
    results: list[_Result] | None = None
    channel: str | None = None
    job: _Job | None = None
    type: str | None = None
    reason: str | None = None

    @property
    def recording_id(self) -> str | None:
        return self.job.id if self.job else None


_DECODER = DocumentDecoder(_Message, "Speechmatics")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Speechmatics documents."""
    return _DECODER.decode_segments(data, options, _convert_document)


def _convert_document(message: _Message, options: Options) -> list[Segment]:
    if message.message == "Error":
        raise create_recognizer_error(options, message.type, message.code, message.reason)
    if message.message in _EVENT_NAMES:
        return []
    if message.results is None:
        if (job := message.job) and job.status:
            if job.status in ("running", "done"):
                raise options.create_error("is a job's status; save the job's json-v2 transcript")
            reasons = [error.get("message") for error in job.errors]
            raise create_recognizer_error(options, job.status, *reasons[:3])
        raise _DECODER.create_format_error(options, "it has no `results` or known `message`")
    channels: dict[str | None, list[Token]] = {}
    for result in message.results:
        for part in result.spoken_form or [result]:
            if (
                part.type.strip().lower() not in ("punctuation", "speaker_change")
                and part.alternatives
            ):
                best = part.alternatives[0]
                speaker = best.speaker or next((item.speaker for item in result.alternatives), None)
                token = Token(
                    best.content, part.start_time, part.end_time, best.confidence, speaker
                )
                channels.setdefault(result.channel or message.channel, []).append(token)
    return [
        segment
        for channel, tokens in channels.items()
        for segment in build_word_segments(tokens, options, channel=channel)
    ]
