"""`phonoprint import` and `phonoprint simulate`: commands that create a data directory."""

import dataclasses
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phonoprint.errors import BadFile, BadInput
lazy from phonoprint.data.directory_writer import Additions, add_calls
lazy from phonoprint.data.importer import ImportJob
lazy from phonoprint.data.simulator import write_simulated_data
lazy from phonoprint.formats import FORMATS, Options, file_layout, kaldi_vectors, lists, sources

ReplaceOption = Annotated[bool, Option("--replace", help="Overwrite existing calls.")]
SpeakerDirectoriesOption = Annotated[
    bool, Option("--speaker-folders", help="Write utt2spk: each directory in PATH is a speaker.")
]
SpeakerLevelOption = Annotated[
    int | None, Option(min=0, help="As --speaker-folders, for directories this far below PATH.")
]
EnrollOption = Annotated[
    bool, Option("--enroll", help="As --speaker-folders, and list each speaker's calls in enroll.")
]
_VECTOR_FORMAT = "kaldi-vectors"
_KALDI_LISTS = ("segments", "utt2spk", "spk2utt", "utt2dur", "utt2num_frames")
_FORMAT_HELP = (
    "Phones: mlf, rec, allosaurus. Either: ctm, textgrid, pocketsphinx. Words: vosk, whisper, "
    "faster-whisper, whisperx, whisper.cpp, sherpa-onnx, transformers, deepgram, aws, google, "
    f"azure, assemblyai, speechmatics, jsonl. Embeddings: {_VECTOR_FORMAT}. "
    "Default: detected from the suffix, and from the content of JSON."
)


def import_files(
    paths: Annotated[list[Path], Argument(help="A recognizer's files, or directories of them.")],
    output_directory: Annotated[
        Path, Option("--into", help="The data directory to create or extend.")
    ],
    format: Annotated[str | None, Option(help=_FORMAT_HELP)] = None,
    stream: Annotated[str | None, Option(help="Import phones as this stream, such as en.")] = None,
    words: Annotated[bool, Option("--words", help="Import words.")] = False,
    embeddings: Annotated[
        str | None, Option(help="Import Kaldi's vectors or Vosk's spk as this stream.")
    ] = None,
    channel: Annotated[str | None, Option(help="The caller's channel.")] = None,
    speaker: Annotated[str | None, Option(help="The caller's label in a diarized file.")] = None,
    tier: Annotated[str | None, Option(help="The TextGrid tier to read.")] = None,
    symbols: Annotated[Path | None, Option(help="Kaldi's phones.txt or words.txt.")] = None,
    kaldi_directory: Annotated[
        Path | None,
        Option(
            exists=True, file_okay=False, help="Has segments and utt2spk. Default: beside PATH."
        ),
    ] = None,
    speaker_directories: SpeakerDirectoriesOption = False,
    speaker_level: SpeakerLevelOption = None,
    enroll: EnrollOption = False,
    replace: ReplaceOption = False,
) -> None:
    """Convert a recognizer's files to a data directory."""
    suffixes = {name: entry.suffixes for name, entry in FORMATS.items()}
    suffixes[_VECTOR_FORMAT] = kaldi_vectors.SUFFIXES
    format_name = format.lower() if format else _detect_format(paths, suffixes, stream is not None)
    if format_name not in suffixes:
        raise BadInput(f"unknown format {format_name}; expected one of {', '.join(suffixes)}")
    files = list(file_layout.find_files(paths, suffixes[format_name]))
    kaldi_directory = kaldi_directory or _find_kaldi_directory(paths)
    has_listed_speakers = kaldi_directory and lists.read_speakers(kaldi_directory)
    layout = None
    if speaker_directories or speaker_level is not None or (enroll and not has_listed_speakers):
        layout = file_layout.SpeakerDirectories(paths, files, speaker_level)
    job = ImportJob(
        files=files,
        kaldi_directory=kaldi_directory,
        speaker_directories=layout,
        channel=channel,
        speaker=speaker,
        options=Options(symbols=sources.read_symbol_table(symbols) if symbols else {}, tier=tier),
    )
    if format_name == _VECTOR_FORMAT:
        if words or channel or speaker or not (name := embeddings or stream):
            raise BadInput(
                "for vectors pass --embeddings NAME, and no --words, --channel or --speaker"
            )
        additions = job.read_kaldi_vectors(name, output_directory)
    else:
        kinds = FORMATS[format_name].kinds
        words = words or (stream is None and kinds == ("words",))
        if stream is None and not words:
            alternative = ", or --words for words" if "words" in kinds else ""
            raise BadInput(f"pass --stream NAME for phones{alternative}")
        if words and stream is not None and (format_name == "ctm" or tier):
            raise BadInput(
                "a CTM file or a tier contains phones or words; pass --stream or --words"
            )
        additions = job.read_recognizer_output(format_name, stream, words, embeddings)
    add_calls(output_directory, dataclasses.replace(additions, enroll=enroll), replace)
    _print_counts(additions)


def _detect_format(
    paths: list[Path], suffixes: dict[str, tuple[str, ...]], has_phones: bool
) -> str:
    """Return the one format that the suffixes of the files identify, or raise `BadInput`."""
    names = (
        "mlf",
        "rec",
        "ctm",
        "textgrid",
        "pocketsphinx" if has_phones else "json",
        _VECTOR_FORMAT,
    )
    by_suffix = {suffix: name for name in names for suffix in suffixes[name]}
    detected_names = set()
    for path in paths:
        if not path.exists():
            raise BadFile(path, "No such file or directory")
        files = file_layout.list_files(path) if path.is_dir() else [path]
        file_suffixes = {file_layout.get_suffix(file) for file in files if file.name != "wav.scp"}
        detected_names |= {by_suffix[suffix] for suffix in file_suffixes & by_suffix.keys()}
    if len(detected_names) != 1:
        raise BadInput(f"pass --format, one of {', '.join(sorted(detected_names) or suffixes)}")
    return detected_names.pop()


def _find_kaldi_directory(paths: list[Path]) -> Path | None:
    """Return the directory of `paths` that has Kaldi's lists. Raises `BadInput` for several."""
    directories = {path.resolve() if path.is_dir() else path.parent.resolve() for path in paths}
    matches = [
        path for path in directories if any(lists.find_file(path, name) for name in _KALDI_LISTS)
    ]
    if len(matches) > 1:
        raise BadInput("the files are in several Kaldi data directories; import one at a time")
    return matches[0] if matches else None


def _print_counts(additions: Additions) -> None:
    word_counts: Counter[str] = Counter()
    for call_id, utterance in additions.utterances:
        word_counts[call_id] += len(utterance.words)
    counts = [("words", list(word_counts.values()))]
    counts += [("phones", list(map(len, calls.values()))) for calls in additions.streams.values()]
    counts += [
        ("vectors", list(map(len, calls.values()))) for calls in additions.embeddings.values()
    ]
    for kind, call_counts in counts:
        if call_counts:
            print(f"Read {sum(call_counts)} {kind} of {len(call_counts)} call(s)", file=sys.stderr)


def simulate(
    path: Annotated[Path, Argument(help="Where to create the data directories train and dev.")],
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write data directories of simulated calls, as input for the other commands."""
    for directory in (path / "train", path / "dev"):
        if directory.exists() and any(directory.iterdir()):
            raise BadInput(f"{directory} is not empty")
    write_simulated_data(path, seed)
    print(f"Wrote simulated calls to {path / 'train'} and {path / 'dev'}", file=sys.stderr)
