"""Reads a data directory: recognizer output, and the speaker, enrollment and trial lists."""

import logging
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from phonoprint.arrays import Float64Array
from phonoprint.data.call import Call, Phones
from phonoprint.data.consistency import (
    find_caller_windows,
    require_common_call,
    validate_time_scale,
    warn_about_calls,
)
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import BadFile
from phonoprint.formats import FORMATS, Kind, Options, file_layout, lists, rttm, sources
from phonoprint.formats.embeddings import read_embeddings
from phonoprint.formats.kaldi import CallSource, Segmentation, read_call_sources
from phonoprint.formats.lists import Trial
from phonoprint.formats.segments import validate_label
from phonoprint.formats.text import quote_excerpt
from phonoprint.formats.tokens import select_phones
from phonoprint.schemas import limits
from phonoprint.schemas.messages import Utterance

__all__ = ["WORDS_KEY", "CallSource", "DataFolder", "Trial"]

log = logging.getLogger(__name__)
WORDS_KEY = ""  # the key of the words in `DataFolder.outputs`; no stream has this name
_OUTPUT_NAME = re.compile(
    r"(?:words|phones\.(?P<stream>\S+?))\.(?P<format>[a-z-]+(?:\.cpp)?)(?:\.gz)?", re.IGNORECASE
)
_EMBEDDINGS_NAME = re.compile(r"embeddings\.(?P<stream>\S+?)\.jsonl(?:\.gz)?", re.IGNORECASE)
_GENDERS = {"f": "f", "female": "f", "m": "m", "male": "m"}


class RecognizerOutput(NamedTuple):
    """The file or directory that contains one phone stream or the words."""

    path: Path
    format_name: str


class DataFolder:
    """A data directory. Each property reads its files on first access, and may raise `BadFile`."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise BadFile(self.path, "is not a directory")

    def find_file(self, name: str) -> Path | None:
        """Return the path of the file `name`, plain or gzipped, or None if neither exists."""
        return lists.find_file(self.path, name)

    @cached_property
    def streams(self) -> tuple[str, ...]:
        """The names of the phone streams, sorted."""
        return tuple(stream for stream in self.outputs if stream != WORDS_KEY)

    @cached_property
    def embedding_streams(self) -> tuple[str, ...]:
        """The names of the embedding streams, sorted."""
        return tuple(self.embedding_paths)

    @property
    def has_words(self) -> bool:
        """Whether the directory has words, in any format."""
        return WORDS_KEY in self.outputs

    @cached_property
    def calls(self) -> Mapping[str, Call]:
        """Each call that occurs in any phone or embedding stream, by call id."""
        phones = self._read_all_phones()
        phone_ends = {key: _get_max_end_time(streams) for key, streams in phones.items()}
        vectors = {
            stream: self._read_vectors(stream, phone_ends) for stream in self.embedding_paths
        }
        vector_ends = {
            key: float(item.ends[-1]) for calls in vectors.values() for key, item in calls.items()
        }
        end_times = phone_ends | vector_ends | {key: end for key, end in phone_ends.items() if end}
        speech = self._read_speech(end_times)
        embeddings: dict[str, dict[str, Embeddings]] = {key: {} for key in end_times}
        for stream, calls in vectors.items():
            narrowed_calls = []
            for key, item in calls.items():
                if key in speech and not (mask := find_caller_windows(item, speech[key])).all():
                    item = item.select(mask)
                    narrowed_calls.append(key)
                embeddings[key] |= {stream: item} if item else {}
            problem = "has vectors outside the caller's speech, which are not used, in"
            warn_about_calls(self.embedding_paths[stream], problem, narrowed_calls)
        return {
            key: Call(phones.get(key, {}), speech.get(key), embeddings[key]) for key in end_times
        }

    @cached_property
    def utterances(self) -> list[tuple[str, Utterance]]:
        """Each utterance with its call id, in file order."""
        utterances = self.segmentation.join_utterances(self._words.utterances)
        word_ends: dict[str, float] = {}
        for call_id, utterance in utterances:
            for word in utterance.words:
                word_ends[call_id] = max(word_ends.get(call_id, 0), word.end)
        if word_ends and self.streams:
            path = self.outputs[WORDS_KEY].path
            require_common_call(path, word_ends, self.calls)
            phone_ends = {key: _get_max_end_time(call.streams) for key, call in self.calls.items()}
            validate_time_scale(path, word_ends, phone_ends, (0, 5))
            missing_calls = [call_id for call_id in word_ends if call_id not in self.calls]
            warn_about_calls(path, "has words but no phones for", missing_calls)
        return utterances

    @cached_property
    def segmentation(self) -> Segmentation:
        """The calls that Kaldi's `segments` file defines. It is empty without that file."""
        return Segmentation.from_directory(self.path)

    @cached_property
    def call_sources(self) -> dict[str, CallSource]:
        """The file and channel of each recording in `reco2file_and_channel`."""
        return read_call_sources(self.path)

    @cached_property
    def utt2spk(self) -> dict[str, str]:
        """The speaker of each call."""
        speakers, spans = lists.read_speakers(self.path), self.segmentation.spans
        unsegmented = {key: speaker for key, speaker in speakers.items() if key not in spans}
        return unsegmented | self.segmentation.get_speakers()

    @cached_property
    def utt2session(self) -> dict[str, str]:
        """The recording of each call."""
        sessions = lists.read_mapping(self.find_file("utt2session"), "call recording")
        return {key: call.recording for key, call in self.segmentation.calls.items()} | {
            call_id: session
            for key, session in sessions.items()
            for call_id in self.segmentation.get_call_ids(key)
        }

    @cached_property
    def spk2gender(self) -> dict[str, str]:
        """The gender of each speaker, `f` or `m`. Lhotse's `utt2gender` can replace the file."""
        if path := self.find_file("spk2gender"):
            return lists.read_mapping(path, "speaker f|m", _GENDERS)
        genders = lists.read_mapping(self.find_file("utt2gender"), "call f|m")
        speakers = lists.read_speakers(self.path) if genders else {}
        return {
            speakers[key]: _GENDERS[gender.lower()]
            for key, gender in genders.items()
            if key in speakers and gender.lower() in _GENDERS
        }

    @cached_property
    def enroll(self) -> dict[str, list[str]]:
        """The enrollment call ids of each model (voiceprint).

        A call that `trials` uses as a model enrolls itself. Without an `enroll` file, a speaker of
        `spk2utt` is enrolled on the calls that are not tested against that speaker.
        """
        path, trials = self.find_file("enroll"), []
        if not path and not self.find_file("spk2utt") and not self.find_file("trials"):
            raise BadFile(self.path, "has no enroll file")
        models = self._listed_models.copy()
        if path:
            with suppress(BadFile):  # `self.trials` reports it; enrollment needs no trials
                trials = [trial for _, trial in self._trial_rows]
        elif self.find_file("trials"):
            trials = [trial for _, trial in self._trial_rows]
        model_names = dict.fromkeys(trial.model for trial in trials)
        if not path and self.find_file("spk2utt"):
            tested = {(trial.model, trial.call) for trial in trials}
            for call_id, speaker in self.utt2spk.items():
                is_used = speaker in model_names or not trials
                if is_used and call_id in self.calls and (speaker, call_id) not in tested:
                    models.setdefault(speaker, []).append(call_id)
        implicit = (name for name in model_names if name in self.calls and name not in models)
        return models | {name: [name] for name in implicit}

    @cached_property
    def trials(self) -> list[Trial]:
        """The trials, in file order."""
        path, rows = self._require_file("trials"), self._trial_rows
        for line_number, trial in rows:
            if trial.model not in self.enroll:
                cause = f"model {quote_excerpt(trial.model)} is not in enroll, and is not a call"
                raise BadFile(path, cause, line_number)
            self._require_call(trial.call, path, line_number)
        return [trial for _, trial in rows]

    def get_source(self, call_id: str) -> CallSource:
        """Return the recording, channel and speaker that select the call's reference segments."""
        channel = self._words.channels.get(call_id)
        source = self.segmentation.get_source(call_id, self.call_sources, channel)
        if source.recording != call_id and call_id.endswith(f"-{self.utt2spk.get(call_id)}"):
            return source._replace(speaker=self.utt2spk[call_id])
        return source

    def get_speaker(self, model: str) -> str:
        """Return the speaker of `model`'s enrollment calls in `utt2spk`, or else `model`."""
        call_ids = self.enroll.get(model, ())
        return next(filter(None, map(self.utt2spk.get, call_ids)), model)

    @cached_property
    def outputs(self) -> dict[str, RecognizerOutput]:
        """The location and format of each phone stream, and of the words under `WORDS_KEY`."""
        outputs: dict[str, RecognizerOutput] = {}
        unrecognized_paths = []
        for path in sorted(self.path.iterdir()):
            match = _OUTPUT_NAME.fullmatch(path.name)
            if match and (format_name := match["format"].lower()) in FORMATS:
                stream = match["stream"]
                key = validate_label(stream, Options(path)) if stream else WORDS_KEY
                other = outputs.setdefault(key, RecognizerOutput(path, format_name)).path
                if other != path:
                    raise BadFile(self.path, f"has both {other.name} and {path.name}; remove one")
            elif path.name.lower().startswith(("phones.", "words.")):
                unrecognized_paths.append(path)
        symbol_tables = {"phones.txt", "words.txt"} | {
            f"phones.{key}.txt" for key, output in outputs.items() if output.format_name == "ctm"
        }
        for path in unrecognized_paths:
            if path.name.removesuffix(".gz") not in symbol_tables:
                log.warning("%s is not read: name it phones.STREAM.FORMAT or words.FORMAT", path)
        if len(outputs.keys() - {WORDS_KEY}) > limits.MAX_STREAMS:
            raise BadFile(self.path, f"has more than the limit of {limits.MAX_STREAMS} streams")
        return dict(sorted(outputs.items()))

    @cached_property
    def embedding_paths(self) -> dict[str, Path]:
        """The file of each embedding stream."""
        paths: dict[str, Path] = {}
        for path in sorted(self.path.iterdir()):
            if match := _EMBEDDINGS_NAME.fullmatch(path.name):
                stream = validate_label(match["stream"], Options(path))
                if (other := paths.setdefault(stream, path)) != path:
                    raise BadFile(self.path, f"has both {other.name} and {path.name}; remove one")
                if stream in self.outputs:
                    raise BadFile(path, f"a phone stream is also named {stream}; rename one")
            elif path.name.lower().startswith("embeddings."):
                log.warning("%s is not read: name it embeddings.STREAM.jsonl", path)
        if len(paths) > limits.MAX_STREAMS:
            raise BadFile(self.path, f"has more than the limit of {limits.MAX_STREAMS} streams")
        return dict(sorted(paths.items()))

    def read_embeddings(self, stream: str) -> dict[str, Embeddings]:
        """Return the vectors of `stream` by call id, uncached and without cross-file checks."""
        path = self.embedding_paths.get(stream)
        return read_embeddings(path) if path else {}

    def read_phones(self, stream: str) -> dict[str, Phones]:
        """Return the phones of `stream` by call id, uncached and without cross-file checks."""
        return self._read_output(stream).phones

    def read_utterances(self) -> list[tuple[str, Utterance]]:
        """Return each utterance with its call id, uncached and without cross-file checks."""
        return self._read_output(WORDS_KEY).utterances

    @cached_property
    def _words(self) -> sources.ParsedCalls:
        return self._read_output(WORDS_KEY)

    @cached_property
    def _listed_models(self) -> dict[str, list[str]]:
        models: dict[str, list[str]] = {}
        if not (path := self.find_file("enroll")):
            return models
        for line_number, (model, *names) in lists.read_list(path, "model call...", max_fields=None):
            call_ids = list(dict.fromkeys(lists.resolve_name(name, self.calls) for name in names))
            for call_id in call_ids:
                self._require_call(call_id, path, line_number)
            if models.setdefault(model, call_ids) != call_ids:
                cause = f"model {model} appears twice; list its calls on one line"
                raise BadFile(path, cause, line_number)
        return models

    @cached_property
    def _trial_rows(self) -> list[tuple[int, Trial]]:
        names = self.calls.keys() | self._listed_models.keys()
        return list(lists.read_trials(self._require_file("trials"), names))

    def _read_all_phones(self) -> dict[str, dict[str, Phones]]:
        """Return the phones by call id and stream. Those not timed like speech are left out."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            outputs = dict(
                zip(self.streams, pool.map(self._read_output, self.streams), strict=True)
            )
        streams, phones_by_call = {}, dict[str, dict[str, Phones]]()
        for stream, parsed in outputs.items():
            problem = "has phones too long or too short for speech, which are not used, in"
            warn_about_calls(self.outputs[stream].path, problem, parsed.implausible_calls)
            empty = {
                key: select_phones(parsed.phones[key], slice(0)) for key in parsed.implausible_calls
            }
            streams[stream] = self.segmentation.join_phones(parsed.phones | empty)
            for call_id, phones in streams[stream].items():
                phones_by_call.setdefault(call_id, {})[stream] = phones
        end_times = {stream: _get_end_times(calls) for stream, calls in streams.items()}
        for stream, calls in streams.items():
            path, first = self.outputs[stream].path, self.streams[0]
            validate_time_scale(
                path, end_times[stream], end_times[first], (0.5, 2), f"the phones of {first}"
            )
            warn_about_calls(path, "lacks", [key for key in phones_by_call if key not in calls])
        return phones_by_call

    def _read_vectors(self, stream: str, phone_ends: Mapping[str, float]) -> dict[str, Embeddings]:
        calls = self.segmentation.join_embeddings(self.read_embeddings(stream))
        calls = {call_id: item for call_id, item in calls.items() if item}
        if phone_ends:
            require_common_call(path := self.embedding_paths[stream], calls, phone_ends)
            end_times = {call_id: float(item.ends[-1]) for call_id, item in calls.items()}
            validate_time_scale(path, end_times, phone_ends, (0, 5))
        return calls

    def _read_output(self, key: str) -> sources.ParsedCalls:
        if key not in self.outputs:
            return sources.ParsedCalls()
        path, format_name = self.outputs[key]
        kind: Kind = "words" if key == WORDS_KEY else "phones"
        table_paths = filter(None, map(self.find_file, (f"{kind}.{key}.txt", f"{kind}.txt")))
        table_path = next(table_paths, None) if format_name == "ctm" else None
        symbols = sources.read_symbol_table(table_path) if table_path else {}
        if kind not in FORMATS[format_name].kinds:
            raise BadFile(path, f"the {format_name} format contains no {kind}")
        parsed = sources.read_calls(
            file_layout.find_files([path], FORMATS[format_name].suffixes),
            format_name,
            Options(kind=kind, symbols=symbols),
            get_call_id=file_layout.derive_call_id if path.is_dir() else None,
            call_sources=self.call_sources,
        )
        if kind == "phones" and not parsed.phones:
            raise BadFile(path, "contains no calls")
        return parsed

    def _read_speech(self, end_times: Mapping[str, float]) -> dict[str, Float64Array]:
        if not (path := self.find_file("speech.rttm")) or not end_times:
            return self.segmentation.join_speech({}, end_times)
        if not (listed := rttm.read_speech(path, self.utt2spk)):
            raise BadFile(path, "has no SPEAKER line; remove it if every call is only the caller")
        listed_ids = dict.fromkeys(
            name for key in listed for name in self.segmentation.get_call_ids(key)
        )
        require_common_call(path, listed_ids, end_times)
        speech = self.segmentation.join_speech(listed, end_times)
        speech_ends = {key: float(speech[key].max()) for key in listed_ids if len(speech[key])}
        # A call's last vector can precede most of its speech.
        validate_time_scale(path, speech_ends, end_times, (0.05, 5 if self.streams else 50))
        missing_calls = [call_id for call_id in end_times if call_id not in speech]
        warn_about_calls(path, "has no segments, so all phones are speech, for", missing_calls)
        return speech

    def _require_file(self, name: str) -> Path:
        if path := self.find_file(name):
            return path
        raise BadFile(self.path, f"has no {name} file")

    def _require_call(self, call_id: str, path: Path, line_number: int) -> None:
        if call_id not in self.calls:
            cause = (
                f"call {quote_excerpt(call_id)} is in no phone file or embeddings of {self.path}"
            )
            raise BadFile(path, cause, line_number)


def _get_end_times(phones_by_key: Mapping[str, Phones]) -> dict[str, float]:
    return {key: float(phones.ends[-1]) for key, phones in phones_by_key.items() if len(phones)}


def _get_max_end_time(streams: Mapping[str, Phones]) -> float:
    return max(_get_end_times(streams).values(), default=0)
