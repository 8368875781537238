"""sherpa-onnx's streaming and offline results (`AsJsonString` in sherpa-onnx/csrc).

A result lists subword `tokens` and their start times, which count from its `start_time`. A
streaming result is interim until `is_final`. Only the servers set that field, so in a file without
it the last result of each `segment` is final.
"""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from phonoprint.formats.byte_tokens import decode_byte_tokens
from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    convert_documents,
    create_word_times_error,
    join_results,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, join_subwords

_END_OF_STREAM = re.compile(rb"^Done!?\s*$", re.MULTILINE)  # the servers' last message
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MAX_TOKEN_SECONDS = 0.3  # for models that report no durations


class _Result(Document, gc=False):
    text: str = ""
    tokens: list[str] | None = None
    timestamps: list[float] | None = None
    durations: Sequence[float] = ()
    ys_probs: Sequence[float] = ()  # log-probabilities, as in the next field
    ys_log_probs: Sequence[float] = ()
    start_time: float = 0.0
    segment: int = 0
    is_final: bool = True


_DECODER = DocumentDecoder(_Result, "sherpa-onnx")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the final words of sherpa-onnx results."""
    results = _DECODER.decode_documents(_END_OF_STREAM.sub(b"", data), options)
    if any(not item.error and (item.tokens is None or item.timestamps is None) for item in results):
        raise _DECODER.create_format_error(options, "it has no `tokens` and `timestamps`")
    finals = [result for result in results if result.is_final]
    if options.is_whole_file and not finals:
        finals = [list(group)[-1] for _, group in groupby(results, attrgetter("segment"))]
    return join_results(convert_documents(finals, options, _convert_result), options)


def _convert_result(result: _Result, options: Options) -> list[Segment]:
    texts, starts = result.tokens or [], result.timestamps or []
    if not starts and result.text.strip():
        raise create_word_times_error(options, "a model that reports timestamps: transducer or CTC")
    if not starts:
        return []
    if len(starts) != len(texts):
        raise options.create_error(f"has {len(texts)} tokens but {len(starts)} timestamps")
    log_probabilities = result.ys_probs or result.ys_log_probs
    tokens = []
    for index, start in enumerate(starts):
        end = min([start + _MAX_TOKEN_SECONDS, *starts[index + 1 : index + 2]])
        if len(result.durations) == len(starts):
            end = start + result.durations[index]
        confidence = None
        if len(log_probabilities) == len(starts):
            confidence = math.exp(min(log_probabilities[index], 0.0))
        start_time, end_time = (round(result.start_time + time, 7) for time in (start, end))
        tokens.append(Token("", start_time, end_time, confidence))
    pieces = [
        bytes.fromhex(match[1]) if (match := _BYTE_TOKEN.fullmatch(text)) else text.encode()
        for text in texts
    ]
    return build_word_segments(join_subwords(decode_byte_tokens(tokens, pieces)), options)
