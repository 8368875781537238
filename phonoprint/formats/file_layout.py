"""Finds input files in directory trees, and derives call and speaker ids from their paths."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from phonoprint.errors import BadFile
from phonoprint.formats.segments import Options, normalize_call_id

log = logging.getLogger(__name__)
_MAX_LISTED_NAMES = 3


def find_files(
    paths: Iterable[Path],
    suffixes: Sequence[str],
    is_readable: Callable[[Path], bool] | None = None,
) -> Iterator[Path]:
    """Yield `paths`, expanding each directory recursively. Logs the files that it leaves out.

    A file in a directory is yielded if it has one of `suffixes`, or if `is_readable` accepts it.
    """
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        files, skipped_names = [], []
        for file in list_files(path):
            if get_suffix(file) in suffixes or (is_readable and is_readable(file)):
                files.append(file)
            else:
                skipped_names.append(str(file.relative_to(path)))
        if not files:
            raise BadFile(path, f"contains no {' or '.join(suffixes[:5])} file")
        if skipped_names:
            log.warning("%s: not read, for the file type: %s", path, join_names(skipped_names))
        yield from files


def list_files(directory: Path) -> list[Path]:
    """Return the sorted files under `directory` that are not hidden. Follows symbolic links."""

    def raise_error(error: OSError) -> None:
        raise BadFile(error.filename, error.strerror or str(error))

    files: list[Path] = []
    for parent, directory_names, file_names in directory.walk(True, raise_error, True):
        ancestors = {path.resolve() for path in (parent, *parent.parents)}
        directory_names[:] = [
            name
            for name in directory_names
            if not name.startswith(".") and (parent / name).resolve() not in ancestors
        ]
        files += (parent / name for name in file_names if not name.startswith("."))
    return sorted(files)


def join_names(names: Sequence[str]) -> str:
    """Return the first of `names` and the count of the rest, for a log message."""
    omitted_count = len(names) - _MAX_LISTED_NAMES
    remainder = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + remainder


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def derive_call_id(path: Path) -> str:
    """Return the call id in a file name: `call-1` for `call-1.wav.json.gz`."""
    stem = Path(re.sub(r"(?i)\.gz$", "", path.name)).stem
    return normalize_call_id(re.sub(r"(?i)\.(wav|mp3|flac)$", "", stem), Options(path))


class SpeakerDirectories:
    """Derives ids for `files` that are sorted into one directory for each speaker.

    The speaker's directory is `level` below the one of `roots` that contains the file, or is the
    file's own directory if that is higher. Without `level` it is 1, unless that is ambiguous.
    """

    def __init__(self, roots: Sequence[Path], files: Sequence[Path], level: int | None) -> None:
        self._directories: dict[Path, Sequence[str]] = {}  # the speaker's, then those below it
        for root in filter(Path.is_dir, roots):
            parts_by_file = {
                file: (root.absolute().name, *file.relative_to(root).parent.parts)
                for file in files
                if file.is_relative_to(root)
            }
            if level is None:
                _check_default_level(root, list(parts_by_file.values()))
            for file, parts in parts_by_file.items():
                self._directories[file] = parts[
                    min(1 if level is None else level, len(parts) - 1) :
                ]

    def get_speaker(self, path: Path) -> str:
        """Return the speaker id of the file `path`."""
        return normalize_call_id(self._get_directories(path)[0], Options(path))

    def get_session(self, path: Path) -> str | None:
        """Return an id for the directory of `path`, if that is below the speaker's."""
        names = self._get_directories(path)
        return normalize_call_id("-".join(names), Options(path)) if len(names) > 1 else None

    def get_call_id(self, path: Path) -> str:
        """Return `SPEAKER[-SESSION]-CALL`, which is unique even if several files are `1.wav`."""
        prefix = f"{self.get_session(path) or self.get_speaker(path)}-"
        return normalize_call_id(prefix + derive_call_id(path).removeprefix(prefix), Options(path))

    def _get_directories(self, path: Path) -> Sequence[str]:
        return self._directories.get(path) or [path.absolute().parent.name]


def _check_default_level(root: Path, directories: list[tuple[str, ...]]) -> None:
    """Report nested directories, in which the level of the speakers cannot be known."""
    if all(len(parts) <= 2 for parts in directories):
        return
    names = sorted({parts[1] for parts in directories if len(parts) > 1})
    remedy = "--speaker-level 2 if their subdirectories are the speakers"
    if len(names) == 1:
        cause = f"has only the directory {names[0]}; pass --speaker-level 1 if that is a speaker"
        raise BadFile(root, f"{cause}, or 2 if its subdirectories are")
    log.warning("%s: the speakers are %s; pass %s", root, join_names(names), remedy)
