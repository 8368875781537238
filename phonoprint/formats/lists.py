"""Kaldi-style lists: one record per line, with fields separated by whitespace."""

from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from phonoprint.errors import BadFile
from phonoprint.formats.segments import Options, validate_name
from phonoprint.formats.text import Rows, create_row_error, read_rows

_TRIAL_LABELS = {"target": True, "nontarget": False, "1": True, "0": False}
_TRIAL_SYNTAX = "model call [target|nontarget]"


class Trial(NamedTuple):
    """A test call and the voiceprint to score it against. `target` is None if unlabeled."""

    model: str
    call: str
    target: bool | None


def find_file(directory: Path, name: str) -> Path | None:
    """Return the path of the file `name`, plain or gzipped, or None if neither exists."""
    paths = [path for path in (directory / name, directory / f"{name}.gz") if path.exists()]
    if len(paths) > 1:
        raise BadFile(directory, f"has both {name} and {name}.gz; remove one")
    return paths[0] if paths else None


def read_list(path: Path, syntax: str, max_fields: int | None, min_fields: int = 2) -> Rows:
    """Yield the rows of a non-empty list, each with `min_fields` to `max_fields` valid names."""
    options = Options(path)
    line_number = 0
    for line_number, fields in read_rows(path, ("#",)):
        if not min_fields <= len(fields) <= (max_fields or len(fields)):
            raise create_row_error(path, f"`{syntax}`", fields, line_number)
        for name in fields:
            validate_name(name, options, line_number)
        yield line_number, fields
    if not line_number:
        raise BadFile(path, f"is empty; expected lines of `{syntax}`")


def read_mapping(
    path: Path | None, syntax: str, allowed_values: Mapping[str, str] = {}
) -> dict[str, str]:
    """Read an optional two-column list. `allowed_values` also normalizes the values."""
    mapping: dict[str, str] = {}
    if path:
        for line_number, (key, value) in read_list(path, syntax, max_fields=2):
            if allowed_values and not (value := allowed_values.get(value.lower(), "")):
                raise BadFile(path, f"expected `{syntax}`", line_number)
            if (other := mapping.setdefault(key, value)) != value:
                raise BadFile(path, f"{key} maps to both {other} and {value}", line_number)
    return mapping


def read_speakers(directory: Path) -> dict[str, str]:
    """Return the speaker of each utterance in `utt2spk` and `spk2utt`, which must agree."""
    speakers = read_mapping(find_file(directory, "utt2spk"), "call speaker")
    if path := find_file(directory, "spk2utt"):
        for line_number, (speaker, *names) in read_list(path, "speaker call...", max_fields=None):
            for name in names:
                if (other := speakers.setdefault(name, speaker)) != speaker:
                    cause = (
                        f"{name} belongs to both {other} and {speaker}; correct or remove spk2utt"
                    )
                    raise BadFile(path, cause, line_number)
    return speakers


def read_trials(path: Path, known_names: Container[str]) -> Iterator[tuple[int, Trial]]:
    """Yield the line number and trial of each row, in Kaldi's or VoxCeleb's column order.

    A name that is not in `known_names` is read as the path of a recording, if that is known.
    """
    for line_number, fields in read_list(path, _TRIAL_SYNTAX, max_fields=3):
        model, call_id, *label = fields
        if label and model in ("0", "1") and label[0].lower() not in _TRIAL_LABELS:
            *label, model, call_id = fields
        is_target = _TRIAL_LABELS.get(label[0].lower()) if label else None
        if label and is_target is None:
            raise create_row_error(path, "target or nontarget", label, line_number)
        model, call_id = resolve_name(model, known_names), resolve_name(call_id, known_names)
        yield line_number, Trial(model, call_id, is_target)


def resolve_name(name: str, known_names: Container[str]) -> str:
    """Return the known call id that the path `name` stands for, or else `name`.

    >>> resolve_name("id001/video/00001.wav", {"id001-video-00001"})
    'id001-video-00001'
    """
    if name in known_names:
        return name
    stem = (name.rpartition(".")[0] or name).replace("\\", "/")
    candidates = (stem, stem.replace("/", "-"))
    return next((candidate for candidate in candidates if candidate in known_names), name)
