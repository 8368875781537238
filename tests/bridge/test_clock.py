"""Live calls in which the word recognizer's clock restarts, or its messages are not results."""

import json
import random

import pytest
from bridge.bus import BusMessage, OfflineBridge, build_event_message
from bridge.test_parser import build_deepgram_message, create_bridge, get_output_words
from formats.samples import WORD_SAMPLES

from phonoprint.schemas.messages import WordChunk


def build_messages(starts):
    return [build_deepgram_message(f"w{index}", start) for index, start in enumerate(starts)]


def get_output_starts(bridge):
    return [word.start for word in get_output_words(bridge)]


@pytest.mark.parametrize(
    ("starts", "expected_starts"),
    [
        pytest.param([2, 290, 2, 20], [2, 290, 292.5, 310.5], id="over-a-word"),
        pytest.param([2, 290, 100, 120], [2, 290, 390.5, 410.5], id="in-a-pause"),
        pytest.param([1, 4, 1, 4], [1, 4, 5.5, 8.5], id="short-stream"),
        pytest.param([1, 100, 90, 110], [1, 100, 90, 110], id="reordered"),
    ],
)
def test_words_after_a_restart_follow_the_earlier_ones(starts, expected_starts):
    bridge = create_bridge(format="deepgram").send_messages(*build_messages(starts))
    assert (get_output_starts(bridge), bridge.rejections) == (expected_starts, [])


def test_a_live_restart_includes_the_pause_before_the_reconnect():
    bridge = create_bridge(format="deepgram")
    # The recognizer reconnects at 30 s, and its latency is constant.
    for message, seconds in zip(build_messages([4, 8, 1, 6]), [4, 23, 5, 0], strict=True):
        bridge.send_messages(message).advance_clock(seconds)
    assert get_output_starts(bridge) == [4, 8, 31, 36]


@pytest.mark.parametrize("seed", range(10))
def test_redelivery_and_crashes_are_not_mistaken_for_a_restart(seed):
    rng, bridge = random.Random(seed), create_bridge(format="deepgram", idle_seconds=2)
    messages = build_messages([1 + 2 * (index % 150) for index in range(330)])
    for index, message in enumerate(messages):
        bridge.send_messages(message, rng.choice(messages[: index + 1]))
        if rng.random() < 0.1:
            bridge.restore_checkpoint()
            bridge.send_messages(*messages[max(index - 5, 0) : index + 1])
    bridge.advance_clock(3).send_messages(*messages)
    expected_starts = [1 + 2 * (index % 150) + 299.5 * (index // 150) for index in range(330)]
    assert (get_output_starts(bridge), bridge.rejections) == (expected_starts, [])


def test_a_restart_does_not_carry_the_selected_speaker_label_to_the_new_stream():
    rows = [("a", 1), ("b", 100), ("c", 1), ("d", 200)]
    bridge = create_bridge(format="deepgram", speaker=0).send_messages(
        *(build_deepgram_message(word, start, speaker=0) for word, start in rows)
    )
    assert get_output_starts(bridge) == [1, 100]
    assert ["own speaker labels" in reason for reason in bridge.rejections] == [True, True]


def test_a_restart_after_the_end_message_is_another_call():
    bridge = OfflineBridge(
        'format = "deepgram"\nsession = "key"\ncaller = "*"\nend = { "body:event" = "hangup" }'
    )
    *first_call, second_call = build_messages([1, 100, 1])
    end_message = build_event_message("c", event="hangup")._replace(routing_key="c")
    bridge.send_messages(*first_call, end_message, second_call)
    assert get_output_starts(bridge) == [1, 100]
    assert "another call" in bridge.rejections[0]


def send_lines(text, **settings):
    messages = [BusMessage("c", line.encode()) for line in text.splitlines()]
    return create_bridge(**settings).send_messages(*messages)


@pytest.mark.parametrize("sample", [name for name in WORD_SAMPLES if name.endswith("-live")])
def test_a_stream_sent_twice_yields_its_final_words_once(sample):
    name, text, _ = WORD_SAMPLES[sample]
    bridge = send_lines(text * 2, format=name)
    words = [word.word for word in get_output_words(bridge)]
    assert (words, bridge.rejections) == (["hello", "there"], [])


def test_phrase_scores_survive_a_shift():
    part = {"start": 0, "end": 1, "no_speech_prob": 0.5, "words": [[0, 1, " a", 0.9]]}
    bridge = create_bridge(format="whisper", offset="header:at")
    bridge.send_messages(BusMessage("c", json.dumps(part).encode(), {"at": 7}))
    (utterance,) = bridge.get_output(WordChunk)[0].utterances
    assert (utterance.start, utterance.no_speech_prob) == (7, 0.5)


@pytest.mark.parametrize(
    ("file", "settings", "text"),
    [
        ("aws-category-event", {"format": "aws"}, "lost card"),
        ("aws-chime-itemtype", {"format": "aws"}, "lost card"),
        ("azure-unknown-speaker", {"format": "azure"}, "hello my card is lost"),
        ("azure-unknown-speaker", {"format": "azure", "speaker": "Guest-1"}, "my card is lost"),
        ("google-interim-no-stability", {"format": "google"}, "forty two"),
        (
            "google-stream-restart",
            {"format": "google"},
            "good morning one moment thank you good bye",
        ),
        ("whisperlive-status", {"format": "whisper"}, "good morning"),
        ("whisperlive-wordless-final", {"format": "whisper"}, "good morning yes my card is lost"),
    ],
)
def test_streams_from_bug_reports_yield_their_words(shared_directory, file, settings, text):
    bridge = send_lines((shared_directory / "cases" / f"{file}.jsonl").read_text(), **settings)
    words = get_output_words(bridge)
    assert (" ".join(word.word for word in words), bridge.rejections) == (text, [])
    assert words == sorted(words, key=lambda word: word.start)


def test_a_recognizer_error_is_rejected_by_name_and_the_call_goes_on():
    error = BusMessage("c", b'{"type": "Error", "code": "NET-0001"}')
    first, second = build_messages([1, 5])
    bridge = create_bridge(format="deepgram").send_messages(first, error, second)
    assert bridge.rejections == ["body: the recognizer reported an error: NET-0001"]
    assert get_output_starts(bridge) == [1, 5]
