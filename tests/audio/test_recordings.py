import io
import struct

import av
import numpy as np
import pytest
import soundfile

from phonoprint.audio.recordings import RecordingFinder
from phonoprint.audio.sources import RawLayout, open_file
from phonoprint.errors import BadFile

TONE = 0.5 * np.sin(np.arange(24000) * 2 * np.pi * 440 / 8000)  # 3 s at 8 kHz


def read_samples(audio):
    return np.concatenate(list(audio.blocks))


def encode_tone(file_format="WAV", subtype="PCM_16"):
    buffer = io.BytesIO()
    soundfile.write(buffer, TONE, 8000, subtype, format=file_format)
    return buffer.getvalue()


def assert_is_tone(audio, seconds=3):
    samples = read_samples(audio)
    assert len(samples) / audio.sample_rate == pytest.approx(seconds, abs=0.1 * seconds)
    frequency = np.abs(np.fft.rfft(samples)).argmax() * audio.sample_rate / len(samples)
    assert frequency == pytest.approx(440, abs=2)


@pytest.mark.parametrize(
    ("suffix", "file_format", "subtype"),
    [
        *[("sln", "RAW", "PCM_16"), ("raw", "RAW", "PCM_16"), ("ulaw", "RAW", "ULAW")],
        *[("AL", "RAW", "ALAW"), ("gsm", "RAW", "GSM610"), ("vox", "RAW", "VOX_ADPCM")],
        *[("wav49", "WAV", "GSM610"), ("raw", "WAV", "ULAW"), ("ogg", "OGG", "OPUS")],
        *[("mp3", "MP3", "MPEG_LAYER_III"), ("wav", "MP3", "MPEG_LAYER_III")],
    ],
)
def test_telephony_formats_are_decoded_in_full(tmp_path, suffix, file_format, subtype):
    (tmp_path / f"call.{suffix}").write_bytes(encode_tone(file_format, subtype))
    assert_is_tone(open_file(tmp_path / f"call.{suffix}"))


@pytest.mark.parametrize(
    ("suffix", "codec", "sample_rate"),
    [
        ("g722", "g722", 16000),
        ("wav", "g722", 16000),
        ("m4a", "aac", 8000),
        ("webm", "libopus", 8000),
    ],
)
def test_formats_that_libsndfile_lacks_are_decoded(tmp_path, suffix, codec, sample_rate):
    with av.open(path := tmp_path / f"call.{suffix}", "w") as container:
        stream = container.add_stream(codec, sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert_is_tone(open_file(path))


def test_an_mp3_file_is_decoded_past_the_length_in_its_header(tmp_path):
    (tmp_path / "call.mp3").write_bytes(encode_tone("MP3", "MPEG_LAYER_III") * 2)
    assert_is_tone(open_file(tmp_path / "call.mp3"), seconds=6)


def test_a_raw_file_has_the_given_layout_unless_its_suffix_has_one(tmp_path):
    layout = RawLayout(16000, "ulaw", channel_count=2)
    for name in ("call.pcm", "call.sln16"):
        (tmp_path / name).write_bytes(bytes(32000))
        audio = open_file(tmp_path / name, 1, layout)
        assert (audio.sample_rate, len(read_samples(audio))) == (16000, 16000)


@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW", "GSM610"])
@pytest.mark.parametrize("declared_size", [0, 1300, 0x7FFFFFFF, 0xFFFFFFFF])
def test_an_unfinished_wav_header_loses_no_samples(tmp_path, subtype, declared_size, caplog):
    content = bytearray(encode_tone("WAV", subtype))
    (tmp_path / "whole.wav").write_bytes(content)
    struct.pack_into("<I", content, 4, 36)
    struct.pack_into("<I", content, content.index(b"data") + 4, declared_size)
    (tmp_path / "unfinished.wav").write_bytes(content)
    whole, unfinished = (open_file(tmp_path / name) for name in ("whole.wav", "unfinished.wav"))
    assert np.array_equal(read_samples(unfinished), read_samples(whole))
    assert not caplog.records


def test_trailing_metadata_is_not_audio_and_truncation_is_reported(tmp_path, caplog):
    (tmp_path / "call.wav").write_bytes(encode_tone() + b"LIST\x0c\0\0\0INFOISFT\0\0\0\0")
    assert len(read_samples(open_file(tmp_path / "call.wav"))) == len(TONE)
    (tmp_path / "call.wav").write_bytes(encode_tone()[:-2000])
    assert len(read_samples(open_file(tmp_path / "call.wav"))) == len(TONE) - 1000
    assert "is truncated: it has 46000 of 48000 bytes" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.sph", b"NIST_1A\n 1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\n", "shorten"),
        ("a.pcm", bytes(100), "pass --encoding"),
        ("a.ilbc", bytes(100), "codec ilbc is not supported"),
        ("a.wav", b"", "is empty"),
        ("a.wav", encode_tone() * 2, "several WAV files"),
        ("a.m4a", b"not audio", "cannot be read as mp4 audio"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_unreadable_file_reports_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadFile, match=message):
        open_file(tmp_path / name)


def find_speakers(root, names, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"notes" if name.endswith(".txt") else encode_tone())
    finder = RecordingFinder(has_speaker_directories=True, **options)
    finder.add_paths([root])
    return {call_id: item.speaker for call_id, item in finder.recordings.items()}


def test_audio_with_any_suffix_is_found_and_other_files_are_reported(tmp_path, caplog):
    find_speakers(tmp_path / "elsewhere", ["1.wav"])
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "cat").symlink_to(tmp_path / "elsewhere")
    speakers = find_speakers(tmp_path / "in", ["ann/1.wav", "bob/1.mp3", "bob/2.rec", "bob/a.txt"])
    assert speakers == {"ann-1": "ann", "bob-1": "bob", "bob-2": "bob", "cat-1": "cat"}
    assert "bob/a.txt" in caplog.text


def test_the_top_directory_is_the_speaker_unless_another_level_is_given(tmp_path):
    names = ["ann/2024/1.wav", "bob/2024/1.wav"]
    assert find_speakers(tmp_path / "a", names) == {"ann-2024-1": "ann", "bob-2024-1": "bob"}
    names = ["site/ann/1.wav", "site/bob/1.wav"]
    with pytest.raises(BadFile, match="--speaker-level"):
        find_speakers(tmp_path / "b", names)
    assert find_speakers(tmp_path / "b", names, speaker_level=2) == {"ann-1": "ann", "bob-1": "bob"}


def test_wav_scp_yields_each_speakers_segments_and_never_runs_a_command(tmp_path):
    (tmp_path / "my call.wav").write_bytes(encode_tone())
    (directory := tmp_path / "data").mkdir()
    (directory / "wav.scp").write_text(f"rec my call.wav\npiped touch {tmp_path}/marker |\n")
    (directory / "segments").write_text("u1 rec 0 1\nu2 rec 1 -1\nu3 piped 0 1\n")
    (directory / "utt2spk").write_text("u1 ann\nu2 bob\nu3 bob\n")
    finder = RecordingFinder()
    finder.add_paths([directory])
    assert {key: item.speaker for key, item in finder.recordings.items()} == {
        "rec-ann": "ann",
        "rec-bob": "bob",
    }
    ann, bob = (read_samples(item.open_audio()) for item in finder.recordings.values())
    assert [part.any() for part in (ann[:8000], ann[8000:], bob[:8000], bob[16000:])] == [
        1,
        0,
        0,
        1,
    ]
    assert [error.line for error in finder.errors if "never run" in error.cause] == [2]
    assert not (tmp_path / "marker").exists()
