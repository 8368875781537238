import numpy as np
import pytest
from support.windows import add_vectors, cut_window, join_windows, simulate_decoding

from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.repetition.tokens import extract_tokens
from phonoprint.speaker.trials import split_into_windows


@pytest.fixture(scope="module")
def greeting(callers):
    return cut_window(callers[5][0], 0, 400)


@pytest.fixture(scope="module")
def shared_audio(callers, inventory, greeting):
    """Found in separate decodings of `greeting`, at different offsets, from three speakers."""
    calls_by_speaker = {
        f"speaker-{index}": [
            calls[0],
            insert_clip(calls[1], simulate_decoding(greeting, index), 500 + 333 * index),
        ]
        for index, calls in enumerate(callers[:3])
    }
    return SharedAudio.find(calls_by_speaker, inventory)


def insert_clip(call, clip, frame):
    return join_windows(cut_window(call, 0, frame), clip, cut_window(call, frame, 9000))


def test_speakers_who_say_the_same_sentences_share_no_audio(callers, inventory):
    shared_audio = SharedAudio.find({str(i): calls for i, calls in enumerate(callers)}, inventory)
    assert not shared_audio
    assert shared_audio.to_parts() == {}
    assert shared_audio.remove_from(callers[0][0]) is callers[0][0]
    assert not SharedAudio.from_parts({}, inventory)
    assert not SharedAudio.find({}, inventory)


def test_a_clip_in_many_calls_of_two_speakers_is_not_shared(callers, inventory, greeting):
    calls_by_speaker = {
        str(index): [join_windows(greeting, call) for call in calls] if index < 2 else calls
        for index, calls in enumerate(callers[:5])
    }
    assert not SharedAudio.find(calls_by_speaker, inventory)


@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.parametrize("frame", [310, 1000, 1190])
def test_a_clip_is_removed_from_a_new_call(
    callers, inventory, greeting, shared_audio, frame, is_windowed
):
    restored = SharedAudio.from_parts(shared_audio.to_parts(), inventory)
    clip = simulate_decoding(greeting, seed=9)
    call = insert_clip(callers[3][0], clip, frame)
    windows = split_into_windows(call) if is_windowed else [call]
    remainder = SpeechWindow.concatenate([restored.remove_from(window) for window in windows])
    start_frame = cut_window(callers[3][0], 0, frame).phones["end"].max()
    ends = extract_tokens(remainder, inventory)["end"] - start_frame
    is_in_clip = (ends > 0) & (ends <= clip.phones["end"].max())
    clip_length = len(extract_tokens(clip, inventory))
    assert is_in_clip.sum() <= 0.2 * clip_length
    assert (~is_in_clip).sum() >= 0.97 * (len(extract_tokens(call, inventory)) - clip_length)


def test_removal_keeps_the_embeddings(callers, greeting, shared_audio):
    call = add_vectors(join_windows(greeting, callers[3][0]), seed=0, vector_count=10)
    remainder = shared_audio.remove_from(call)
    assert len(remainder.phones) < len(call.phones)
    assert remainder.embeddings is call.embeddings


def test_damaged_parts_are_refused(inventory, shared_audio):
    parts = {key: np.delete(array, -1) for key, array in shared_audio.to_parts().items()}
    with pytest.raises(BadInput, match="corrupt"):
        SharedAudio.from_parts(parts, inventory)
