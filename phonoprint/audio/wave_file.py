"""Opens a sound file for libsndfile, and corrects a WAV header that a recorder did not finish."""

import io
import logging
import os
import struct
from pathlib import Path
from typing import BinaryIO

from phonoprint.errors import BadFile

log = logging.getLogger(__name__)
_CHUNK_HEADER = struct.Struct("<4sI")  # the id and size
_SIZE = struct.Struct("<I")
_RIFF_HEADER_BYTES, _RIFF_SIZE_OFFSET = 12, 4
_MAX_SIZE = 0xFFFFFFFF
_MIN_PLACEHOLDER_SIZE = 0x7FFF0000  # a writer to a pipe declares about the largest size


class CorrectedFile(io.FileIO):
    """A file whose bytes at the offsets of `corrections` are read as the corresponding values."""

    def __init__(self, path: Path, corrections: dict[int, int]) -> None:
        # Opened by descriptor, so that soundfile does not infer a format from the name.
        super().__init__(os.open(path, os.O_RDONLY))
        self._corrections = corrections

    def readinto(self, buffer: memoryview, /) -> int:  # type: ignore[override]
        start = self.tell()
        byte_count = super().readinto(buffer) or 0
        for offset, value in self._corrections.items():
            if start <= offset < start + byte_count:
                memoryview(buffer)[offset - start] = value
        return byte_count


def find_header_corrections(path: Path) -> dict[int, int]:
    """Return the bytes, by offset, that make a WAV file's header cover all of its samples.

    Logs a truncated file. Raises `BadFile` for several concatenated files.
    """
    with path.open("rb") as file:
        header, file_size = file.read(_RIFF_HEADER_BYTES), path.stat().st_size
        if not (header.startswith(b"RIFF") and header.endswith(b"WAVE")):
            return {}
        offset = _RIFF_HEADER_BYTES
        while True:
            if (chunk := _read_chunk_header(file, offset)) is None:
                return {}
            chunk_id, size = chunk
            offset += _CHUNK_HEADER.size
            if chunk_id == b"data":
                break
            offset += size + size % 2
        available = file_size - offset
        if available < size < _MIN_PLACEHOLDER_SIZE:
            log.warning("%s is truncated: it has %d of %d bytes of audio", path, available, size)
        if size >= available - _CHUNK_HEADER.size:
            return {}
        for next_offset in {offset + size, offset + size + size % 2}:  # some writers do not pad
            chunk_id, next_size = _read_chunk_header(file, next_offset) or (b"", file_size)
            if chunk_id == b"RIFF":
                raise BadFile(path, "is several WAV files, concatenated; save each call separately")
            is_chunk = (
                chunk_id.replace(b"_", b"").strip().isalnum() and next_size < available - size
            )
            if is_chunk or (size and chunk_id.startswith((b"ID3", b"TAG"))):
                return {}
    sizes = {_RIFF_SIZE_OFFSET: file_size - _CHUNK_HEADER.size, offset - _SIZE.size: available}
    return {
        offset + index: value
        for offset, size in sizes.items()
        for index, value in enumerate(_SIZE.pack(min(size, _MAX_SIZE)))
    }


def _read_chunk_header(file: BinaryIO, offset: int) -> tuple[bytes, int] | None:
    file.seek(offset)
    data = file.read(_CHUNK_HEADER.size)
    return _CHUNK_HEADER.unpack(data) if len(data) == _CHUNK_HEADER.size else None
