from functools import partial
from itertools import combinations

import pytest
from support.windows import cut_window, join_windows

from phonoprint.data.speech_window import SpeechWindow
from phonoprint.speaker.decision import SequentialTest
from phonoprint.speaker.enrollment_checks import has_several_voices
from phonoprint.speaker.phonetic.model import PhoneticModel


@pytest.fixture(scope="module")
def check_calls(model):
    """`check_calls(windows)` returns whether the simulated model finds several voices."""
    speaker = model.require_speaker()
    evidence_model = PhoneticModel.from_parts(model.inventory, speaker.options, speaker.to_parts())
    test = SequentialTest(speaker.calibration, speaker.false_accept_rate, returns_llr=True)
    check = partial(has_several_voices, evidence_model, test)
    return lambda calls: check({f"call-{index}": call for index, call in enumerate(calls)})


def test_one_speaker_on_several_recordings_is_one_voice(check_calls, callers):
    for calls in callers:
        assert not any(map(check_calls, (calls, calls[:1], calls[::3], calls[2:4])))


def test_calls_of_most_pairs_of_speakers_are_several_voices(check_calls, callers):
    flags = [check_calls(first[:2] + second[:2]) for first, second in combinations(callers, 2)]
    assert sum(flags) > len(flags) / 2


@pytest.mark.parametrize("other_call_count", [0, 3])
def test_a_change_of_speaker_within_a_call_is_several_voices(
    check_calls, callers, other_call_count
):
    mixed_call = join_windows(callers[0][8], callers[2][0])
    assert check_calls([*callers[0][:other_call_count], mixed_call])


def test_calls_with_too_little_speech_are_not_compared(check_calls, callers):
    empty, short = SpeechWindow(callers[0][0].phones[:0]), cut_window(callers[2][0], 0, 300)
    assert not check_calls([])
    assert not check_calls([empty, short])
    assert not check_calls([callers[0][0], empty, short])
