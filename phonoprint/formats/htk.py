"""HTK label files (`.rec`, `.lab`) and master label files. The HTK Book, chapter 6.

    #!MLF!#
    "*/call.rec"
    start end label [log_likelihood] [word ...]
    .

Times are in 100 ns ticks. A label file has only the label lines. Of several hypotheses separated
by `///` the first is read, and of a context-dependent phone (`a-b+c`) the center phone.
"""

import math
import re
from functools import lru_cache

import numpy as np

from phonoprint.arrays import RecordArray
from phonoprint.data.call import Phones
from phonoprint.formats import htk_scan
from phonoprint.formats.segments import Options, Segment, normalize_call_id, validate_label
from phonoprint.formats.text import create_row_error, decode_text, quote_excerpt

_ERROR_MESSAGES = {
    htk_scan.MISSING_FIELDS: "expected `start end label [log_likelihood]`",
    htk_scan.INVALID_TIMES: "start and end must be counts of 100 ns ticks, in that order",
    htk_scan.INVALID_SCORE: "the log-likelihood is not a valid number",
    htk_scan.MISSING_SCORE: "only some labels of this call have a log-likelihood",
    htk_scan.OUT_OF_ORDER: "the times decrease",
    htk_scan.TOO_MANY_LABELS: f"there are over {htk_scan.MAX_DISTINCT_LABELS} distinct labels",
}
_ESCAPE = re.compile(rb"\\([0-3][0-7][0-7]|.)")
_PHONE_IN_CONTEXT = re.compile(r"(?:\w[^-+]*-)?(?P<phone>\w[^-+]*)(?:\+\w[^-+]*)?")
_FILE_NAME = re.compile(rb"""(["'])(?P<quoted>.+)\1|(?P<bare>[^\s"']+\.(?:rec|lab))""")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return one segment of phones for each call. The segments share one alphabet."""
    text = decode_text(data, options.source).encode() + b"\n"
    line_count = text.count(b"\n")
    starts, ends, scores = np.empty(line_count), np.empty(line_count), np.empty(line_count)
    label_ids = np.empty(line_count, np.int32)
    phone_count, error_code, line_number, labels, control_lines = htk_scan.scan_lines(
        np.frombuffer(text, np.uint8), starts, ends, scores, label_ids
    )
    if error_code:
        line = quote_excerpt(text.split(b"\n", line_number)[line_number - 1].decode())
        raise options.create_error(f"{_ERROR_MESSAGES[error_code]}: {line}", line_number)
    alphabet = [
        validate_label(_parse_label(text[start_byte:end_byte]), options, line_number)
        for start_byte, end_byte, line_number, _ in labels.tolist()
    ]
    segments = []
    for call_id, rows in _split_calls(text, control_lines, phone_count, options).items():
        has_scores = rows.stop > rows.start and not math.isnan(scores[rows.start])
        log_likelihoods = scores[rows] if has_scores else None
        phones = Phones(alphabet, label_ids[rows], starts[rows], ends[rows], log_likelihoods)
        segments.append(Segment(call_id, phones=phones))
    return segments


def _split_calls(
    text: bytes, control_lines: RecordArray, phone_count: int, options: Options
) -> dict[str | None, slice]:
    """Return the phone index range of each call, as `control_lines` delimit them."""
    calls: dict[str | None, slice] = {}
    call_id, first_index, is_alternative, is_master_file = None, 0, False, False
    for start_byte, end_byte, line_number, phone_index in control_lines.tolist():
        line = text[start_byte:end_byte].strip()
        if line.startswith(b"#"):
            is_master_file |= line == b"#!MLF!#"
            continue
        file_name = _FILE_NAME.fullmatch(line)
        if not file_name and line not in (b".", b"///"):
            expected = '`start end label`, a quoted file name or "."'
            raise create_row_error(options.source, expected, [line.decode()], line_number)
        if call_id is not None and file_name:
            raise options.create_error(f'call {call_id} is not terminated by "."', line_number)
        if not is_alternative and (call_id is not None or phone_index > first_index):
            if call_id is None and (is_master_file or calls or file_name):
                cause = "the labels above this line follow no quoted file name"
                raise options.create_error(cause, line_number)
            calls[call_id] = slice(first_index, phone_index)
        first_index, is_alternative = phone_index, line == b"///"
        if line == b".":
            call_id = None
        elif file_name:
            separator = b"/" if b"/" in line else b"\\"
            name = _unescape_text((file_name["quoted"] or file_name["bare"]).split(separator)[-1])
            call_id = normalize_call_id(name.rpartition(".")[0] or name, options, line_number)
            if call_id in calls:
                raise options.create_error(f"call {call_id} appears twice", line_number)
    if options.is_whole_file and call_id is not None:
        raise options.create_error(f'is truncated: call {call_id} is not terminated by "."')
    if not is_alternative and (call_id is not None or phone_count > first_index):
        if call_id is None and (is_master_file or calls):
            raise options.create_error("the last labels follow no quoted file name")
        calls[call_id] = slice(first_index, phone_count)
    return calls


def _unescape_text(text: bytes, octal_only: bool = False) -> str:
    def replace_escape(match: re.Match[bytes]) -> bytes:
        if len(match[1]) == 3:
            return bytes([int(match[1], 8)])
        return match[0] if octal_only else match[1]

    return _ESCAPE.sub(replace_escape, text).decode(errors="backslashreplace")


@lru_cache(maxsize=4096)
def _parse_label(field: bytes) -> str:
    if len(field) > 2 and field[0] == field[-1] and field[0] in b"\"'":
        return _unescape_text(field[1:-1])
    # X-SAMPA has labels such as `r\` and `r\``, so a backslash escapes only what HTK escapes.
    label = _unescape_text(field, octal_only=not re.search(rb"""\\[\\"']""", field))
    match = _PHONE_IN_CONTEXT.fullmatch(label)
    return match["phone"] if match else label
