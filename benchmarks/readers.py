"""Each parser's CPU time on one message and on large files, to show that it is linear."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from phonoprint.folder import DataFolder
from phonoprint.formats import FORMATS, Kind, Options

# Token counts. A message of 0.5 s contains about six phones.
_MESSAGE_SIZE, _SMALL_FILE_SIZE, _LARGE_FILE_SIZE = 6, 6_000, 120_000


class Token(NamedTuple):
    """A phone or a word, with times in seconds."""

    text: str
    start: float
    end: float


Writer = Callable[[Sequence[Token]], str]


def _create_text_writer(format_line: Callable[..., str], header: str = "") -> Writer:
    """Return a writer of one line per token, after `header` formatted with the token count."""
    return lambda tokens: (
        header.format(len(tokens)) + "".join(format_line(*token) + "\n" for token in tokens)
    )


def _create_json_writer(
    build_item: Callable[..., Any], build_document: Callable[[list[Any]], Any]
) -> Writer:
    """Return a writer of one JSON document per message of tokens."""
    return lambda tokens: "\n".join(
        json.dumps(build_document([build_item(*token) for token in message_tokens]))
        for message_tokens in batched(tokens, _MESSAGE_SIZE, strict=False)
    )


def _create_word_builder(confidence_key: str) -> Callable[..., Any]:
    return lambda text, start, end: {"word": text, "start": start, "end": end, confidence_key: 0.9}


_CTM_WRITER = _create_text_writer(
    lambda text, start, end: f"call 1 {start} {end - start:.2f} {text} 0.9"
)
_POCKETSPHINX_WRITER = _create_json_writer(
    lambda text, start, end: {"b": start, "d": round(end - start, 2), "p": 0.9, "t": text},
    lambda items: {"b": items[0]["b"], "d": 0.5, "t": "", "w": items},
)
WRITERS: dict[tuple[str, Kind], Writer] = {
    ("rec", "phones"): _create_text_writer(
        lambda text, start, end: f"{start * 1e7:.0f} {end * 1e7:.0f} {text} -51.5"
    ),
    ("ctm", "phones"): _CTM_WRITER,
    ("allosaurus", "phones"): _create_text_writer(lambda text, start, _: f"{start} 0.045 {text}"),
    ("textgrid", "phones"): _create_text_writer(
        lambda text, start, end: f'{start}\n{end}\n"{text}"',
        header='"ooTextFile" "TextGrid" 0 1 <exists> 1 "IntervalTier" "phones" 0 1 {}\n',
    ),
    ("pocketsphinx", "phones"): _POCKETSPHINX_WRITER,
    ("ctm", "words"): _CTM_WRITER,
    ("pocketsphinx", "words"): _POCKETSPHINX_WRITER,
    ("jsonl", "words"): _create_json_writer(
        _create_word_builder("confidence"), lambda items: {"start": 0, "end": 1, "words": items}
    ),
    ("vosk", "words"): _create_json_writer(
        _create_word_builder("conf"), lambda items: {"result": items}
    ),
    ("whisper", "words"): _create_json_writer(
        _create_word_builder("probability"), lambda items: {"segments": [{"words": items}]}
    ),
    ("deepgram", "words"): _create_json_writer(
        _create_word_builder("confidence"),
        lambda items: {"is_final": True, "channel": {"alternatives": [{"words": items}]}},
    ),
    ("aws", "words"): _create_json_writer(
        lambda text, start, end: {
            "Content": text,
            "StartTime": start,
            "EndTime": end,
            "Confidence": 0.9,
        },
        lambda items: {"Transcript": {"Results": [{"Alternatives": [{"Items": items}]}]}},
    ),
    ("google", "words"): _create_json_writer(
        lambda text, start, end: {"word": text, "startTime": f"{start}s", "endTime": f"{end}s"},
        lambda items: {"results": [{"isFinal": True, "alternatives": [{"words": items}]}]},
    ),
    ("azure", "words"): _create_json_writer(
        lambda text, start, end: {
            "Word": text,
            "Offset": round(start * 1e7),
            "Duration": round((end - start) * 1e7),
        },
        lambda items: {"RecognitionStatus": "Success", "NBest": [{"Words": items}]},
    ),
}


def _measure_cpu_seconds(action: Callable[[], object], repeat_count: int) -> float:
    """Return the CPU seconds per call of `action`, in the fastest of three runs."""
    durations = []
    for _ in range(3):
        start_time = time.process_time()
        for _ in range(repeat_count):
            action()
        durations.append((time.process_time() - start_time) / repeat_count)
    return min(durations)


def measure_readers(shared_directory: Path) -> Iterator[tuple[str, str, str]]:
    """Yield each parser's cost, and the time to load the corpus's calls if it is present."""
    tokens = [
        Token(f"P{index % 40}", round(index * 0.08, 2), round(index * 0.08 + 0.08, 2))
        for index in range(_LARGE_FILE_SIZE)
    ]
    repeat_counts = {_MESSAGE_SIZE: 500, _SMALL_FILE_SIZE: 2, _LARGE_FILE_SIZE: 1}
    for (name, kind), write_tokens in WRITERS.items():
        message_cost, small_file_cost, large_file_cost = (
            1e6 * _measure_cpu_seconds(parse_body, repeat_count)
            for size, repeat_count in repeat_counts.items()
            for body in [write_tokens(tokens[:size]).encode()]
            for parse_body in [partial(FORMATS[name].parse, body, Options(kind=kind))]
        )
        measurement = (
            f"{message_cost:.0f} µs a message; "
            f"{small_file_cost / _SMALL_FILE_SIZE:.2f} µs a token at {_SMALL_FILE_SIZE:,}, "
            f"{large_file_cost / _LARGE_FILE_SIZE:.2f} at {_LARGE_FILE_SIZE:,}"
        )
        yield f"Read {name} {kind}", measurement, "linear"
    if (path := shared_directory / "corpus/calls").is_dir():
        start_cpu, start_time = time.process_time(), time.perf_counter()
        calls = [
            call for name in ("train", "dev") for call in DataFolder(path / name).calls.values()
        ]
        cpu_seconds, seconds = time.process_time() - start_cpu, time.perf_counter() - start_time
        phone_count = sum(len(phones) for call in calls for phones in call.streams.values())
        measurement = f"{seconds:.2f} s, {cpu_seconds:.2f} s of CPU, for {phone_count:,} phones"
        yield "Read calls/train and calls/dev", measurement, "1.5 s"


if __name__ == "__main__":
    for row in measure_readers(Path("../shared")):
        print(*row, sep="\t")
