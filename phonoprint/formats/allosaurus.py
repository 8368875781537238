"""Allosaurus with `--timestamp=True`: `start duration phone`, in seconds.

With `--topk` a line continues with `(probability) phone (probability) ...`; the first phone is
read. For a directory, each WAV file's phones follow a line `#name.wav`, or the name prefixes their
first line. Every phone has the duration of the analysis window, and there are no silences.
"""

import re

from phonoprint.formats.segments import Options, Segment, normalize_call_id
from phonoprint.formats.text import create_row_error, decode_text, split_rows
from phonoprint.formats.tokens import build_phones, compute_end_time

_PROBABILITY = 3  # the field index of the first `--topk` probability
_FILE_NAME = re.compile(r"#? ?(?P<name>.+?)\.wav(?: |$)", re.IGNORECASE)


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return one segment of phones for each call."""
    calls: dict[str | None, tuple[list[str], list[float], list[float]]] = {}
    call_id = None
    text = decode_text(data, options.source)
    has_names = ".wav" in text.lower()
    for line_number, fields in split_rows(text):
        if has_names and (match := _FILE_NAME.match(" ".join(fields))):
            call_id = normalize_call_id(match["name"], options, line_number)
            if call_id in calls and options.is_whole_file:
                raise options.create_error(f"call {call_id} appears twice", line_number)
            fields = match.string[match.end() :].split()
        elif fields[0][0] == "#":
            continue
        labels, starts, ends = calls.get(call_id) or calls.setdefault(call_id, ([], [], []))
        if not fields:
            continue
        try:
            start_field, duration_field, label = fields[:3]
            start, duration = float(start_field), float(duration_field)
            if len(fields) > _PROBABILITY and not fields[_PROBABILITY].startswith("("):
                raise ValueError
        except ValueError:
            expected = "`start duration phone`, the output of `--timestamp=True`"
            raise create_row_error(options.source, expected, fields, line_number) from None
        if starts and start < starts[-1]:
            cause = "the times decrease; precede each call's phones with a line `#NAME.wav`"
            raise options.create_error(cause, line_number)
        labels.append(label)
        starts.append(start)
        ends.append(compute_end_time(start, duration, options, line_number))
    return [
        Segment(call_id, phones=build_phones(labels, starts, ends, None, options))
        for call_id, (labels, starts, ends) in calls.items()
    ]
