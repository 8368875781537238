"""Recognizers' file and message formats, by name.

`FORMATS[name].parse(data, options)` parses a whole file or one message body into segments. It is
stateless, skips interim results, and raises only `BadFile`. It returns every channel and speaker;
`select_caller_segments` filters them.

>>> (segment,) = FORMATS["ctm"].parse(b"call-1 A 0.5 0.25 AH0_B", Options(kind="phones"))
>>> segment.call, segment.channel, segment.phones.labels
('call-1', 'A', ['AH0'])
"""

from phonoprint.formats.segments import Format, Kind, Options, Segment, select_caller_segments

__all__ = ["FORMATS", "Format", "Kind", "Options", "Segment", "select_caller_segments"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_WHISPER = Format("whisper", ("words",), _JSON_SUFFIXES)

FORMATS: dict[str, Format] = {
    "mlf": Format("htk", ("phones",), (".mlf",)),
    "rec": Format("htk", ("phones",), (".rec", ".lab")),
    "allosaurus": Format("allosaurus", ("phones",), (".txt",)),
    "ctm": Format("ctm", ("phones", "words"), (".ctm",)),
    "textgrid": Format("textgrid", ("phones", "words"), (".textgrid",)),
    "pocketsphinx": Format("pocketsphinx", ("phones", "words"), _JSON_SUFFIXES),
    "jsonl": Format("jsonl", ("words",), (".jsonl",)),
    "vosk": Format("vosk", ("words",), _JSON_SUFFIXES),
    "whisper": _WHISPER,
    "faster-whisper": _WHISPER,
    "whisperx": _WHISPER,
    "deepgram": Format("deepgram", ("words",), _JSON_SUFFIXES),
    "aws": Format("aws", ("words",), _JSON_SUFFIXES),
    "google": Format("google", ("words",), _JSON_SUFFIXES),
    "azure": Format("azure", ("words",), _JSON_SUFFIXES),
    "assemblyai": Format("assemblyai", ("words",), _JSON_SUFFIXES),
    "speechmatics": Format("speechmatics", ("words",), _JSON_SUFFIXES),
    "whisper.cpp": Format("whisper_cpp", ("words",), _JSON_SUFFIXES),
    "sherpa-onnx": Format("sherpa_onnx", ("words",), _JSON_SUFFIXES),
    "transformers": Format("transformers", ("words",), _JSON_SUFFIXES),
    "json": Format("detection", ("words",), _JSON_SUFFIXES),
}
# The candidates of the format `json`: one name for each recognizer's parser.
RECOGNIZER_JSON_FORMATS = tuple(
    name
    for name, entry in FORMATS.items()
    if entry.suffixes == _JSON_SUFFIXES and name not in ("faster-whisper", "whisperx", "json")
)
