"""Reads one channel of audio from a sound file or a raw PCM stream."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import soundfile

from phonoprint.arrays import Float32Array
from phonoprint.audio.wave_file import CorrectedFile, find_header_corrections
from phonoprint.errors import BadFile, BadInput
from phonoprint.schemas.limits import MAX_CALL_SECONDS
lazy from phonoprint.audio import compressed


class Encoding(NamedTuple):
    """A raw sample encoding."""

    subtype: str  # libsndfile's name
    sample_bytes: int


class RawLayout(NamedTuple):
    """The layout of headerless samples whose file name does not determine it."""

    sample_rate: int = 8000
    encoding: str | None = None  # a key of `ENCODINGS`; None is `s16le`
    channel_count: int = 1


ENCODINGS = {
    "s16le": Encoding("PCM_16", 2),
    "ulaw": Encoding("ULAW", 1),
    "alaw": Encoding("ALAW", 1),
}
# libsndfile's subtype and the sample rate of Asterisk's headerless, mono formats.
_HEADERLESS_FORMATS = {
    **dict.fromkeys((".sln", ".slin"), ("PCM_16", 8000)),
    **{f".sln{rate // 1000}": ("PCM_16", rate) for rate in (12000, 16000, 24000, 32000, 44100)},
    **{f".sln{rate // 1000}": ("PCM_16", rate) for rate in (48000, 96000, 192_000)},
    **dict.fromkeys((".ulaw", ".ul", ".ulw", ".mu", ".pcmu"), ("ULAW", 8000)),
    **dict.fromkeys((".alaw", ".al", ".alw", ".pcma"), ("ALAW", 8000)),
    ".gsm": ("GSM610", 8000),
    ".vox": ("VOX_ADPCM", 8000),
}
_DEMUXERS = {  # FFmpeg's names
    **dict.fromkeys((".m4a", ".mp4", ".3gp"), "mp4"),
    **dict.fromkeys((".webm", ".mka", ".mkv"), "matroska"),
    **dict.fromkeys((".ogg", ".oga", ".opus", ".spx"), "ogg"),
    **{f".{name}": name for name in ("wav", "mp3", "aac", "amr", "g722", "g729")},
    ".g723": "g723_1",
    ".wma": "asf",
}
_HEADERLESS_DEMUXERS = ("g722", "g729", "g723_1")
_UNSUPPORTED_SUFFIXES = (
    *(".ilbc", ".g719", ".siren7", ".siren14", ".shn"),
    *(".g726", ".g726-16", ".g726-24", ".g726-32", ".g726-40"),
)
SUFFIXES = (
    *(".wav", ".flac", ".sph", ".mp3", ".raw", ".pcm", ".wav49", ".wav16", ".au", ".aiff"),
    *(*_HEADERLESS_FORMATS, *_DEMUXERS, *_UNSUPPORTED_SUFFIXES),
)
_MIN_SAMPLE_RATE, _MAX_SAMPLE_RATE = 8000, 192_000
_HEADER_BYTES = 1024  # the size of a SPHERE header
_UNKNOWN_FRAME_COUNT = 2**62  # libsndfile reports more for a FLAC file that was written to a pipe
_MAX_EMPTY_FILE_BYTES = 8192


@dataclass(frozen=True)
class Audio:
    """One channel, as blocks of samples from -1 to 1. The blocks can be iterated once."""

    blocks: Iterable[Float32Array]
    sample_rate: int


class _Source(NamedTuple):
    """All channels of a file, as blocks of [sample, channel]."""

    blocks: Iterable[Float32Array]
    sample_rate: int
    channel_count: int


def open_file(path: Path, channel: int | None = None, raw_layout: RawLayout | None = None) -> Audio:
    """Validate a sound file and return its `channel`, in blocks of 1 s. Raises `BadInput`.

    `channel` starts at 1, and is required if the file has several.
    """
    try:
        source = _open_source(path, raw_layout or RawLayout())
    except OSError as error:
        raise BadFile(path, error.strerror or str(error)) from None
    _validate_layout(path, source.sample_rate, source.channel_count, channel)

    def read_blocks() -> Iterator[Float32Array]:
        sample_count = 0
        for block in source.blocks:
            _validate_duration(
                path, (sample_count := sample_count + len(block)) / source.sample_rate
            )
            yield block[:, (channel or 1) - 1]

    return Audio(read_blocks(), source.sample_rate)


def is_audio_file(path: Path) -> bool:
    """Return whether `path` has a header that libsndfile recognizes, whatever its suffix."""
    try:
        if not path.is_file():
            return False
        with CorrectedFile(path, {}) as file:
            return bool(soundfile.info(file))
    except soundfile.LibsndfileError, OSError:
        return False


def _open_source(path: Path, raw_layout: RawLayout) -> _Source:
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(b"ajkg") or (header.startswith(b"NIST_1A") and b"shorten" in header):
        raise BadFile(path, "has shorten compression; convert it with `sph2pipe -f wav`")
    demuxer = _DEMUXERS.get(suffix)
    if not header.startswith(b"RIFF"):
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise BadFile(path, f"the codec {suffix[1:]} is not supported; convert the file to WAV")
        if demuxer in _HEADERLESS_DEMUXERS:
            return _open_compressed(path, demuxer)
        if raw_options := _get_raw_options(path, raw_layout):
            return _open_sound_file(path, {}, raw_options)
    corrections = find_header_corrections(path)
    try:
        with CorrectedFile(path, corrections) as file:
            info = soundfile.info(file)
    except soundfile.LibsndfileError as error:
        if demuxer and not corrections and (demuxer != "wav" or header.startswith(b"RIFF")):
            return _open_compressed(path, demuxer)
        cause = f"cannot be read as audio: {error.error_string}" if header else "is empty."
        raise BadFile(path, f"{cause} For headerless samples use the suffix .raw") from None
    # libsndfile stops at an estimated length of MP3, and after the first stream of a chained Ogg.
    if info.format in ("MP3", "OGG") or (
        info.format == "FLAC" and info.frames > _UNKNOWN_FRAME_COUNT
    ):
        return _open_compressed(path, info.format.lower())
    if not info.frames and path.stat().st_size > _MAX_EMPTY_FILE_BYTES:
        raise BadFile(path, "has an unfinished header that declares no samples; convert it to WAV")
    return _open_sound_file(path, corrections, {})


def _get_raw_options(path: Path, layout: RawLayout) -> dict[str, Any] | None:
    """Return soundfile's arguments for `path`, or None unless its suffix means headerless."""
    suffix = path.suffix.lower()
    if suffix in _HEADERLESS_FORMATS:
        (subtype, sample_rate), channel_count = _HEADERLESS_FORMATS[suffix], 1
    elif suffix == ".pcm" and layout.encoding is None:
        raise BadFile(path, "may be ulaw (Asterisk) or s16le (most others); pass --encoding")
    elif suffix in (".raw", ".pcm"):
        sample_rate, channel_count = layout.sample_rate, layout.channel_count
        subtype = _get_encoding(layout.encoding or "s16le").subtype
        _validate_layout(path, sample_rate, channel_count, 1)
    else:
        return None
    options = {"samplerate": sample_rate, "channels": channel_count, "subtype": subtype}
    return options | {"format": "RAW", "endian": "LITTLE" if subtype == "PCM_16" else "FILE"}


def _open_sound_file(path: Path, corrections: dict[int, int], options: dict[str, Any]) -> _Source:
    @contextmanager
    def open_sound() -> Iterator[soundfile.SoundFile]:
        try:
            with (
                CorrectedFile(path, corrections) as file,
                soundfile.SoundFile(file, **options) as sound,
            ):
                yield sound
        except soundfile.LibsndfileError as error:
            raise BadFile(path, f"the audio is corrupt: {error.error_string}") from None

    def read_blocks() -> Iterator[Float32Array]:
        with open_sound() as sound:
            while len(block := sound.read(sound.samplerate, "float32", always_2d=True)):
                yield block

    with open_sound() as sound:
        _validate_duration(path, sound.frames / sound.samplerate)
        return _Source(read_blocks(), sound.samplerate, sound.channels)


def _open_compressed(path: Path, demuxer: str) -> _Source:
    info = compressed.read_info(path, demuxer)
    return _Source(
        compressed.read_blocks(path, demuxer, info), info.sample_rate, info.channel_count
    )


def _get_encoding(name: str) -> Encoding:
    if name not in ENCODINGS:
        raise BadInput(f"unknown encoding {name}; expected one of {', '.join(ENCODINGS)}")
    return ENCODINGS[name]


def _validate_duration(path: Path, seconds: float) -> None:
    if seconds > MAX_CALL_SECONDS:
        raise BadFile(path, f"lasts over {MAX_CALL_SECONDS // 3600} hours")


def open_stream(
    stream: BinaryIO,
    sample_rate: int,
    encoding: str,
    channel_count: int = 1,
    channel: int | None = None,
) -> Audio:
    """Return `channel` of a headerless, interleaved `stream`, in blocks of 0.1 s.

    Raises `BadInput` for invalid parameters, and during iteration for a WAV header.
    """
    _validate_layout("stdin", sample_rate, channel_count, channel)
    subtype, sample_bytes = _get_encoding(encoding)
    frame_bytes = sample_bytes * channel_count
    layout = {"samplerate": sample_rate, "channels": channel_count, "subtype": subtype}

    def read_blocks() -> Iterator[Float32Array]:
        is_first_block = True
        while data := stream.read(frame_bytes * (sample_rate // 10)):
            if is_first_block and data.startswith(b"RIFF"):
                raise BadInput("stdin contains a WAV file; pass its path, or send raw samples")
            is_first_block = False
            whole_frames = BytesIO(data[: len(data) - len(data) % frame_bytes])
            block, _ = soundfile.read(
                whole_frames,
                dtype="float32",
                always_2d=True,
                format="RAW",
                endian="LITTLE",
                **layout,
            )
            yield block[:, (channel or 1) - 1]

    return Audio(read_blocks(), sample_rate)


def _validate_layout(
    source: Path | str, sample_rate: int, channel_count: int, channel: int | None
) -> None:
    if not _MIN_SAMPLE_RATE <= sample_rate <= _MAX_SAMPLE_RATE:
        valid_range = f"{_MIN_SAMPLE_RATE} to {_MAX_SAMPLE_RATE}"
        raise BadFile(source, f"the sample rate is {sample_rate} Hz, not from {valid_range}")
    if channel is None and channel_count > 1:
        raise BadFile(source, f"has {channel_count} channels; select the caller's with --channel")
    if channel is not None and not 1 <= channel <= channel_count:
        raise BadFile(source, f"has no channel {channel}; its channels are 1 to {channel_count}")
