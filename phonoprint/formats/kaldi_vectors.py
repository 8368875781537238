r"""Kaldi's archives of vectors, such as `xvector.ark`, and the script files that index them.

A text record is `key [ 1 2 3 ]`. A binary record is `key \0B`, `FV ` or `DV `, a size and the
values. A matrix of one row is also a vector. Archives have no times, so those come from the data
directory.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.errors import BadFile
from phonoprint.formats import kaldi, lists
from phonoprint.formats.embeddings import Window
from phonoprint.formats.file_layout import get_suffix
from phonoprint.formats.text import decode_text, quote_excerpt, read_bytes

SUFFIXES = (".ark", ".scp")
_KEY = re.compile(rb"\s*(?P<key>\S+)[ \t]")
_TEXT_VECTOR = re.compile(rb"\s*\[\s*(?P<values>[^\]]*)\]")
_BINARY_MARK = b"\0B"
_BINARY_HEADER = re.compile(
    rb"\0B(?P<precision>[FD])(?:V |M \x04\x01\0\0\0)\x04(?P<size>.{4})", re.DOTALL
)
_FRAMES_PER_SECOND = 100


def read_windows(path: Path, speech: Mapping[str, Float64Array]) -> list[Window]:
    """Return the vectors of an archive or script file, keyed by utterance. Raises `BadFile`.

    Each covers its utterance: the segments in `speech`, by key.
    """
    windows = []
    for key, vector in _read_script(path) if get_suffix(path) == ".scp" else _read_archive(path):
        if key not in speech or not len(rows := speech[key]):
            raise BadFile(
                path,
                f"the duration of {quote_excerpt(key)} is unknown; list it in segments, utt2dur or "
                "utt2num_frames of --kaldi-directory, or import its phones first",
            )
        start, end, seconds = float(rows.min()), float(rows.max()), float(np.diff(rows).sum())
        windows.append(
            Window(call=key, start=start, end=end, speech_seconds=seconds, vector=vector)
        )
    return windows


def read_utterance_spans(
    directory: Path, spans: Mapping[str, kaldi.Span]
) -> dict[str, Float64Array]:
    """Return one row of start and end for each utterance, on its own clock."""
    durations = {}
    for name, scale in (("utt2num_frames", _FRAMES_PER_SECOND), ("utt2dur", 1)):
        path = lists.find_file(directory, name)
        for key, value in lists.read_mapping(path, "utterance duration").items():
            try:
                durations[key] = float(value) / scale
            except ValueError:
                raise BadFile(directory / name, f"the duration of {key} is not a number") from None
    for key, span in spans.items():
        if span.end < kaldi.END_OF_RECORDING:
            durations[key] = round(span.end - span.start, 7)
    return {key: np.array([[0, seconds]]) for key, seconds in durations.items()}


def _read_archive(path: Path) -> Iterator[tuple[str, list[float]]]:
    data, offset = read_bytes(path), 0
    if b" " + _BINARY_MARK not in data:
        data = decode_text(data, path).encode()
    while match := _KEY.match(data, offset):
        key = match["key"].decode(errors="backslashreplace")
        vector, offset = _parse_vector(data, match.end(), path, key)
        yield key, vector
    if data[offset:].strip():
        raise BadFile(path, "is truncated: its last key has no vector")


def _read_script(path: Path) -> Iterator[tuple[str, list[float]]]:
    read_archive_bytes = cache(read_bytes)
    for line_number, key, location in kaldi.read_script(path):
        file_name, _, offset = location.rpartition(":")
        if not (offset.isascii() and offset.isdigit()):
            file_name, offset = location, "0"
        archive_path = kaldi.resolve_script_path(path, file_name, line_number)
        data = read_archive_bytes(archive_path)
        vector, _ = _parse_vector(data, min(int(offset[:20]), len(data)), archive_path, key)
        yield key, vector


def _parse_vector(data: bytes, offset: int, path: Path, key: str) -> tuple[list[float], int]:
    """Return the vector at byte `offset`, and the offset after it."""
    name = quote_excerpt(key)
    if header := _BINARY_HEADER.match(data, offset):
        dtype = np.dtype("<f4" if header["precision"] == b"F" else "<f8")
        (size,) = struct.unpack("<I", header["size"])
        if (end := header.end() + size * dtype.itemsize) > len(data):
            raise BadFile(path, f"is truncated in the vector of {name}")
        return np.frombuffer(data, dtype, size, header.end()).tolist(), end
    if (text := _TEXT_VECTOR.match(data, offset)) and b"\n" not in text["values"].strip():
        try:
            return list(map(float, text["values"].split())), text.end()
        except ValueError:
            raise BadFile(path, f"the vector of {name} has a value that is not a number") from None
    raise BadFile(path, f"the record of {name} is not a whole vector; matrices are not embeddings")
