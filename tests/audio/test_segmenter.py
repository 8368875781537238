import io
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr

from phonoprint.audio.segmenter import Segmenter
from phonoprint.audio.sources import ENCODINGS, Audio, open_file, open_stream
from phonoprint.errors import BadFile


def segment_audio(audio, **options):
    segmenter = Segmenter(audio.sample_rate, **options)
    segments = [segment for block in audio.blocks for segment in segmenter.add_samples(block)]
    return segments + segmenter.flush()


def segment_speech(audio, **options):
    return [segment for segment in segment_audio(audio, **options) if len(segment.samples)]


def summarize_segments(segments):
    return [(segment.start, segment.end, segment.samples.tobytes()) for segment in segments]


def test_continuous_speech_is_split_without_losing_samples(prompt_directory):
    segments = segment_speech(open_file(prompt_directory / "demo-congrats.wav"))
    assert len(segments) > 3
    assert all(segment.end - segment.start <= 9 for segment in segments)
    samples, _ = soundfile.read(prompt_directory / "demo-congrats.wav", dtype="int16")
    for segment in segments:
        expected = samples[round(segment.start * 8000) : round(segment.end * 8000)]
        assert (segment.samples == expected).all()
    assert sum(len(segment.samples) for segment in segments) > 0.95 * len(samples)


def test_silence_advances_the_clock_with_empty_segments():
    segments = segment_audio(open_stream(io.BytesIO(bytes(160_000)), 8000, "s16le"))
    assert not any(len(segment.samples) for segment in segments)
    assert np.diff([0, *(segment.end for segment in segments)]).max() < 1.1
    assert segments[-1].end == pytest.approx(10, abs=0.03)


@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100])
def test_segments_do_not_depend_on_block_sizes(speech_samples, sample_rate):
    samples = soxr.resample(speech_samples, 8000, sample_rate).astype(np.float32)
    offsets = [0, 0, 1, *sorted(np.random.default_rng(0).integers(1, len(samples), 500)), None]
    blocks = [samples[start:end] for start, end in pairwise(offsets)]
    expected = summarize_segments(segment_audio(Audio([samples], sample_rate)))
    assert summarize_segments(segment_audio(Audio(blocks, sample_rate))) == expected


def test_add_samples_returns_a_segment_as_soon_as_its_pause_is_complete(speech_samples):
    segmenter = Segmenter(8000)
    segments = segmenter.add_samples(speech_samples[:28000].astype(np.float32))
    (segment,) = (segment for segment in segments if len(segment.samples))
    assert segment.start == pytest.approx(1.9, abs=0.25)
    assert not any(len(segment.samples) for segment in segmenter.flush())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_raw_stream_and_a_file_yield_the_same_segments(speech_samples, write_audio, encoding):
    stereo = np.column_stack([speech_samples[::-1], speech_samples])
    subtype, stream = ENCODINGS[encoding].subtype, io.BytesIO()
    soundfile.write(stream, stereo, 8000, subtype, "LITTLE", "RAW")
    stream.seek(0)
    file_segments = segment_speech(open_file(write_audio("a.wav", stereo, subtype=subtype), 2))
    stream_segments = segment_speech(open_stream(stream, 8000, encoding, 2, 2))
    assert summarize_segments(file_segments) == summarize_segments(stream_segments)
    assert file_segments[0].start == pytest.approx(1.9, abs=0.25)


@pytest.mark.parametrize(("narrowband", "expected_rate"), [(False, 16000), (True, 8000)])
def test_narrowband_downsamples_wideband_audio(
    speech_samples, write_audio, narrowband, expected_rate
):
    path = write_audio("a.wav", soxr.resample(speech_samples, 8000, 16000), 16000)
    assert segment_speech(open_file(path), narrowband=narrowband)[0].sample_rate == expected_rate


def test_a_missing_or_invalid_channel_and_a_non_audio_file_are_rejected(write_audio):
    path = write_audio("a.wav", np.zeros((800, 2)))
    with pytest.raises(BadFile, match="select the caller's with --channel"):
        open_file(path)
    with pytest.raises(BadFile, match="no channel 0"):
        open_file(path, 0)
    path.write_text("not audio")
    with pytest.raises(BadFile, match="cannot be read as audio"):
        open_file(path)
