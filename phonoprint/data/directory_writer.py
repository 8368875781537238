"""Adds calls to a new or existing data directory. No file changes unless all calls can be added."""

import gzip
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from phonoprint.arrays import Float64Array
from phonoprint.data.call import Phones
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile, BadInput
from phonoprint.folder import WORDS_KEY, DataFolder
from phonoprint.formats import lists, rttm, writing
from phonoprint.formats.embeddings import format_embeddings
from phonoprint.formats.kaldi import CallSource
from phonoprint.formats.text import read_rows
from phonoprint.schemas.limits import MAX_LABEL_CHARACTERS
from phonoprint.schemas.messages import Utterance


@dataclass(frozen=True, kw_only=True)
class Additions:
    """The data to add, keyed by call id."""

    streams: Mapping[str, Mapping[str, Phones]] = field(default_factory=dict)  # by stream first
    embeddings: Mapping[str, Mapping[str, Embeddings]] = field(default_factory=dict)  # likewise
    utterances: Collection[tuple[str, Utterance]] = ()
    speech: Mapping[str, Float64Array] = field(default_factory=dict)
    speakers: Mapping[str, str] = field(default_factory=dict)
    sessions: Mapping[str, str] = field(default_factory=dict)
    sources: Mapping[str, CallSource] = field(default_factory=dict)  # those with a channel
    enroll: bool = False  # whether to list each speaker's calls in the `enroll` file


def add_calls(directory: Path, additions: Additions, replace: bool = False) -> None:
    """Write `additions` to `directory`. Raises `BadFile` for an existing call unless `replace`."""
    files = plan_files(directory, additions, replace)
    temporary_paths = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in files}
    try:
        for path, temporary_path in temporary_paths.items():
            open_file = gzip.open if path.suffix == ".gz" else open
            with open_file(temporary_path, "wt", encoding="utf-8", newline="\n") as file:
                if path.exists():
                    temporary_path.chmod(path.stat().st_mode)
                file.writelines(files[path])
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def plan_files(directory: Path, additions: Additions, replace: bool) -> dict[Path, Iterable[str]]:
    """Return the lines of each file that `add_calls` would write, or raise its error."""
    directory.mkdir(parents=True, exist_ok=True)
    data, files = DataFolder(directory), dict[str, Iterable[str]]()

    def reject_duplicates(name: str, old_ids: Collection[str], new_ids: Iterable[str]) -> None:
        if not replace:
            _reject_duplicates(directory / name, old_ids, new_ids)

    def reject_other_format(key: str, name: str) -> None:
        if key in data.outputs and (path := data.outputs[key].path) != data.find_file(name):
            raise BadFile(path, f"conflicts with {name}; import both into a new directory")

    for stream, calls in additions.streams.items():
        _validate_stream_name(stream)
        name = f"phones.{stream}.mlf"
        reject_other_format(stream, name)
        if stream in data.embedding_streams or stream in additions.embeddings:
            raise BadInput(f"the stream name {stream!r} is that of an embedding stream")
        old_calls = data.read_phones(stream)
        reject_duplicates(name, old_calls, calls)
        files[name] = writing.format_mlf({**old_calls, **calls})
    for stream, new_vectors in additions.embeddings.items():
        _validate_stream_name(stream)
        if stream in data.streams:
            raise BadInput(f"the stream name {stream!r} is that of a phone stream")
        path = data.embedding_paths.get(stream)
        name = path.name if path else f"embeddings.{stream}.jsonl"
        old_vectors = data.read_embeddings(stream)
        reject_duplicates(name, old_vectors, new_vectors)
        if vectors := {key: item for key, item in {**old_vectors, **new_vectors}.items() if item}:
            if len(dimensions := sorted({item.dimension for item in vectors.values()})) > 1:
                cause = f"would have dimensions {dimensions}; use one stream for each extractor"
                raise BadFile(directory / name, cause)
            files[name] = format_embeddings(vectors)
    if word_call_ids := dict.fromkeys(call_id for call_id, _ in additions.utterances):
        reject_other_format(WORDS_KEY, "words.jsonl")
        old_utterances = data.read_utterances()
        reject_duplicates("words.jsonl", dict(old_utterances), word_call_ids)
        retained = [(key, item) for key, item in old_utterances if key not in word_call_ids]
        files["words.jsonl"] = writing.format_utterances([*retained, *additions.utterances])
    if additions.speech:
        path = data.find_file("speech.rttm")
        speech = rttm.read_speech(path, data.utt2spk) if path else {}
        for call_id, segments in additions.speech.items():
            # Existing segments may exclude the agent, so new segments can only narrow them.
            is_replaced = replace and any(call_id in calls for calls in additions.streams.values())
            if call_id in speech and not is_replaced:
                segments = rttm.intersect_intervals(speech[call_id], segments)
            speech[call_id] = segments
        files["speech.rttm"] = writing.format_rttm(speech)
    files |= _plan_lists(data, additions, replace)
    return {data.find_file(name) or directory / name: lines for name, lines in files.items()}


def _plan_lists(data: DataFolder, additions: Additions, replace: bool) -> dict[str, Iterable[str]]:
    """Return the lines of each list that `additions` changes, by file name."""
    tables: dict[str, Iterable[Iterable[str]]] = {}
    if changes := {
        key: speaker
        for key, speaker in additions.speakers.items()
        if data.utt2spk.get(key) != speaker
    }:
        if not replace:
            _reject_duplicates(data.path / "utt2spk", data.utt2spk, changes)
        speakers = lists.read_speakers(data.path) | changes
        tables["utt2spk"] = speakers.items()
        if data.find_file("spk2utt"):
            tables["spk2utt"] = _group_calls({}, speakers)
    if additions.speakers and additions.enroll:
        rows = read_rows(path, ("#",)) if (path := data.find_file("enroll")) else ()
        # A replaced call that changes its speaker leaves the previous speaker's voiceprints.
        moved_ids = changes.keys() & data.utt2spk.keys()
        models = {name: [key for key in keys if key not in moved_ids] for _, (name, *keys) in rows}
        tables["enroll"] = _group_calls(models, additions.speakers)
    if additions.sessions:
        sessions = lists.read_mapping(data.find_file("utt2session"), "call recording")
        tables["utt2session"] = {**sessions, **additions.sessions}.items()
    if additions.sources:
        sources = {**data.call_sources, **additions.sources}
        tables["reco2file_and_channel"] = [
            (key, source.recording, source.channel or "1") for key, source in sources.items()
        ]
    return {name: writing.format_table(rows) for name, rows in tables.items()}


def _group_calls(groups: dict[str, list[str]], speakers: Mapping[str, str]) -> list[list[str]]:
    """Add each call to its speaker's group, and return the rows of the non-empty groups."""
    for call_id, speaker in speakers.items():
        groups.setdefault(speaker, []).append(call_id)
    return [[name, *dict.fromkeys(call_ids)] for name, call_ids in groups.items() if call_ids]


def _reject_duplicates(path: Path, old_ids: Collection[str], new_ids: Iterable[str]) -> None:
    if call_id := next((key for key in new_ids if key in old_ids), None):
        raise BadFile(path, f"already has call {call_id}; pass --replace to overwrite it")


def _validate_stream_name(stream: str) -> None:
    """Raise `BadInput` unless `stream` is safe to use in a file name."""
    if not stream.replace("-", "").replace("_", "").isalnum() or len(stream) > MAX_LABEL_CHARACTERS:
        raise BadInput(
            f"the stream name {stream!r} must have 1 to {MAX_LABEL_CHARACTERS} characters: "
            "letters, digits, - and _"
        )
