"""Decodes recordings into a data directory, with a process pool."""

import logging
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cache
from multiprocessing import get_context
from pathlib import Path

from phonoprint.audio.recognizer import (
    RecognizedCall,
    Recognizer,
    RecognizerOptions,
    join_recognitions,
)
from phonoprint.audio.recordings import Recording
from phonoprint.data.directory_writer import Additions, add_calls, plan_files
from phonoprint.errors import BadFile, PhonoprintError
from phonoprint.folder import DataFolder
from phonoprint.formats.kaldi import CallSource
from phonoprint.formats.rttm import intersect_intervals
from phonoprint.progress import track
from phonoprint.schemas.messages import Utterance

log = logging.getLogger(__name__)
_get_recognizer = cache(Recognizer)  # one for each pool process


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    """The recordings to decode, and how to add them to `output_directory`."""

    recordings: Mapping[str, Recording]  # by call id
    options: RecognizerOptions
    output_directory: Path
    stream: str
    replace: bool = False
    enroll: bool = False

    def find_pending_calls(self) -> list[str]:
        """Return the call ids to decode. Raises `BadInput` if their output could not be saved."""
        directory = self.output_directory
        is_resumed = directory.exists() and not self.replace
        saved_calls = DataFolder(directory).read_phones(self.stream) if is_resumed else {}
        if count := len(self.recordings.keys() & saved_calls.keys()):
            log.warning("%s has %d of these calls; --replace decodes them again", directory, count)
        call_ids = [call_id for call_id in self.recordings if call_id not in saved_calls]
        placeholder = RecognizedCall(
            join_recognitions([], self.stream).call,
            [Utterance(0, 0, ())] if self.options.recognize_words else [],
        )
        additions = self._build_additions(dict.fromkeys(call_ids, placeholder))
        plan_files(directory, additions, self.replace)
        return call_ids

    def save_calls(self, calls: Mapping[str, RecognizedCall]) -> None:
        """Add `calls`, keyed by call id, to the output directory."""
        for call_id, (call, _) in calls.items():
            if not len(call.streams[self.stream]):
                log.warning("no speech was detected in call %s", call_id)
        if calls:
            add_calls(self.output_directory, self._build_additions(calls), self.replace)
            log.info("wrote %d call(s) to %s", len(calls), self.output_directory)

    def decode_files(self, process_count: int, errors: Sequence[BadFile] = ()) -> None:
        """Decode and save each pending recording. An interrupt saves the finished calls.

        Unreadable files do not stop the others. At the end, raises the first of their errors and
        of the earlier `errors`.
        """
        failures, call_ids, calls = list(errors), [], {}
        for call_id in self.find_pending_calls():
            try:
                self.recordings[call_id].open_audio()
                call_ids.append(call_id)
            except BadFile as error:
                failures.append(error)
        for failure in failures if call_ids or len(failures) > 1 else ():
            log.error("%s", failure)  # before decoding, which can take hours
        # The default SIGINT action terminates the pool processes immediately, with no traceback.
        pool = ProcessPoolExecutor(
            process_count, get_context("spawn"), signal.signal, (signal.SIGINT, signal.SIG_DFL)
        )
        try:
            futures = {
                key: pool.submit(_decode_file, self.recordings[key], self.options, self.stream)
                for key in call_ids
            }
            for call_id in track(call_ids, "Decoding") if call_ids else ():
                try:
                    calls[call_id] = futures[call_id].result()
                except BadFile as error:
                    log.error("%s", error)
                    failures.append(error)
        except BrokenProcessPool:
            raise PhonoprintError("a decoder process was killed; rerun to resume") from None
        finally:
            self.save_calls(calls)
            pool.shutdown(cancel_futures=True)
        if failures:
            first = failures[0]
            cause = f"{first.cause} ({len(failures)} recording(s) failed, {len(calls)} were saved)"
            raise BadFile(first.path, cause, first.line)

    def _build_additions(self, calls: Mapping[str, RecognizedCall]) -> Additions:
        phones, speech, utterances = {}, {}, []
        recordings = {call_id: self.recordings[call_id] for call_id in calls}
        for call_id, (call, call_utterances) in calls.items():
            phones[call_id] = call.streams[self.stream]
            utterances += [(call_id, utterance) for utterance in call_utterances]
            if call.speech is not None:
                listed = recordings[call_id].speech
                speech[call_id] = (
                    call.speech if listed is None else intersect_intervals(call.speech, listed)
                )
        return Additions(
            streams={self.stream: phones} if phones else {},
            utterances=utterances,
            speech=speech,
            speakers={key: item.speaker for key, item in recordings.items() if item.speaker},
            sessions={
                key: item.session
                for key, item in recordings.items()
                if item.session and item.session != key
            },
            sources={
                key: CallSource(key, str(item.channel))
                for key, item in recordings.items()
                if item.channel and item.speech is None and self.options.recognize_words
            },
            enroll=self.enroll,
        )


def _decode_file(recording: Recording, options: RecognizerOptions, stream: str) -> RecognizedCall:
    return _get_recognizer(options).recognize_call(recording.open_audio(), stream)
