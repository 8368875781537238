"""Google Cloud Speech-to-Text v1 and v2: batch and streaming responses, and finished operations.

Fields are in camelCase or snake_case, and zero values may be omitted. A time is `"1.5s"` or
`{"seconds", "nanos"}`. Channels and speakers start at 1. With diarization a later result repeats
every word from the start, with speaker labels: each word is read once, with its latest speaker.
"""

import msgspec
from msgspec.structs import replace

from phonoprint.formats.documents import (
    DocumentDecoder,
    ErrorDetails,
    add_phrase_scores,
    convert_documents,
    create_word_times_error,
    join_results,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, format_label


class _Duration(msgspec.Struct, gc=False):
    seconds: float = 0.0
    nanos: float = 0.0


_Time = _Duration | str | float | None


class _Word(msgspec.Struct, gc=False):
    word: str = ""
    confidence: float | None = None
    startTime: _Time = None
    endTime: _Time = None
    start_time: _Time = None
    end_time: _Time = None
    startOffset: _Time = None
    endOffset: _Time = None
    start_offset: _Time = None
    end_offset: _Time = None
    speakerTag: int | None = None
    speaker_tag: int | None = None
    speakerLabel: str | None = None
    speaker_label: str | None = None


class _Alternative(msgspec.Struct, gc=False):
    transcript: str = ""
    confidence: float | None = None
    words: list[_Word] = []


class _Node(msgspec.Struct, gc=False):
    """A result, or any of the wrappers around results."""

    alternatives: list[_Alternative] | None = None
    isFinal: bool | None = None
    is_final: bool | None = None
    stability: float | None = None
    channelTag: int | None = None
    channel_tag: int | None = None
    results: list[_Node] | dict[str, _Node] | None = None
    response: _Node | None = None
    transcript: _Node | None = None
    inlineResult: _Node | None = None
    inline_result: _Node | None = None
    error: ErrorDetails | None = None
    metadata: _Node | None = None
    start_time: None = None  # these two exclude Speechmatics' and sherpa-onnx's similar results
    tokens: None = None
    resultEndTime: _Time = None
    result_end_time: _Time = None
    resultEndOffset: _Time = None
    result_end_offset: _Time = None
    requestId: str | int | None = None
    totalBilledDuration: _Time = None
    total_billed_duration: _Time = None
    speechEventType: str | int | None = None
    speech_event_type: str | int | None = None
    totalBilledTime: _Time = None
    total_billed_time: _Time = None

    @property
    def is_billed(self) -> bool:
        """Whether this response states the billed time, as every batch response does."""
        node = self.metadata or self
        times = (self.totalBilledTime, self.total_billed_time)
        return any((*times, node.totalBilledDuration, node.total_billed_duration))


_DECODER = DocumentDecoder(_Node, "Google Speech-to-Text")
_MAX_WRAPPER_DEPTH = 6  # a v2 operation
_MAX_RESULT_SECONDS = 120  # a longer result is a diarization summary, and is split at pauses
type _WordKey = tuple[str, float | None, float | None]  # text, start, end


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of Google Speech-to-Text documents, each word once."""
    documents = _DECODER.decode_documents(data, options)
    result_lists = convert_documents(documents, options, _unwrap_results)
    results = [result for items in result_lists for result in items]
    if not options.is_whole_file and all(map(_is_unmarked_interim, documents)):
        return []
    if any(map(_is_streaming_result, results)):
        results = [result for result in results if result.isFinal or result.is_final]
    tokens_by_channel: dict[int | None, dict[_WordKey, Token]] = {}
    latest_speakers: dict[_WordKey, str | None] = {}  # a summary may have no channel
    utterances = []
    for result in results:
        channel = result.channelTag or result.channel_tag or None
        best = result.alternatives[0] if result.alternatives else _Alternative()
        is_final = result.isFinal or result.is_final or best.confidence
        if is_final and best.transcript.strip() and not best.words:
            raise create_word_times_error(options, "enableWordTimeOffsets")
        tokens = [_convert_word(word, options) for word in best.words]
        if len(results) == 1 and not options.is_whole_file:
            tokens = _select_new_tokens(tokens, best.transcript)
        keys = [(token.text, token.start, token.end) for token in tokens]
        channel_tokens = tokens_by_channel.setdefault(channel, {})
        is_diarized = any(token.speaker for token in tokens)
        is_summary = is_diarized and not best.transcript.strip()
        seen_keys = latest_speakers if is_summary else channel_tokens
        new_keys = [key for key in keys if key not in seen_keys] if is_diarized else keys
        utterances.append((channel, new_keys, result))
        for key, token in zip(keys, tokens, strict=True):
            channel_tokens[key], latest_speakers[key] = token, token.speaker
    phrases = []
    for channel, keys, result in utterances:
        tokens = []
        for key in keys:
            token = tokens_by_channel[channel][key]
            tokens.append(token if token.speaker else replace(token, speaker=latest_speakers[key]))
        start, end = (tokens[0].start or 0.0, tokens[-1].end or 0.0) if tokens else (0.0, 0.0)
        interval = None if end - start > _MAX_RESULT_SECONDS else (start, end)
        best, *others = result.alternatives or [_Alternative()]
        segments = build_word_segments(tokens, options, interval, channel)
        alternatives = [other.transcript for other in others]
        phrases.append(add_phrase_scores(segments, best.confidence, alternatives))
    return join_results(phrases, options)


def _is_unmarked_interim(response: _Node) -> bool:
    """Return whether a message is an interim result that omits `isFinal` and `stability`.

    It differs from a batch response in having neither a confidence nor a billed time.
    """
    results = response.results if isinstance(response.results, list) else [response]
    for result in results:
        end_times = (result.resultEndTime, result.result_end_time)
        has_end = any((*end_times, result.resultEndOffset, result.result_end_offset))
        has_confidence = any(best.confidence for best in result.alternatives or ())
        if not has_end or has_confidence or result.isFinal or result.is_final:
            return False
    return not response.is_billed


def _is_streaming_result(result: _Node) -> bool:
    return bool(result.stability) or result.isFinal is not None or result.is_final is not None


def _unwrap_results(node: _Node, options: Options) -> list[_Node]:
    for _ in range(_MAX_WRAPPER_DEPTH):
        if node.error and (node.error.code or node.error.message):
            raise node.error.create_error(options)
        if isinstance(node.results, list):
            return node.results
        if any(best.transcript or best.words for best in node.alternatives or ()):
            return [node]
        if node.results and len(node.results) > 1:
            raise options.create_error("has results of several recordings; save one per file")
        child = next(iter(node.results.values())) if node.results else node.response
        if (child := child or node.transcript or node.inlineResult or node.inline_result) is None:
            break
        node = child
    events = (node.speechEventType, node.speech_event_type, node.isFinal, node.is_final)
    metadata = node.metadata or node
    if node.is_billed or metadata.requestId or any(field is not None for field in events):
        return []
    raise _DECODER.create_format_error(options, "it has no `results`")


def _convert_word(word: _Word, options: Options) -> Token:
    start = word.startTime or word.startOffset or word.start_time or word.start_offset
    end = word.endTime or word.endOffset or word.end_time or word.end_offset
    speaker = word.speakerLabel or word.speaker_label or word.speakerTag or word.speaker_tag
    start_seconds = end_seconds = None
    if start is not None or end is not None:
        start_seconds = _parse_seconds(start, options)
        end_seconds = start_seconds if end is None else _parse_seconds(end, options)
    confidence = word.confidence or None  # 0 means unset
    return Token(word.word, start_seconds, end_seconds, confidence, format_label(speaker or None))


def _parse_seconds(time: _Time, options: Options) -> float:
    if isinstance(time, _Duration):
        return (time.seconds * 1e9 + time.nanos) / 1e9
    try:
        return float(time.removesuffix("s")) if isinstance(time, str) else time or 0.0
    except ValueError:
        raise _DECODER.create_format_error(options, 'a time is not of the form "1.5s"') from None


def _select_new_tokens(tokens: list[Token], transcript: str) -> list[Token]:
    """Return the suffix of a diarized streaming result's `tokens` that `transcript` covers."""
    character_count = len("".join(transcript.split()))
    if not (tokens and tokens[-1].speaker and character_count):
        return tokens
    first_index = len(tokens)
    while first_index and character_count > 0:
        first_index -= 1
        character_count -= len(tokens[first_index].text)
    return tokens[first_index:]
