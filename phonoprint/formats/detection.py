"""Detects which recognizer wrote a JSON file, by running each recognizer's parser on it."""

from contextlib import suppress
from dataclasses import replace

from phonoprint.errors import BadFile
from phonoprint.formats import FORMATS, RECOGNIZER_JSON_FORMATS
from phonoprint.formats.documents import FormatMismatchError
from phonoprint.formats.segments import Options, Segment

_MAX_PROBED_BODY_BYTES = 1 << 16  # bounds the cost of rejecting a message


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of `data`, in whichever JSON format it has."""
    return FORMATS[detect_json_format(data, options)].parser(data, options)


def detect_json_format(data: bytes, options: Options) -> str:
    """Return the only format that finds words in `data`, or any that accepts it if none does.

    Raises `BadFile` if several formats find words, or none accepts `data`.

    >>> detect_json_format(b'{"chunks": [{"text": "Hi", "timestamp": [0, 1]}]}', Options())
    'transformers'
    """
    probe_options = replace(options, is_probe=True)
    names, wordless_names, errors = list[str](), list[str](), dict[str, BadFile]()
    mismatches: list[BadFile] = []
    for name in RECOGNIZER_JSON_FORMATS:
        try:
            segments = FORMATS[name].parser(data, probe_options)
            (names if segments else wordless_names).append(name)
        except FormatMismatchError as error:
            mismatches.append(error)
        except BadFile as error:
            errors[name] = error
    if len(names) > 1:
        raise options.create_error(f"fits several formats ({', '.join(names)}); pass --format")
    if names:
        return names[0]
    with suppress(BadFile):  # last, because Whisper's segments have all of its required fields
        if FORMATS["jsonl"].parser(data, probe_options):
            return "jsonl"
    if len({error.cause for error in errors.values()}) > 1:
        causes = "; ".join(f"as {name}, {error.cause}" for name, error in errors.items())
        raise options.create_error(f"no format can read it: {causes}")
    if errors:
        raise next(iter(errors.values()))
    if wordless_names:
        return wordless_names[0]
    if _count_path_levels(closest := max(mismatches, key=_count_path_levels)) > 1:
        raise options.create_error(f"fits no JSON format; the closest fails: {closest.cause}")
    raise options.create_error(
        "has no word times in any JSON format; enable them (Vosk: SetWords(True); OpenAI's API: "
        'timestamp_granularities; transformers: return_timestamps="word"), or pass --format to '
        "see the field that does not match"
    )


def _count_path_levels(error: BadFile) -> int:
    """Return the depth of the invalid field that `error` cites, or 0 if it cites none."""
    expectation, _, path = error.cause.partition(" - at `$")
    if "Expected `null`" in expectation:  # a field that only other formats have
        return 0
    return path.count(".") + path.count("[")


def suggest_format(data: bytes, options: Options, error: BadFile) -> BadFile:
    """Return `error`, or one that names the right format if another parser finds words."""
    if options.is_whole_file or len(data) <= _MAX_PROBED_BODY_BYTES:
        with suppress(BadFile):
            name = detect_json_format(data, options)
            if FORMATS[name].parser(data, replace(options, is_probe=True)):
                return options.create_error(f"has another format; set the format to {name}")
    return error
