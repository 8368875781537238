"""The native `embeddings.STREAM.jsonl`: one speaker embedding per line, with its `call`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile, BadInput
from phonoprint.formats.segments import Options, normalize_call_id
from phonoprint.formats.text import read_text
from phonoprint.schemas.limits import MAX_CALL_SECONDS
from phonoprint.schemas.messages import Name, Seconds


class Window(msgspec.Struct, gc=False, kw_only=True):
    """One vector. `speech_seconds` defaults to `end - start`."""

    call: Name
    start: Seconds
    end: Seconds
    speech_seconds: Seconds | None = None
    vector: list[float]


_DECODER = msgspec.json.Decoder(Window)


def read_embeddings(path: Path) -> dict[str, Embeddings]:
    """Return the embeddings of each call in the file `path`. Raises `BadFile`."""
    windows = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                windows.append((line_number, _DECODER.decode(line)))
            except (msgspec.DecodeError, RecursionError) as error:
                is_non_finite = "NaN" in line or "Infinity" in line
                cause = "the vector contains NaN or infinity" if is_non_finite else str(error)
                raise BadFile(path, cause, line_number) from None
    if not windows:
        raise BadFile(path, "contains no vectors")
    return group_windows(windows, path)


def group_windows(
    windows: Iterable[tuple[int | None, Window]], source: Path
) -> dict[str, Embeddings]:
    """Validate pairs of line number and window, and group them by call. Raises `BadFile`."""
    options, dimension = Options(source), None
    calls: dict[str, dict[tuple[float, float], tuple[int | None, Window]]] = {}
    for line_number, window in windows:
        if len(window.vector) != (dimension := dimension or len(window.vector)):
            cause = f"the vector has {len(window.vector)} values, and the first has {dimension}"
            raise BadFile(source, f"{cause}; use one stream for each extractor", line_number)
        call_windows = calls.setdefault(normalize_call_id(window.call, options, line_number), {})
        _, other = call_windows.setdefault((window.start, window.end), (line_number, window))
        if other.vector != window.vector:
            cause = f"call {window.call} has two vectors from {window.start:g} to {window.end:g} s"
            raise BadFile(source, f"{cause}; give each call its own id", line_number)
    return {key: _convert_windows(list(items.values()), source) for key, items in calls.items()}


def format_embeddings(calls: Mapping[str, Embeddings]) -> Iterable[str]:
    """Yield a line for each vector of one stream's `calls`, keyed by call id."""
    for call_id, item in calls.items():
        times = (item.starts.tolist(), item.ends.tolist(), item.speech_seconds.tolist())
        for start, end, seconds, values in zip(*times, item.vectors, strict=True):
            vector = list(map(float, values.astype(str)))  # the shortest form of each float32
            window = Window(
                call=call_id, start=start, end=end, speech_seconds=seconds, vector=vector
            )
            yield msgspec.json.encode(window).decode() + "\n"


def _convert_windows(rows: list[tuple[int | None, Window]], source: Path) -> Embeddings:
    windows = [window for _, window in rows]
    try:
        embeddings = Embeddings.from_columns(
            [window.vector for window in windows],
            [window.start for window in windows],
            [window.end for window in windows],
            [
                window.end - window.start
                if window.speech_seconds is None
                else window.speech_seconds
                for window in windows
            ],
        )
    except BadInput as error:
        for row in rows if len(rows) > 1 else ():  # raises the error with its own line number
            _convert_windows([row], source)
        line_number, window = rows[0]
        raise BadFile(source, f"call {window.call}: {error}", line_number) from None
    if embeddings.ends[-1] - embeddings.starts.min() > MAX_CALL_SECONDS:
        cause = f"call {windows[0].call} lasts over {MAX_CALL_SECONDS // 3600} hours"
        raise BadFile(source, f"{cause}; times must be in seconds")
    return embeddings
