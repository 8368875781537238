"""Reads whole calls from files and directories of one format."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from os.path import commonpath
from pathlib import Path

import msgspec
import numpy as np

from phonoprint.data.call import Phones
from phonoprint.errors import BadFile, BadInput
from phonoprint.formats import FORMATS, Options, Segment, select_caller_segments
from phonoprint.formats.embeddings import Window
from phonoprint.formats.file_layout import derive_call_id, join_names
from phonoprint.formats.kaldi import CallSource
from phonoprint.formats.text import create_row_error, read_bytes, read_rows
from phonoprint.formats.time_units import PHONE_TIME_LIMITS, WORD_TIME_LIMITS, Timing
from phonoprint.formats.tokens import concatenate_phones
from phonoprint.schemas.limits import MAX_CALL_SECONDS
from phonoprint.schemas.messages import Utterance, Word

log = logging.getLogger(__name__)


@dataclass
class ParsedCalls:
    """The caller's side of some calls, keyed by call id."""

    phones: dict[str, Phones] = field(default_factory=dict)
    utterances: list[tuple[str, Utterance]] = field(default_factory=list)
    windows: list[Window] = field(default_factory=list)  # speaker vectors beside the words
    source_paths: dict[str, Path] = field(default_factory=dict)
    channels: dict[str, str] = field(default_factory=dict)  # of a CTM, as an STM names them
    multi_speaker_calls: set[str] = field(default_factory=set)  # on the caller's channel
    implausible_calls: list[str] = field(default_factory=list)  # phones not timed like speech

    def add_file(
        self, segments: list[Segment], path: Path, channel: str | None, speaker: str | None
    ) -> None:
        """Add the segments of `channel` and `speaker` from one file. Raises `BadFile`."""
        selected = select_caller_segments(segments, path, channel, speaker)
        _validate_speakers(selected, path, speaker)
        if speaker is not None:
            tracks = {(segment.call, segment.channel) for segment in selected}
            self.multi_speaker_calls.update(
                segment.call or ""
                for segment in segments
                if (segment.call, segment.channel) in tracks and segment.speaker != speaker
            )
        if dropped := {item.call or "" for item in segments} - {item.call for item in selected}:
            names = join_names(sorted(dropped))
            log.warning("%s has nothing of the selected channel or speaker in %s", path, names)
        for segment in selected:
            self._add_segment(segment, path)

    def validate_times(self) -> None:
        """Raise `BadFile` for a wrong time unit, and set `implausible_calls`."""
        if not self.source_paths:
            return
        source = commonpath({path.absolute() for path in set(self.source_paths.values())})
        timings = {key: Timing(phones.starts, phones.ends) for key, phones in self.phones.items()}
        self.implausible_calls = PHONE_TIME_LIMITS.validate_times(timings, source)
        words: dict[str, list[Word]] = {}
        for call_id, utterance in self.utterances:
            words.setdefault(call_id, []).extend(utterance.words)
        timings = {
            call_id: Timing(np.array([w.start for w in items]), np.array([w.end for w in items]))
            for call_id, items in words.items()
        }
        if call_ids := WORD_TIME_LIMITS.validate_times(timings, source):
            log.warning("%s has implausibly long words in call %s", source, join_names(call_ids))
        for call_id, phones in self.phones.items():
            if len(phones) and phones.ends.max() - phones.starts[0] > MAX_CALL_SECONDS:
                cause = f"call {call_id} lasts over {MAX_CALL_SECONDS // 3600} hours"
                raise BadFile(self.source_paths[call_id], cause)

    def _add_segment(self, segment: Segment, path: Path) -> None:
        call_id = segment.call or ""
        if (other_path := self.source_paths.setdefault(call_id, path)) != path:
            raise BadFile(path, f"call {call_id} is also in {other_path}")
        if segment.channel is not None:
            self.channels[call_id] = segment.channel
        if (phones := segment.phones) is not None:
            earlier = self.phones.get(call_id)
            self.phones[call_id] = concatenate_phones([earlier, phones]) if earlier else phones
        if segment.embedding:
            self.windows.append(Window(call=call_id, **msgspec.structs.asdict(segment.embedding)))
        self.utterances += ((call_id, utterance) for utterance in segment.utterances)


def read_symbol_table(path: Path) -> dict[str, str]:
    """Return the symbol of each id in Kaldi's `phones.txt` or `words.txt`."""
    symbols: dict[str, str] = {}
    for line_number, fields in read_rows(path):
        match fields:
            case [symbol, symbol_id] if symbol_id.isdigit():
                if symbols.setdefault(symbol_id, symbol) != symbol:
                    raise BadFile(path, f"the id {symbol_id} has two symbols", line_number)
            case _:
                raise create_row_error(path, "`symbol id`", fields, line_number)
    return symbols


def read_calls(
    files: Iterable[Path],
    format_name: str,
    options: Options,
    *,
    channel: str | None = None,
    speaker: str | None = None,
    get_call_id: Callable[[Path], str] | None = derive_call_id,
    call_sources: Mapping[str, CallSource] = {},
) -> ParsedCalls:
    """Parse `files` and keep the caller's `channel` and `speaker`. Raises `BadInput`.

    `get_call_id` names the call of a file that has no call id; with None such a file is an error.
    `call_sources` names the calls that are one channel of a recording.
    """
    if options.kind not in FORMATS[format_name].kinds:
        raise BadInput(f"the {format_name} format contains no {options.kind}")
    parsed = ParsedCalls()
    side_ids = {(item.recording, item.channel): key for key, item in call_sources.items()}
    for path in files:
        file_options = replace(options, source=path, is_whole_file=True)
        segments = FORMATS[format_name].parse(read_bytes(path), file_options)
        if not segments:
            log.warning("%s contains no final %s", path, options.kind)
        default_id = ""
        if any(segment.call is None for segment in segments):
            if get_call_id is None:
                raise BadFile(path, "has no call id; use a directory with one file per call")
            default_id = get_call_id(path)
        for index, segment in enumerate(segments):
            call_id = segment.call or default_id
            if (call_id := side_ids.get((call_id, segment.channel), call_id)) != segment.call:
                segments[index] = msgspec.structs.replace(segment, call=call_id)
        parsed.add_file(_drop_placeholder_scores(segments), path, channel, speaker)
    parsed.validate_times()
    # The JSON formats number their channels from 0 or from 1, unlike a reference transcript.
    return parsed if format_name == "ctm" else replace(parsed, channels={})


def _validate_speakers(selected: list[Segment], path: Path, speaker: str | None) -> None:
    """Raise `BadFile` if `selected` may be the speech of someone other than the caller."""
    labels = {segment.speaker for segment in selected}
    if speaker is not None and labels == {None}:
        cause = f"has no speaker labels, so {speaker} cannot be selected"
        raise BadFile(
            path, f"{cause}; enable diarization, or omit --speaker if it is only the caller"
        )
    if speaker is None and (agent := next((x for x in labels if str(x).lower() == "agent"), None)):
        cause = f"a call's only labeled speaker is {agent}"
        raise BadFile(path, f"{cause}; select the caller with `phonoprint import --speaker`")


def _drop_placeholder_scores(segments: list[Segment]) -> list[Segment]:
    """Return one file's `segments`, without word confidences if all of them are 0."""
    words = (word for item in segments for utterance in item.utterances for word in utterance.words)
    if {word.confidence for word in words} - {None} != {0}:
        return segments

    def drop_scores(utterance: Utterance) -> Utterance:
        words = (msgspec.structs.replace(word, confidence=None) for word in utterance.words)
        return msgspec.structs.replace(utterance, words=tuple(words))

    return [
        msgspec.structs.replace(item, utterances=list(map(drop_scores, item.utterances)))
        for item in segments
    ]
