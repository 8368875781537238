"""Decodes, with FFmpeg's libraries, the formats that libsndfile lacks or can cut short.

The demuxer is always named and given an open file, so a playlist cannot make it open anything else.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from phonoprint.arrays import Float32Array
from phonoprint.errors import BadFile

log = logging.getLogger(__name__)
_MAX_INVALID_PACKETS = 5  # tags and a truncated last frame are not audio


class StreamInfo(NamedTuple):
    """The layout of a file's audio."""

    sample_rate: int
    channel_count: int


def read_info(path: Path, demuxer: str) -> StreamInfo:
    """Return the layout of the one audio track of `path`. Raises `BadFile`."""
    try:
        with path.open("rb") as file, av.open(file, "r", format=demuxer) as container:
            if len(tracks := container.streams.audio) != 1:
                raise BadFile(path, f"has {len(tracks)} audio tracks; save the caller's alone")
            if not (codec := tracks[0].codec_context):
                raise BadFile(path, "has an unsupported codec; convert it to WAV")
            return StreamInfo(codec.sample_rate, codec.layout.nb_channels)
    except (av.FFmpegError, OSError) as error:
        raise BadFile(path, f"cannot be read as {demuxer} audio: {error.strerror}") from None


def read_blocks(path: Path, demuxer: str, info: StreamInfo) -> Iterator[Float32Array]:
    """Yield blocks of about 1 s, as [sample, channel] from -1 to 1. Raises `BadFile`."""
    converter = av.AudioResampler("fltp", frame_size=info.sample_rate)
    invalid_count = 0
    try:
        with path.open("rb") as file, av.open(file, "r", format=demuxer) as container:
            for packet in container.demux(container.streams.audio[0]):
                try:
                    frames = packet.decode()
                except av.InvalidDataError:
                    if (invalid_count := invalid_count + 1) > _MAX_INVALID_PACKETS:
                        raise
                    continue
                for frame in frames:
                    if (frame.sample_rate, frame.layout.nb_channels) != info:
                        raise BadFile(
                            path, "changes its sample rate or channels; convert it to WAV"
                        )
                    yield from map(_convert_frame, converter.resample(frame))
            yield from map(_convert_frame, converter.resample(None))
    except (av.FFmpegError, OSError) as error:
        raise BadFile(path, f"the audio is corrupt: {error.strerror}") from None
    if invalid_count:
        log.warning("%s has %d invalid packet(s), which are not decoded", path, invalid_count)


def _convert_frame(frame: av.AudioFrame) -> Float32Array:
    return np.asarray(frame.to_ndarray(), np.float32).T
