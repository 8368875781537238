"""Converts a recognizer's or an extractor's files to additions to a data directory."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from phonoprint.arrays import Float64Array
from phonoprint.data.directory_writer import Additions
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile, BadInput
from phonoprint.folder import DataFolder
from phonoprint.formats import Kind, Options, file_layout, kaldi, kaldi_vectors, lists, sources
from phonoprint.formats.embeddings import group_windows
from phonoprint.formats.rttm import merge_intervals
from phonoprint.formats.segments import Interval
from phonoprint.progress import track

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ImportJob:
    """The files to convert, and which of their contents belongs to the caller."""

    files: Sequence[Path]
    kaldi_directory: Path | None = None  # has the `segments` and `utt2spk` of the files' ids
    speaker_directories: file_layout.SpeakerDirectories | None = None
    channel: str | None = None
    speaker: str | None = None
    options: Options = field(default_factory=Options)

    def read_recognizer_output(
        self, format_name: str, stream: str | None, has_words: bool, embedding_stream: str | None
    ) -> Additions:
        """Return the phones as `stream`, the words, and the vectors as `embedding_stream`."""
        phones = self._read_calls(format_name, "phones") if stream is not None else None
        words = self._read_calls(format_name, "words") if has_words or embedding_stream else None
        embeddings = {}
        if words and embedding_stream:
            if not words.windows:
                raise BadInput("the files contain no vectors; Vosk needs SetSpkModel for `spk`")
            vectors = group_windows([(None, item) for item in words.windows], self.files[0].parent)
            embeddings[embedding_stream] = self._segmentation.join_embeddings(vectors)
        elif words and words.windows:
            log.warning("the files contain speaker vectors; --embeddings NAME imports them")
        outputs = [parsed for parsed in (phones, words) if parsed]
        additions = Additions(
            streams={stream: self._segmentation.join_phones(phones.phones)}
            if phones and stream is not None
            else {},
            embeddings=embeddings,
            utterances=self._segmentation.join_utterances(words.utterances)
            if words and has_words
            else (),
            speech=_collect_caller_turns(outputs),
            sources=self._collect_sources(words) if words and has_words else {},
        )
        paths = {key: path for parsed in outputs for key, path in parsed.source_paths.items()}
        return self._add_lists(additions, paths)

    def read_kaldi_vectors(self, stream: str, output_directory: Path) -> Additions:
        """Return the vectors of Kaldi archives as `stream`.

        A vector covers its utterance, or else the speech of its call in `output_directory`.
        """
        speech = _get_call_speech(DataFolder(output_directory)) if output_directory.is_dir() else {}
        if self.kaldi_directory:
            spans = self._segmentation.spans
            durations = kaldi_vectors.read_utterance_spans(self.kaldi_directory, spans)
            speech = durations | {key: rows for key, rows in speech.items() if key not in spans}
        vectors, paths = dict[str, Embeddings](), dict[str, Path]()
        for path in self.files:
            windows = [(None, window) for window in kaldi_vectors.read_windows(path, speech)]
            for key, item in group_windows(windows, path).items():
                # A directory has both the archives and the script file that indexes them.
                if not np.array_equal(vectors.setdefault(key, item).vectors, item.vectors):
                    raise BadFile(path, f"{key} has another vector in {paths[key]}")
                paths[key] = path
        if not vectors:
            raise BadInput("the files contain no vectors")
        additions = Additions(embeddings={stream: self._segmentation.join_embeddings(vectors)})
        return self._add_lists(additions, paths)

    @cached_property
    def _segmentation(self) -> kaldi.Segmentation:
        directory = self.kaldi_directory
        return kaldi.Segmentation.from_directory(directory) if directory else kaldi.Segmentation({})

    @cached_property
    def _call_sources(self) -> dict[str, kaldi.CallSource]:
        return kaldi.read_call_sources(self.kaldi_directory) if self.kaldi_directory else {}

    def _read_calls(self, format_name: str, kind: Kind) -> sources.ParsedCalls:
        layout = self.speaker_directories
        parsed = sources.read_calls(
            track(self.files, f"Reading {kind}") if len(self.files) > 1 else self.files,
            format_name,
            replace(self.options, kind=kind),
            channel=self.channel,
            speaker=self.speaker,
            get_call_id=layout.get_call_id if layout else file_layout.derive_call_id,
            call_sources=self._call_sources,
        )
        if not parsed.source_paths:
            raise BadInput(f"the files contain no final {kind}")
        if parsed.implausible_calls:
            names = file_layout.join_names(parsed.implausible_calls)
            log.warning(
                "the phones of %s are too long or short for speech; they count as none", names
            )
        return parsed

    def _collect_sources(self, words: sources.ParsedCalls) -> dict[str, kaldi.CallSource]:
        """Return the recording and channel of each call, for selecting its reference segments."""
        call_sources = {}
        for key in words.source_paths:
            for call_id in self._segmentation.get_call_ids(key):
                channel = words.channels.get(key)
                source = self._segmentation.get_source(call_id, self._call_sources, channel)
                if source.channel or source.recording != call_id:
                    call_sources[call_id] = source
        return call_sources

    def _add_lists(self, additions: Additions, paths: Mapping[str, Path]) -> Additions:
        """Return `additions` with the speakers, sessions and segments of the ids in `paths`."""
        segmentation, layout = self._segmentation, self.speaker_directories
        listed_speakers = lists.read_speakers(self.kaldi_directory) if self.kaldi_directory else {}
        speech = segmentation.join_speech(additions.speech, _get_end_times(additions))
        speakers, sessions = dict[str, str](), dict[str, str]()
        paths = {
            name: path for key, path in paths.items() for name in segmentation.get_call_ids(key)
        }
        for call_id, path in paths.items():
            if layout:
                speaker, session = layout.get_speaker(path), layout.get_session(path)
            elif call := segmentation.calls.get(call_id):
                speaker, session = call.speaker or "", call.recording
            else:
                speaker, session = listed_speakers.get(call_id, ""), None
            speakers |= {call_id: speaker} if speaker else {}
            sessions |= {call_id: session} if session and session != call_id else {}
        speech = {call_id: speech[call_id] for call_id in paths if call_id in speech}
        return replace(additions, speech=speech, speakers=speakers, sessions=sessions)


def _collect_caller_turns(outputs: Sequence[sources.ParsedCalls]) -> dict[str, Float64Array]:
    """Return the caller's turns in the calls whose channel has other speakers too.

    They exclude the other speakers from any other stream that is decoded from that channel.
    """
    turns: dict[str, list[Interval]] = {}
    for parsed in outputs:
        for call_id, utterance in parsed.utterances:
            if call_id in parsed.multi_speaker_calls:
                turns.setdefault(call_id, []).append((utterance.start, utterance.end))
        for call_id in parsed.multi_speaker_calls & parsed.phones.keys():
            phones = parsed.phones[call_id]
            # An aligner fills the other speakers' turns with silence.
            rows = zip(phones.labels, phones.starts.tolist(), phones.ends.tolist(), strict=True)
            turns.setdefault(call_id, []).extend(
                (start, end) for label, start, end in rows if label.lower() not in ("sil", "sp")
            )
    return {call_id: merge_intervals(intervals) for call_id, intervals in turns.items()}


def _get_end_times(additions: Additions) -> dict[str, float]:
    """Return the end of each call's last phone, vector or utterance."""
    ends = [(call_id, utterance.end) for call_id, utterance in additions.utterances]
    for phones in additions.streams.values():
        ends += [(key, float(item.ends.max())) for key, item in phones.items() if len(item)]
    for vectors in additions.embeddings.values():
        ends += [(key, float(item.ends.max())) for key, item in vectors.items() if len(item)]
    return dict(sorted(ends))


def _get_call_speech(data: DataFolder) -> dict[str, Float64Array]:
    """Return the speech segments of each call, or else the span of its phones."""
    speech = {}
    for call_id, call in data.calls.items():
        spans = [(item.starts[0], item.ends[-1]) for item in call.streams.values() if len(item)]
        if len(rows := merge_intervals(spans) if call.speech is None else call.speech):
            speech[call_id] = rows
    return speech
