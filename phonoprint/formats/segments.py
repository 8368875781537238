"""The output type and options of every parser, and the validation that all formats share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Literal

import msgspec

from phonoprint.data.call import Phones
from phonoprint.errors import BadFile
from phonoprint.formats.text import quote_excerpt
from phonoprint.schemas.limits import MAX_LABEL_CHARACTERS, MAX_NAME_CHARACTERS
from phonoprint.schemas.messages import Utterance

Kind = Literal["phones", "words"]
Interval = tuple[float, float]  # start and end, in seconds


class EmbeddingWindow(msgspec.Struct, array_like=True, gc=False):
    """A speaker embedding, not yet validated. Times are in seconds. A bridge stores it."""

    start: float
    end: float
    vector: list[float]
    speech_seconds: float | None = None

    def shift_times(self, seconds: float) -> EmbeddingWindow:
        """Return the window with `seconds` added to its start and end."""
        start, end = round(self.start + seconds, 7), round(self.end + seconds, 7)
        return msgspec.structs.replace(self, start=start, end=end)


class Segment(msgspec.Struct, gc=False):
    """Final recognizer output for one speaker in one call. None marks an unspecified field."""

    call: str | None = None
    channel: str | None = None
    speaker: str | None = None  # the diarization label, within a channel
    phones: Phones | None = None
    utterances: Sequence[Utterance] = ()
    embedding: EmbeddingWindow | None = None
    is_diarized: bool = False  # `speaker` is None because the recognizer has no label yet
    is_reformatted: bool = False  # the recognizer may have sent these words before, unformatted


@dataclass(frozen=True)
class Options:
    """The options of one `Format.parse` call."""

    source: Path | str = "body"  # cited in errors
    _: KW_ONLY
    kind: Kind = "words"  # what to extract from a format that supports both kinds
    is_whole_file: bool = False  # if true, a missing terminator is an error
    symbols: Mapping[str, str] = field(default_factory=dict)  # Kaldi's integer ids to labels
    tier: str | None = None  # the name of a TextGrid tier
    is_probe: bool = False  # format detection is running the parser, which must log nothing

    def create_error(self, cause: str, line_number: int | None = None) -> BadFile:
        """Return an error that cites `source` and `line_number`."""
        return BadFile(self.source, cause, line_number)


@dataclass(frozen=True)
class Format:
    """A recognizer's output format and its parser."""

    module_name: str  # imported on first use, so that a process loads only the parsers it needs
    kinds: tuple[Kind, ...]
    suffixes: tuple[str, ...]  # of the files to read from a directory, in lower case

    @cached_property
    def parser(self) -> Callable[[bytes, Options], list[Segment]]:
        """The `parse` function of the format's module."""
        module = import_module(f"{__package__}.{self.module_name}")
        return module.parse  # type: ignore[no-any-return]

    def parse(self, data: bytes, options: Options) -> list[Segment]:
        """Parse a whole file or one message body. Raises only `BadFile`.

        If `data` is another recognizer's JSON, the error names that format.
        """
        try:
            return self.parser(data, options)
        except BadFile as error:
            if ".json" not in self.suffixes or options.kind != "words":
                raise
            detection = import_module(f"{__package__}.detection")
            raise detection.suggest_format(data, options, error) from None


def validate_name(name: str, options: Options, line_number: int | None = None) -> str:
    """Return `name`, or raise `BadFile` if it is empty or too long."""
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        cause = f"the name {quote_excerpt(name)} must have 1 to {MAX_NAME_CHARACTERS} characters"
        raise options.create_error(cause, line_number)
    return name


def normalize_call_id(name: str, options: Options, line_number: int | None = None) -> str:
    """Return `name`, validated and with `_` for whitespace, which separates fields in lists."""
    return validate_name("_".join(name.split()), options, line_number)


def validate_label(label: str, options: Options, line_number: int | None = None) -> str:
    """Return the phone `label`, or raise `BadFile` if it is empty or too long."""
    if not 0 < len(label) <= MAX_LABEL_CHARACTERS:
        cause = f"the label {quote_excerpt(label)} must have 1 to {MAX_LABEL_CHARACTERS} characters"
        raise options.create_error(cause, line_number)
    return label


def select_caller_segments(
    segments: Iterable[Segment], source: Path | str, channel: str | None, speaker: str | None
) -> list[Segment]:
    """Return the segments of `channel` and `speaker`; None selects any.

    Raises `BadFile` if none matches, or if a call still has several channels or speakers.
    """
    selected = list(segments)
    for field_name, requested in (("channel", channel), ("speaker", speaker)):
        labels_by_call: dict[str | None, set[str | None]] = {}
        for segment in selected:
            labels_by_call.setdefault(segment.call, set()).add(getattr(segment, field_name))
        all_labels = set().union(*labels_by_call.values())
        if requested is None:
            for call_id, labels in labels_by_call.items():
                if len(labels - {None}) > 1:
                    raise BadFile(
                        source,
                        f"{f'call {call_id} has' if call_id else 'has'} several {field_name}s "
                        f"({_join_labels(labels)}); select the caller's with "
                        f"`phonoprint import --{field_name}`",
                    )
        elif all_labels - {None}:
            selected = [item for item in selected if getattr(item, field_name) == requested]
            if not selected:
                cause = f"has no {field_name} {requested}, only {_join_labels(all_labels)}"
                raise BadFile(source, cause)
    return selected


def _join_labels(labels: Iterable[str | None]) -> str:
    return ", ".join(sorted(filter(None, labels))[:10])
