"""The output of transformers' speech recognition pipeline, with `return_timestamps="word"`.

Each of `chunks` is a word with a `timestamp` pair. The last end is null if the audio stops inside
a word. There are no confidences.
"""

import re

import msgspec

from phonoprint.formats.documents import (
    Document,
    DocumentDecoder,
    convert_documents,
    create_word_times_error,
    join_results,
)
from phonoprint.formats.segments import Options, Segment
from phonoprint.formats.tokens import Token, build_word_segments, join_subwords

_SETTING = 'return_timestamps="word"'
_SEVERAL_WORDS = re.compile(r"\w\W*\s\W*\w")
_UNFINISHED_WORD_SECONDS = 0.3
_MIN_RESTART_SECONDS = 1.0  # some versions count each 30 s window from 0


class _Chunk(msgspec.Struct, gc=False):
    text: str
    timestamp: tuple[float | None, float | None]


class _Output(Document, gc=False):
    text: str | None = None
    chunks: list[_Chunk] | None = None


_DECODER = DocumentDecoder(_Output, "transformers")


def parse(data: bytes, options: Options) -> list[Segment]:
    """Return the words of the pipeline's output."""
    outputs = convert_documents(_DECODER.decode_documents(data, options), options, _convert_output)
    return join_results([window for windows in outputs for window in windows], options)


def _convert_output(output: _Output, options: Options) -> list[list[Segment]]:
    """Return the segments of each run of chunks in which the times increase."""
    if output.chunks is None:
        if output.text:
            raise create_word_times_error(options, _SETTING, is_text_only=True)
        raise _DECODER.create_format_error(options, "it has no `chunks`")
    texts = [chunk.text for chunk in output.chunks]
    has_characters = " " in texts and max(map(len, texts)) == 1
    if has_characters or any(_SEVERAL_WORDS.search(text[:200]) for text in texts):
        raise create_word_times_error(options, _SETTING)
    windows: list[list[Token]] = [[]]
    previous_start = 0.0
    for chunk in output.chunks:
        start, end = chunk.timestamp
        if start is not None:
            if start < previous_start - _MIN_RESTART_SECONDS:
                windows.append([])
            end = round(start + _UNFINISHED_WORD_SECONDS, 7) if end is None else end
            previous_start = start
        windows[-1].append(Token(chunk.text, start, end))
    return [build_word_segments(join_subwords(tokens), options) for tokens in windows]
