"""The export file: one `Portable` record on each line, in JSON."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from phonoprint.errors import BadFile
from phonoprint.schemas.codec import JSON, Codec, InvalidMessageError
from phonoprint.schemas.control import MAX_CONTROL_BYTES, Portable

_RECORDS: Codec[Portable] = Codec(Portable, max_bytes=MAX_CONTROL_BYTES)


def write_records(path: Path, records: Iterable[Portable]) -> int:
    """Create `path` with mode 0600, and return the record count. A failure deletes the file."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise BadFile(path, f"cannot create it: {error.strerror}") from None
    record_count = 0
    try:
        with os.fdopen(descriptor, "wb") as file:
            for record in records:
                file.write(msgspec.json.encode(record) + b"\n")
                record_count += 1
    except BaseException:
        path.unlink()
        raise
    return record_count


def read_records(path: Path, *, watchlist: bool) -> Iterator[Portable]:
    """Yield the records. Raises `BadFile` if one is invalid or has the other `watchlist` value."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = iter(lambda: file.readline(MAX_CONTROL_BYTES + 1), "")
            for line_number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parse_record(line, watchlist, path, line_number)
    except OSError as error:
        raise BadFile(path, f"cannot read it: {error.strerror}") from None


def _parse_record(line: str, watchlist: bool, path: Path, line_number: int) -> Portable:
    try:
        record = _RECORDS.decode(line.encode(), JSON)
    except (InvalidMessageError, UnicodeError) as error:
        raise BadFile(path, f"not an export record in UTF-8 JSON: {error}", line_number) from None
    if record.watchlist != watchlist:
        group = "watchlist" if record.watchlist else "speakers"
        raise BadFile(path, f"this line is for `phonoprint {group} import`", line_number)
    return record
