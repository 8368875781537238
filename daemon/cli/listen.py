"""`phonoprint listen`: recognizes audio into a data directory or a live session."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated
lazy from uuid import uuid4

from typer import Argument, Option
lazy import msgspec
lazy from rich.console import Console

from phonoprint.daemon.cli.importing import (
    EnrollOption,
    ReplaceOption,
    SpeakerDirectoriesOption,
    SpeakerLevelOption,
)
from phonoprint.daemon.cli.options import BrokerOption, ConfigOption
from phonoprint.errors import BadInput, BrokerError
lazy from phonoprint.audio.batch import BatchJob
lazy from phonoprint.audio.live import LiveTranscriber
lazy from phonoprint.audio.recordings import Recording, RecordingFinder
lazy from phonoprint.audio.sources import Audio, RawLayout, open_stream
lazy from phonoprint.daemon.client import Client
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.daemon.tools.tail import format_result
lazy from phonoprint.formats import Options
lazy from phonoprint.formats.segments import normalize_call_id
lazy from phonoprint.schemas.results import Result

_STDIN = Path("-")
# PocketSphinx holds the GIL while it decodes a segment, which blocks the client's I/O thread for
# longer than the default heartbeat timeout. After a segment, `listen` waits for that thread.
_HEARTBEAT_SECONDS = 60
_FLUSH_TIMEOUT_SECONDS = 0.5
_ModelPathOption = Annotated[Path | None, Option(exists=True, help="For PocketSphinx.")]


def listen(
    paths: Annotated[
        list[Path], Argument(help="Sound files, directories, a wav.scp, or - for stdin.")
    ],
    output_directory: Annotated[
        Path | None, Option("--into", help="Write this data directory instead of publishing live.")
    ] = None,
    claim: Annotated[str | None, Option(help="The speaker that the caller claims to be.")] = None,
    call: Annotated[str | None, Option(help="The id of the single call or session.")] = None,
    channel: Annotated[int | None, Option(help="The caller's channel, from 1.")] = None,
    words: Annotated[bool, Option(help="Recognize words as well as phones.")] = True,
    stream: Annotated[str, Option(help="The name of the phone stream.")] = "en",
    narrowband: Annotated[
        bool, Option("--narrowband", help="Downsample to 8 kHz, to match telephone calls.")
    ] = False,
    rate: Annotated[int, Option(help="The sample rate of raw input, in Hz.")] = 8000,
    encoding: Annotated[
        str | None, Option(help="Of raw input: s16le (default), ulaw or alaw.")
    ] = None,
    channels: Annotated[int, Option(min=1, max=64, help="The channel count of raw input.")] = 1,
    acoustic_model: _ModelPathOption = None,
    language_model: _ModelPathOption = None,
    dictionary: _ModelPathOption = None,
    speaker_directories: SpeakerDirectoriesOption = False,
    speaker_level: SpeakerLevelOption = None,
    enroll: EnrollOption = False,
    replace: ReplaceOption = False,
    jobs: Annotated[int | None, Option(min=1, help="Processes. Default: one per core.")] = None,
    json: Annotated[bool, Option(help="Print live results as JSON lines.")] = False,
    broker: BrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """Recognize audio with PocketSphinx, and publish it live or write a data directory."""
    try:
        from phonoprint.audio.recognizer import Recognizer, RecognizerOptions
    except ModuleNotFoundError as error:
        raise BadInput(f"{error}; listen requires: pip install 'phonoprint[audio]'") from None
    has_speakers = speaker_directories or enroll or speaker_level is not None
    if output_directory and (claim or broker or json):
        raise BadInput("--claim, --broker and --json are for live calls, not for --into")
    if (has_speakers or replace) and not output_directory:
        raise BadInput("--speaker-folders, --enroll and --replace require --into")
    if _STDIN in paths and (len(paths) > 1 or has_speakers or (output_directory and not call)):
        raise BadInput("stdin is one call: pass no other file, and name it with --call for --into")
    finder = RecordingFinder(
        channel=channel,
        raw_layout=RawLayout(rate, encoding, channels),
        has_speaker_directories=has_speakers,
        speaker_level=speaker_level,
    )
    recordings = _find_recordings(finder, paths, call)
    options = RecognizerOptions(
        recognize_words=words,
        narrowband=narrowband,
        acoustic_model=acoustic_model,
        language_model=language_model,
        dictionary=dictionary,
    )

    def open_audio(recording: Recording) -> Audio:
        if paths != [_STDIN]:
            return recording.open_audio()
        return open_stream(sys.stdin.buffer, rate, encoding or "s16le", channels, channel)

    if output_directory:
        job = BatchJob(
            recordings=recordings,
            options=options,
            output_directory=output_directory,
            stream=stream,
            replace=replace,
            enroll=enroll,
        )
        if paths != [_STDIN]:
            job.decode_files(jobs or os.cpu_count() or 1, finder.errors)
        elif not job.find_pending_calls():
            raise BadInput(f"{output_directory} already has call {call}")
        else:
            ((call_id, recording),) = recordings.items()
            job.save_calls(
                {call_id: Recognizer(options).recognize_call(open_audio(recording), stream)}
            )
        return

    if finder.errors:
        raise finder.errors[0]
    audio_by_call = {call_id: open_audio(recording) for call_id, recording in recordings.items()}
    recognizer = Recognizer(options)
    settings = load_settings(config, broker=broker, heartbeat_seconds=_HEARTBEAT_SECONDS)
    with Client(settings) as client:
        for call_id, audio in audio_by_call.items():
            session_id = call or f"{call_id[:100]}-{uuid4().hex[:12]}"
            session = client.open(session=session_id, claim=claim, streams=[stream], words=words)
            client.flush()
            try:
                transcriber = LiveTranscriber(session, stream, recognizer, audio.sample_rate)
                for block in audio.blocks:
                    _print_results(client.poll(), json)
                    if transcriber.add_samples(block):
                        with suppress(BrokerError):
                            client.flush(_FLUSH_TIMEOUT_SECONDS)
                transcriber.flush()
            finally:  # Ctrl-C and corrupt audio also end the session
                session.end()
                client.flush()
            _print_results(session.results(), json)


def _find_recordings(
    finder: RecordingFinder, paths: list[Path], call_id: str | None
) -> dict[str, Recording]:
    """Return the recordings in `paths` by call id. `call_id` names a single recording."""
    if paths == [_STDIN]:
        recordings = {"stdin": Recording(_STDIN, finder.channel)}
    else:
        finder.add_paths(paths)
        recordings = finder.recordings
    if not call_id:
        return recordings
    if len(recordings) > 1:
        raise BadInput(f"--call names one call, but there are {len(recordings)} files")
    return {normalize_call_id(call_id, Options(item.path)): item for item in recordings.values()}


def _print_results(results: Iterable[Result], as_json: bool) -> None:
    for result in results:
        if as_json:
            print(msgspec.json.encode(result).decode(), flush=True)
        else:
            Console(soft_wrap=True, highlight=False).print(format_result(result, result.session))
