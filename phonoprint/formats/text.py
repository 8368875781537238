"""Text file input: plain or gzipped, with any line endings, in UTF-8 or UTF-16 with a BOM."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from phonoprint.errors import BadFile

type Rows = Iterator[tuple[int, list[str]]]
MAX_FILE_BYTES = 1 << 30  # after decompression: about 800 hours of one phone stream
_BLOCK_BYTES = 1 << 22
_GZIP_MAGIC = b"\x1f\x8b"
_DECIMAL_COMMA = re.compile(r"(?<!\S)-?\d+,\d+(?!\S)")


def read_bytes(path: Path) -> bytes:
    """Return the content of `path`, decompressed if it is gzipped. Raises `BadFile`."""
    content = io.BytesIO()
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
            while block := stream.read(_BLOCK_BYTES):
                if content.tell() + len(block) > MAX_FILE_BYTES:
                    raise BadFile(path, f"exceeds the limit of {MAX_FILE_BYTES >> 20} MiB")
                content.write(block)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(path, f"the gzip data is corrupt or truncated: {error}") from None
    except OSError as error:
        raise BadFile(path, error.strerror or str(error)) from None
    return content.getvalue()


def decode_text(data: bytes, source: Path | str) -> str:
    """Return `data` as text with `\\n` line endings and no BOM. Errors name `source`."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line_number = data.count(b"\n", 0, error.start) + 1
        raise BadFile(source, "is not valid Unicode text; save it as UTF-8", line_number) from None
    if "\0" in text:
        line_number = text.count("\n", 0, text.index("\0")) + 1
        raise BadFile(source, "contains NUL bytes; save it as UTF-8 text", line_number)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "")  # concatenated files contain several BOMs


def read_text(path: Path) -> str:
    """Return the decompressed and decoded content of `path`. Raises `BadFile`."""
    return decode_text(read_bytes(path), path)


def split_rows(text: str, comment_prefixes: tuple[str, ...] = ()) -> Rows:
    """Yield the line number and fields of each line that is neither blank nor a comment."""
    for line_number, line in enumerate(io.StringIO(text), 1):
        if (fields := line.split()) and not fields[0].startswith(comment_prefixes):
            yield line_number, fields


def read_rows(path: Path, comment_prefixes: tuple[str, ...] = ()) -> Rows:
    """Read `path` and split it as `split_rows` does."""
    return split_rows(read_text(path), comment_prefixes)


def quote_excerpt(text: str) -> str:
    """Return at most 60 characters of `text`, quoted for an error message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def create_row_error(
    source: Path | str, expected: str, fields: Iterable[str], line_number: int
) -> BadFile:
    """Return the error for a line whose `fields` do not have the `expected` syntax."""
    line = " ".join(fields)
    cause = f"expected {expected}: {quote_excerpt(line)}"
    if _DECIMAL_COMMA.search(line):
        cause += "; it has decimal commas, so write it in the C locale"
    elif " " not in line and ("," in line or ";" in line):
        cause += "; separate the fields with spaces or tabs"
    return BadFile(source, cause, line_number)
