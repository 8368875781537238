"""Speaker embeddings through a bridge."""

import json
from operator import attrgetter

import pytest
from bridge.bus import (
    BusMessage,
    OfflineBridge,
    TimedMessage,
    build_call_center_config,
    build_event_message,
    build_timed_messages,
    build_words_message,
)
from bridge.test_parser import create_bridge
from bridge.test_state_machine import build_chunks
from hypothesis import given
from hypothesis import strategies as st
from support.messages import create_engine, find_trial, get_summary, send_messages

from phonoprint.errors import BadInput
from phonoprint.schemas.messages import EmbeddingChunk, End, Open

VECTOR_SETTINGS = {"format": "none", "embedding_stream": "ecapa", "vector": "body:voice.values"}
VECTOR_SETTINGS |= {"vector_start": "body:start", "vector_end": "body:end"}


def build_vector_message(start, values=None, **headers):
    body = {"voice": {"values": values or [start, -1]}, "start": start, "end": start + 3}
    return BusMessage("c", json.dumps(body).encode(), headers)


def build_vosk_message(start, word, spk):
    message = build_words_message("c", [(word, start, start + 2)])
    body = json.loads(message.body) | {"spk": spk, "spk_frames": 150}
    return message._replace(body=json.dumps(body).encode())


def create_call_center_bridge(streams=("en",)):
    config = build_call_center_config(streams=streams)
    return OfflineBridge(config.replace('"vosk"', '"vosk"\nembedding_stream = "vosk"'))


def get_output_ends(bridge):
    return [end for chunk in bridge.get_output(EmbeddingChunk) for end in chunk.ends]


def test_vosks_speaker_vector_becomes_one_embeddings_message():
    bridge = create_bridge(format="vosk", embedding_stream="vosk", session="key:1", idle_seconds=1)
    message = build_vosk_message(1, "yes", [0.5, -1])
    bridge.send_messages(message, message).advance_clock(2).send_messages(message)
    assert bridge.get_output(Open)[0].embedding_streams == ("vosk",)
    fields = {"vectors": [[0.5, -1]], "starts": [1], "ends": [3], "speech_seconds": [1.5]}
    assert bridge.get_output(EmbeddingChunk) == [
        EmbeddingChunk(session="c", stream="vosk", seq=0, until=3, **fields)
    ]
    assert (bridge.get_output(End)[0].embedding_chunks, bridge.rejections) == ({"vosk": 1}, [])


@given(st.randoms(use_true_random=False))
def test_order_duplicates_and_a_restore_do_not_change_overlapping_windows(rng):
    messages = [build_vector_message(1 + index) for index in range(8)]
    shuffled = rng.sample(messages * 2, 16)
    bridge = create_bridge(**VECTOR_SETTINGS).send_messages(*shuffled[:8])
    bridge.save_checkpoint()
    bridge.restore_checkpoint()
    bridge.send_messages(*shuffled[8:]).advance_clock(2).send_messages(*messages)
    assert (get_output_ends(bridge), bridge.rejections) == (list(range(4, 12)), [])
    assert [chunk.seq for chunk in bridge.get_output(EmbeddingChunk)] == list(range(8))


def test_the_agents_vectors_and_those_of_an_unknown_channel_are_not_sent():
    bridge = create_bridge(**VECTOR_SETTINGS, channel="header:leg", caller="in").send_messages(
        build_vector_message(0, leg="in"),
        build_vector_message(3, leg="out"),
        build_vector_message(3),
    )
    assert get_output_ends(bridge.advance_clock(2)) == [3]
    assert bridge.rejections == ["header:leg is missing, so the channel is unknown"]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (build_vector_message(0, [0, 0]), "zero or constant"),
        (build_vector_message(0, ["a", 1]), "not a list of numbers"),
        (build_vector_message(-5), "out of range"),
        (BusMessage("c", b'{"voice": {"values": [1, 2]}}'), "body:start is missing"),
        (BusMessage("c", b"{}"), "the vector is missing"),
    ],
)
def test_an_invalid_vector_is_rejected_with_the_reason(message, reason):
    assert reason in create_bridge(**VECTOR_SETTINGS).send_messages(message).rejections[0]


def test_the_vectors_of_another_call_with_the_same_id_are_not_sent():
    first_call = [build_vector_message(start) for start in (0, 3)]
    second_call = [build_vector_message(start, [7, 8]) for start in (0, 3, 6)]
    bridge = create_bridge(**VECTOR_SETTINGS).send_messages(*first_call, *second_call)
    assert (get_output_ends(bridge), len(bridge.get_output(Open))) == ([3, 6], 2)
    assert all("another call" in reason for reason in bridge.rejections)


def test_vosks_vectors_continue_after_a_restart_only_in_a_call_with_phones():
    rows = [(1, "a"), (60, "b"), (1, "c"), (70, "d")]
    messages = [build_vosk_message(start, word, [ord(word), 1]) for start, word in rows]
    assert get_output_ends(create_call_center_bridge().send_messages(*messages)) == [3, 62, 65, 134]
    bridge = create_bridge(format="vosk", embedding_stream="vosk").send_messages(*messages)
    assert (get_output_ends(bridge), len(bridge.get_output(Open))) == ([3, 62], 2)


def test_an_empty_chunk_lets_the_phones_of_a_pause_be_scored():
    bridge = create_call_center_bridge().send_messages(*build_chunks(20)).advance_clock(3)
    assert [(chunk.vectors, chunk.until) for chunk in bridge.get_output(EmbeddingChunk)] == [
        ([], 5)
    ]


def test_a_session_accepts_the_bridges_phones_words_and_vectors(model, dev):
    trial, streams = find_trial(dev, True), model.inventory.streams
    bridge = create_call_center_bridge(streams)
    vectors = [TimedMessage(t + 2, build_vosk_message(t, "yes", [t, -1])) for t in (1, 4)]
    phones = build_timed_messages("c", dev.calls[trial.call], customer=trial.model)
    for index, (_, message) in enumerate(sorted(phones + vectors, key=attrgetter("time"))):
        bridge.send_messages(message).advance_clock(index % 20 == 0)
    bridge.send_messages(build_event_message("c", event="hangup")).advance_clock(3)
    summary = get_summary(send_messages(create_engine(model, dev, dev.enroll), bridge.output))
    assert (get_output_ends(bridge), bridge.rejections) == ([3, 6], [])
    assert (summary.outcome, summary.utterances) == ("accept", 2)
    assert not summary.incomplete_streams


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"embedding_stream": None}, "name the stream"),
        ({"vector": None}, "needs a vector"),
        ({"vector_start": None}, "set vector_start and vector_end"),
        ({"caller": "in"}, "need channel and caller"),
    ],
)
def test_invalid_vector_settings_name_the_fix(change, cause):
    with pytest.raises(BadInput, match=cause):
        create_bridge(**VECTOR_SETTINGS | change)
