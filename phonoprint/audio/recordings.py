"""Finds the recordings to decode: files, directories of them, and Kaldi data directories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from phonoprint.arrays import Float32Array, Float64Array
from phonoprint.audio.sources import SUFFIXES, Audio, RawLayout, is_audio_file, open_file
from phonoprint.errors import BadFile
from phonoprint.formats import Options, file_layout, kaldi, lists
from phonoprint.formats.rttm import is_in_intervals
from phonoprint.formats.segments import normalize_call_id


@dataclass(frozen=True, eq=False)
class Recording:
    """The audio of one call. Times are in seconds."""

    path: Path
    channel: int | None = None  # from 1
    raw_layout: RawLayout = field(default_factory=RawLayout)
    speaker: str | None = None
    session: str | None = None
    origin: float = 0.0  # the time in the file at which the call's clock is 0
    speech: Float64Array | None = None  # on the call's clock; the rest is read as silence

    def open_audio(self) -> Audio:
        """Validate the file and return the call's audio. Raises `BadFile`."""
        audio = open_file(self.path, self.channel, self.raw_layout)
        if self.speech is None:
            return audio
        return Audio(self._select_speech(audio, self.speech), audio.sample_rate)

    def _select_speech(self, audio: Audio, speech: Float64Array) -> Iterator[Float32Array]:
        boundaries = np.rint(speech * audio.sample_rate)
        offset = -round(self.origin * audio.sample_rate)  # of the next block, on the call's clock
        for block in audio.blocks if len(speech) else ():
            if offset + len(block) > 0:
                is_speech = is_in_intervals(offset + np.arange(len(block), dtype=float), boundaries)
                yield (block * is_speech)[max(-offset, 0) :]
            if (offset := offset + len(block)) > boundaries.max():
                return
        if len(speech) and offset <= boundaries[-1].min():
            cause = f"ends before its segment at {self.origin + speech[-1].min():g} s"
            raise BadFile(self.path, f"{cause}; the times of `segments` must be in seconds")


@dataclass(kw_only=True)
class RecordingFinder:
    """Collects `recordings` by call id, and `errors` for entries of `wav.scp` that are commands."""

    channel: int | None = None
    raw_layout: RawLayout = field(default_factory=RawLayout)
    has_speaker_directories: bool = False
    speaker_level: int | None = None  # see `SpeakerDirectories`
    recordings: dict[str, Recording] = field(default_factory=dict)
    errors: list[BadFile] = field(default_factory=list)

    def add_paths(self, paths: Sequence[Path]) -> None:
        """Add files, directory trees and Kaldi data directories. Raises `BadFile`."""
        for path in paths:
            script_path = lists.find_file(path, "wav.scp") if path.is_dir() else path
            if script_path and file_layout.get_suffix(script_path) == ".scp":
                self._add_script(script_path)
            else:
                self._add_files(path)

    def _add_files(self, root: Path) -> None:
        files = list(file_layout.find_files([root], SUFFIXES, is_audio_file))
        layout = None
        if self.has_speaker_directories:
            layout = file_layout.SpeakerDirectories([root], files, self.speaker_level)
        for path in files:
            speaker = layout.get_speaker(path) if layout else None
            session = layout.get_session(path) if layout else None
            call_id = layout.get_call_id(path) if layout else file_layout.derive_call_id(path)
            self._add(call_id, Recording(path, self.channel, self.raw_layout, speaker, session))

    def _add_script(self, script_path: Path) -> None:
        segmentation = kaldi.Segmentation.from_directory(script_path.parent)
        speakers, names = lists.read_speakers(script_path.parent), set()
        for line_number, name, file_name in kaldi.read_script(script_path):
            names.add(name)
            try:
                path = kaldi.resolve_script_path(script_path, file_name, line_number)
            except BadFile as error:
                self.errors.append(error)
                continue
            if not segmentation.spans:
                self._add(name, Recording(path, self.channel, self.raw_layout, speakers.get(name)))
                continue
            if not (call_ids := segmentation.recording_calls.get(name, [])):
                self.errors.append(BadFile(script_path, f"{name} is not in segments", line_number))
            for call_id in call_ids:
                call = segmentation.calls[call_id]
                channel = self.channel if call.channel is None else call.channel + 1
                self._add(
                    call_id,
                    Recording(
                        path, channel, self.raw_layout, call.speaker, name, call.origin, call.speech
                    ),
                )
        for name in sorted(segmentation.recording_calls.keys() - names):
            self.errors.append(BadFile(script_path, f"lacks the recording {name} of segments"))

    def _add(self, name: str, recording: Recording) -> None:
        path = recording.path
        other = self.recordings.setdefault(normalize_call_id(name, Options(path)), recording).path
        if other != path:
            remedy = "rename one" if other.parent == path.parent else "see --speaker-folders"
            raise BadFile(path, f"has the same call id, {name}, as {other}; {remedy}")
