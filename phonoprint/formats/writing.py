"""Serializers for the native files of a data directory. Each yields newline-terminated text."""

import re
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.data.call import Phones
from phonoprint.formats.htk_scan import TICKS_PER_SECOND
from phonoprint.schemas.messages import Utterance

_SPECIAL_CHARACTER = re.compile(r"""[\s\x00-\x1f/\\"'\ufeff]""")


def format_mlf(calls: Mapping[str, Phones]) -> Iterable[str]:
    """Yield an HTK master label file for one stream's phones, keyed by call id."""
    yield "#!MLF!#\n"
    for call_id, phones in calls.items():
        labels = list(map(_format_htk_label, phones.alphabet))
        columns = [
            _format_ticks(phones.starts),
            _format_ticks(phones.ends),
            list(map(labels.__getitem__, phones.ids.tolist())),
        ]
        if phones.log_likelihoods is not None:
            columns.append(list(map(repr, phones.log_likelihoods.tolist())))
        lines = map(" ".join, zip(*columns, strict=True))
        yield "\n".join([f'"*/{_escape_text(call_id)}.rec"', *lines, ".\n"])


def format_rttm(speech: Mapping[str, Float64Array]) -> Iterable[str]:
    """Yield an RTTM line for each of the caller's speech segments, keyed by call id."""
    for call_id, segments in speech.items():
        # An empty segment encodes a call without speech; an absent call would be all speech.
        for start, end in segments.tolist() or [(0.0, 0.0)]:
            times = f"{round(start, 7)} {round(end - start, 7)}"
            yield f"SPEAKER {call_id} 1 {times} <NA> <NA> caller <NA> <NA>\n"


def format_utterances(utterances: Iterable[tuple[str, Utterance]]) -> Iterable[str]:
    """Yield a `words.jsonl` line for each pair of call id and utterance."""
    for call_id, utterance in utterances:
        line = {"call": call_id, **msgspec.to_builtins(utterance)}
        yield msgspec.json.encode(line).decode() + "\n"


def format_table(rows: Iterable[Iterable[str]]) -> Iterable[str]:
    """Yield a line of space-separated fields for each row."""
    return (" ".join(row) + "\n" for row in rows)


def _format_ticks(seconds: Float64Array) -> list[str]:
    return list(map(str, np.rint(seconds * TICKS_PER_SECOND).astype(np.int64).tolist()))


def _escape_text(text: str) -> str:
    return _SPECIAL_CHARACTER.sub(
        lambda match: "".join(f"\\{byte:03o}" for byte in match[0].encode()), text
    )


def _format_htk_label(label: str) -> str:
    # Quotes keep a label such as `a-b` from being read as a context-dependent phone.
    escaped = _escape_text(label)
    return f'"{escaped}"' if "-" in label or "+" in label[1:-1] else escaped
