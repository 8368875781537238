"""Parses an external message into a session id, a claim and the caller's speech."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec.structs import replace

from phonoprint.errors import BadFile, BadInput
from phonoprint.formats import FORMATS, Format, Options, Segment
from phonoprint.formats.clock import shift_utterance
from phonoprint.formats.segments import EmbeddingWindow
from phonoprint.formats.text import quote_excerpt
from phonoprint.schemas import limits
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.schemas.messages import Utterance
from phonoprint.workers.bridge.config import (
    FROM_FORMAT,
    MAX_BODY_BYTES,
    NO_FORMAT,
    WILDCARD,
    BridgeConfig,
    InputConfig,
    is_selector,
)
from phonoprint.workers.bridge.deduplication import PhoneSegment
from phonoprint.workers.bridge.embeddings import VectorReader
from phonoprint.workers.bridge.selectors import (
    Envelope,
    Selector,
    compile_binding_key,
    compile_conditions,
    compile_selector,
    get_nested_value,
)

_MAX_EVENT_BYTES = 1024  # an end message up to this size need not be recognizer output
SymbolLoader = Callable[[str], Mapping[str, str]]  # path of a symbol table -> label by id
VoiceAttribute = Literal["channel", "speaker"]


class ParsedMessage(msgspec.Struct, gc=False):
    """The content of one message for one call."""

    session_id: str
    get_correlation_id: Callable[[], str | None]  # called only for a call's first message
    claim: str | None = None
    is_end: bool = False
    is_from_caller: bool = True  # another party's message only keeps the call open
    stream: str = ""  # empty for words
    phone_segments: Sequence[PhoneSegment] = ()
    utterances: Sequence[Utterance] = ()
    channel: str | None = None
    speaker: str | None = None
    embedding_stream: str = ""
    embeddings: Sequence[EmbeddingWindow] = ()
    has_offset: bool = False  # the `offset` setting has already converted the times to call time
    is_speaker_selected: bool = False  # the `speaker` setting selected the words by their label
    is_reformatted: bool = False  # the words may repeat the previous ones in another spelling

    @property
    def has_speech(self) -> bool:
        return bool(self.phone_segments or self.utterances or self.embeddings)


class BridgeParser:
    """The input parsers of one bridge. The constructor raises `BadInput` for invalid settings."""

    def __init__(self, config: BridgeConfig, load_symbols: SymbolLoader) -> None:
        try:
            self._inputs = [InputParser(entry, load_symbols) for entry in config.resolve_inputs()]
            stream_settings = {parser.stream for parser in self._inputs if parser.stream}
            if any(map(is_selector, stream_settings)) and not config.streams:
                raise BadInput('list the phone streams to wait for, as in streams = ["en", "hu"]')
            fixed_streams = {stream for stream in stream_settings if not is_selector(stream)}
            self.streams = tuple(sorted({*config.streams, *fixed_streams}))
            self.has_words = any(parser.format and not parser.stream for parser in self._inputs)
            if self.streams and not stream_settings:
                raise BadInput("streams is set, but no input has a stream, so none contains phones")
            names = {parser.embedding_stream for parser in self._inputs}
            self.embedding_streams = tuple(sorted(names - {""}))
            if shared_names := names.intersection(self.streams):
                raise BadInput(f"{min(shared_names)} names a phone stream and an embedding_stream")
            if not (stream_settings or self.has_words or self.embedding_streams):
                raise BadInput("no input has a format, so none contains speech")
            if (count := max(len(self.streams), len(self.embedding_streams))) > limits.MAX_STREAMS:
                raise BadInput(f"there are {count} streams; the limit is {limits.MAX_STREAMS}")
        except BadInput as error:
            raise BadInput(f"bridge {config.route}: {error}") from None

    def warm_up(self) -> None:
        """Import and compile each input's format parser, so that no message waits for it."""
        for parser in self._inputs:
            if parser.format:
                with suppress(BadFile):
                    parser.format.parse(b"", parser.options)

    def find_input(self, envelope: Envelope) -> InputParser | None:
        """Return the first input whose `key` and `when` match `envelope`, or None."""
        dotted_key = f".{envelope.routing_key}"
        for parser in self._inputs:
            if parser.match_key(dotted_key) and (not parser.when or parser.when(envelope)):
                return parser
        return None


class InputParser:
    """Parses the messages of one input. The constructor raises `BadInput` for invalid settings."""

    def __init__(self, config: InputConfig, load_symbols: SymbolLoader) -> None:
        self._config = config
        self.match_key = compile_binding_key(config.key or "").fullmatch
        self.when = compile_conditions(config.when) if config.when else None
        self.format, self.stream = _resolve_format(config)
        self.embedding_stream = _resolve_embedding_stream(config)
        self._vector_reader = VectorReader(config) if self.embedding_stream else None
        self.options = Options(
            "body",
            kind="phones" if self.stream else "words",
            symbols=load_symbols(config.symbols) if config.symbols and self.format else {},
            tier=config.tier,
        )
        self._get_session_id = _compile_optional_selector(config.session)
        self._get_channel = _compile_optional_selector(config.channel)
        self._get_stream = _compile_optional_selector(self.stream)
        self._get_claim = _compile_optional_selector(config.claim)
        self._get_offset = _compile_optional_selector(config.offset)
        self._get_correlation_id = compile_selector(config.correlation_id or "")
        end = config.end
        self._is_end = compile_conditions(end) if end and end is not True else None
        self._payload_path = config.payload.partition(":")[2].split(".") if config.payload else []
        self._caller = None if config.caller in (None, WILDCARD) else str(config.caller)
        self._speaker = None if config.speaker is None else str(config.speaker)

    def parse_message(self, envelope: Envelope) -> list[ParsedMessage]:
        """Return one entry for each call in `envelope`, or raise `InvalidMessageError`."""
        if (size := len(envelope.body)) > MAX_BODY_BYTES:
            raise InvalidMessageError(f"the body has {size} bytes; the limit is {MAX_BODY_BYTES}")
        session_id = self._get_session_id and _validate_name(
            self._get_session_id(envelope), "session", self._config.session
        )
        get_correlation_id = partial(self._get_correlation_id, envelope)
        channel = self._get_channel and self._get_channel(envelope)
        if channel and self._caller and channel != self._caller:
            if not session_id:
                return []
            return [ParsedMessage(session_id, get_correlation_id, is_from_caller=False)]
        is_end = self._is_end(envelope) if self._is_end else self._config.end is True
        claim = self._get_claim and self._get_claim(envelope)
        claim = claim and _validate_name(claim, "claim", self._config.claim)
        segments = self._parse_segments(envelope, is_end)
        calls = {session_id: segments} if session_id else _group_by_call(segments)
        if not calls and (claim or is_end):
            raise InvalidMessageError("the body names no call; set session to a selector")
        if (
            len(segments) > 1
            and (session_id or claim)
            and len({part.call for part in segments}) > 1
        ):
            raise InvalidMessageError("the body has several calls, under one session or claim")
        messages = []
        for call_id, call_segments in calls.items():
            message = ParsedMessage(call_id, get_correlation_id, claim, is_end)
            if call_segments:
                message = self._add_speech(message, call_segments, envelope, channel)
            if self._vector_reader and message.is_from_caller:
                windows = self._vector_reader.read_windows(envelope, call_segments)
                message = self._add_embeddings(message, windows, call_segments, envelope, channel)
            messages.append(message)
        return messages

    def _parse_segments(self, envelope: Envelope, is_end: bool) -> list[Segment]:
        if self.format is None:
            return []
        data: bytes | None = envelope.body
        if data and (self._payload_path or envelope.is_msgpack):
            data = _extract_payload(envelope, self._payload_path)
        try:
            if data is None:
                location = self._config.payload or "the body"
                raise InvalidMessageError(f"{location} is missing or unreadable")
            return self.format.parse(data, self.options) if data else []
        except (BadFile, InvalidMessageError) as error:
            if is_end and self._is_end and len(envelope.body) <= _MAX_EVENT_BYTES:
                return []
            raise InvalidMessageError(str(error)[:500]) from None

    def _add_speech(
        self,
        message: ParsedMessage,
        segments: list[Segment],
        envelope: Envelope,
        channel: str | None,
    ) -> ParsedMessage:
        """Return a copy of `message` with the caller's phones or words from `segments`."""
        if self._get_channel is None:
            segments, channel = _select_voice(segments, "channel", self._caller)
        else:
            self._validate_channel(channel)
            _select_voice(segments, "channel", None)  # rejects a body with several channels
        speaker = None
        if self._speaker != WILDCARD:
            segments, speaker = _select_voice(segments, "speaker", self._speaker)
        if not segments:
            return replace(message, is_from_caller=False)
        offset = self._read_offset_seconds(envelope)
        if not (stream := self.stream):
            utterances = [
                shift_utterance(utterance, offset)
                for segment in segments
                for utterance in segment.utterances
                if utterance.words
            ]
            return replace(
                message,
                utterances=utterances,
                channel=channel,
                speaker=speaker,
                has_offset=self._get_offset is not None,
                is_speaker_selected=self._speaker not in (None, WILDCARD),
                is_reformatted=segments[0].is_reformatted,
            )
        if self._get_stream:
            stream = _validate_name(self._get_stream(envelope), "stream", stream)
        phones = [PhoneSegment.from_phones(part.phones, offset) for part in segments if part.phones]
        return replace(
            message, stream=stream, phone_segments=phones, channel=channel, speaker=speaker
        )

    def _add_embeddings(
        self,
        message: ParsedMessage,
        windows: list[EmbeddingWindow],
        segments: list[Segment],
        envelope: Envelope,
        channel: str | None,
    ) -> ParsedMessage:
        """Return a copy of `message` with `windows`, if they are certain to be the caller's."""
        if not windows:
            if self.format is None and not (message.claim or message.is_end):
                raise InvalidMessageError(f"the vector is missing: {self._config.vector}")
            return message
        self._validate_channel(channel)
        voices = {(segment.channel, segment.speaker) for segment in segments}
        has_labels = self._speaker not in (None, WILDCARD) or (self._caller and not channel)
        if len(voices) > 1 or (has_labels and not voices):
            return message
        offset = self._read_offset_seconds(envelope)
        return replace(
            message,
            embedding_stream=self.embedding_stream,
            embeddings=[window.shift_times(offset) for window in windows],
            channel=message.channel or channel,
        )

    def _validate_channel(self, channel: str | None) -> None:
        if self._get_channel and channel is None:
            selector = self._config.channel
            raise InvalidMessageError(f"{selector} is missing, so the channel is unknown")

    def _read_offset_seconds(self, envelope: Envelope) -> float:
        if self._get_offset is None:
            return 0.0
        with suppress(ValueError):
            seconds = float(self._get_offset(envelope) or "")
            seconds /= 1000 if self._config.offset_unit == "ms" else 1
            if 0 <= seconds <= limits.MAX_TIME_SECONDS - limits.MAX_CALL_SECONDS:
                return seconds
        raise InvalidMessageError(f"the offset, {self._config.offset}, is missing or not a time")


def _resolve_format(config: InputConfig) -> tuple[Format | None, str]:
    """Return an input's format, and its `stream` setting, which is empty unless it has phones."""
    if config.format == NO_FORMAT:
        if config.session == FROM_FORMAT:
            raise BadInput('an input with no format needs a session, such as "header:call"')
        return None, ""
    if (body_format := FORMATS.get((config.format or "").lower())) is None:
        names = ", ".join(FORMATS)
        raise BadInput(f"format must be one of {names} or {NO_FORMAT}, not {config.format!r}")
    stream = (config.stream or "") if "phones" in body_format.kinds else ""
    if not (stream or "words" in body_format.kinds):
        raise BadInput(f'{config.format} contains phones: name their stream, as in stream = "en"')
    if len(stream) > limits.MAX_LABEL_CHARACTERS:
        raise BadInput(f"stream {stream!r} has over {limits.MAX_LABEL_CHARACTERS} characters")
    if config.caller is None:
        raise BadInput('set caller to the caller\'s channel, or to "*" if the bus carries no other')
    return body_format, stream


def _resolve_embedding_stream(config: InputConfig) -> str:
    """Return an input's `embedding_stream` setting, which is empty unless it has vectors."""
    format_name = (config.format or "").lower()
    if not config.embedding_stream:
        if config.vector:
            raise BadInput('name the stream of vector, as in embedding_stream = "ecapa"')
        return ""
    if not config.vector:
        if format_name != "vosk":
            raise BadInput('an input with an embedding_stream needs a vector, such as "body:spk"')
    elif bool(config.vector_start) != bool(config.vector_end) or not (
        config.vector_end or (format_name != NO_FORMAT and not config.stream)
    ):
        raise BadInput("set vector_start and vector_end, unless the body also has words")
    has_channel = config.caller is not None and config.channel != FROM_FORMAT
    if format_name == NO_FORMAT and not (has_channel or config.caller == WILDCARD):
        raise BadInput('vectors need channel and caller, or caller = "*" if the bus has no other')
    return config.embedding_stream


def _compile_optional_selector(setting: str | None) -> Selector | None:
    return compile_selector(setting) if setting and is_selector(setting) else None


def _validate_name(value: str | None, setting: str, selector: str | None) -> str:
    """Return `value`, which `selector` read for `setting`, if it is a valid name."""
    if not value:
        raise InvalidMessageError(f"the {setting} is unknown: {selector} has no value")
    if len(value) > limits.MAX_NAME_CHARACTERS:
        raise InvalidMessageError(f"the {setting} has over {limits.MAX_NAME_CHARACTERS} characters")
    return value


def _group_by_call(segments: list[Segment]) -> dict[str, list[Segment]]:
    calls: dict[str, list[Segment]] = {}
    for segment in segments:
        calls.setdefault(_validate_name(segment.call, "session", FROM_FORMAT), []).append(segment)
    return calls


def _extract_payload(envelope: Envelope, path: list[str]) -> bytes | None:
    """Return the body field at `path` as bytes; an object is encoded as JSON."""
    value = get_nested_value(envelope.document, path)
    if value is None or isinstance(value, bytes):
        return value
    with suppress(TypeError, RecursionError):
        return value.encode() if isinstance(value, str) else msgspec.json.encode(value)
    return None


def _select_voice(
    segments: list[Segment], attribute: VoiceAttribute, expected_label: str | None
) -> tuple[list[Segment], str | None]:
    """Return the segments whose `attribute` is `expected_label`, and that label.

    Without `expected_label`, the segments must have at most one label.
    """
    if len(segments) == 1 and expected_label in (None, label := getattr(segments[0], attribute)):
        return segments, label
    labels = {getattr(segment, attribute) for segment in segments}
    if expected_label is None:
        labels.discard(None)
        if len(labels) > 1:
            raise InvalidMessageError(format_voice_conflict(attribute, sorted(labels)))
        return segments, labels.pop() if labels else None
    if any(
        getattr(item, attribute) is None and not _has_pending_label(item, attribute)
        for item in segments
    ):
        raise InvalidMessageError(f"the body names no {attribute}, so the caller's is unknown")
    selected = [segment for segment in segments if getattr(segment, attribute) == expected_label]
    return selected, expected_label


def _has_pending_label(segment: Segment, attribute: VoiceAttribute) -> bool:
    return attribute == "speaker" and segment.is_diarized


def format_voice_conflict(attribute: VoiceAttribute, labels: Sequence[str]) -> str:
    """Return the rejection reason for a call with several channel or speaker `labels`."""
    setting = "caller" if attribute == "channel" else "speaker"
    label_list = ", ".join(map(quote_excerpt, labels[:5]))
    return f"the call has several {attribute}s ({label_list}); set {setting} to the caller's"
