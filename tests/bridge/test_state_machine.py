import random

import pytest
from bridge.bus import (
    OfflineBridge,
    build_call_center_config,
    build_event_message,
    build_phones_message,
    build_words_message,
)
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.schemas import limits
from phonoprint.schemas.messages import Claim, End, Open, PhoneChunk, WordChunk


def build_rows(start_index, end_index, label_prefix="a", seconds=0.1):
    """Return phones of duration `seconds` that start every 0.1 s."""
    indices = range(start_index, end_index)
    return [(f"{label_prefix}{i % 7}", i / 10, i / 10 + seconds) for i in indices]


def build_chunks(count, call_id="c", **options):
    return [
        build_phones_message(call_id, build_rows(5 * i, 5 * i + 5, **options)) for i in range(count)
    ]


def build_utterance(start, text):
    rows = [(word, start + i / 2, start + i / 2 + 0.4) for i, word in enumerate(text.split())]
    return build_words_message("c", rows)


def get_output_texts(bridge):
    utterances = [
        utterance for chunk in bridge.get_output(WordChunk) for utterance in chunk.utterances
    ]
    return [" ".join(word.word for word in utterance.words) for utterance in utterances]


def get_output_starts(bridge):
    return [start for chunk in bridge.get_output(PhoneChunk) for start in chunk.starts]


END_MESSAGE = build_event_message("c", event="hangup")


@pytest.fixture
def bridge():
    return OfflineBridge(build_call_center_config())


@pytest.fixture
def words_bridge():
    return OfflineBridge('format = "vosk"\nsession = "key:1"\ncaller = "*"')


def test_a_call_becomes_an_open_message_numbered_chunks_and_an_end_message(bridge):
    first = build_phones_message("c", build_rows(0, 5), customer="ada")
    bridge.send_messages(first._replace(extra_properties={"correlation_id": "ticket"}))
    bridge.send_messages(*build_chunks(3)[1:], build_utterance(0, "yes"), END_MESSAGE)
    open_message, *middle, end = bridge.advance_clock(3).output
    assert (open_message.claim, open_message.correlation_id) == ("ada", "ticket")
    assert open_message.route == "asr"
    assert (open_message.streams, open_message.words) == (("en",), True)
    assert [chunk.seq for chunk in middle] == [0, 1, 2, 0]
    assert end == End(session="c", phone_chunks={"en": 3}, word_chunks=1)
    assert bridge.machine.open_session_count == 0


@given(st.randoms(use_true_random=False), st.sampled_from([0.1, 0.045]))
def test_order_and_duplicates_do_not_change_the_chunks(rng, seconds):
    messages = build_chunks(20, seconds=seconds)
    expected = (
        OfflineBridge(build_call_center_config())
        .send_messages(*messages, END_MESSAGE)
        .advance_clock(3)
    )
    shuffled = [*messages, *rng.choices(messages, k=10), END_MESSAGE]
    rng.shuffle(shuffled)
    actual = (
        OfflineBridge(build_call_center_config())
        .send_messages(*shuffled)
        .advance_clock(3)
        .send_messages(*messages)
    )
    assert (actual.output, actual.rejections) == (expected.output, [])
    assert len(get_output_starts(actual)) == 100


@pytest.mark.parametrize("seed", range(40))
def test_a_sequence_number_keeps_its_content_when_a_crash_replays_input_in_another_order(seed):
    rng, bridge = random.Random(seed), OfflineBridge(build_call_center_config())
    messages = [*build_chunks(30), *(build_utterance(3 * i, f"word number {i}") for i in range(5))]
    messages.sort(key=lambda _: rng.random())
    unacknowledged = []
    for message in messages:
        bridge.send_messages(message)
        unacknowledged.append(message)
        if rng.random() < 0.1:
            bridge.save_checkpoint()
            unacknowledged.clear()
        if rng.random() < 0.2:
            bridge.restore_checkpoint()
            bridge.send_messages(*rng.sample(unacknowledged, len(unacknowledged)))
    bridge.send_messages(END_MESSAGE).advance_clock(3)
    chunks_by_number = {}
    for chunk in [*bridge.get_output(PhoneChunk), *bridge.get_output(WordChunk)]:
        assert chunks_by_number.setdefault((type(chunk), chunk.seq), chunk) == chunk
    counts = {"phone_chunks": {"en": 30}, "word_chunks": len(chunks_by_number) - 30}
    assert bridge.get_output(End) == [End(session="c", **counts)]
    assert sorted(get_output_texts(bridge)) == [f"word number {i}" for i in range(5)]
    assert (len(bridge.get_output(Open)), bridge.rejections) == (1, [])


def test_contiguous_phones_require_no_checkpoint(bridge):
    bridge.send_messages(build_chunks(1)[0])
    stored_row = bridge.rows["c"]
    assert bridge.send_messages(*build_chunks(9)).rows["c"] == stored_row
    assert len(bridge.get_output(PhoneChunk)) == 9


def test_a_missing_chunk_is_skipped_and_rejected_if_it_arrives_later(bridge):
    messages = build_chunks(4)
    assert (
        len(
            bridge.send_messages(messages[0], *messages[2:]).advance_clock(1).get_output(PhoneChunk)
        )
        == 1
    )
    assert [chunk.seq for chunk in bridge.advance_clock(1).get_output(PhoneChunk)] == [0, 1, 2]
    (reason,) = bridge.send_messages(*messages).rejections
    assert "arrived after later ones" in reason


def test_cumulative_messages_add_only_the_new_phones(bridge):
    bridge.send_messages(
        *(build_phones_message("c", build_rows(0, count)) for count in range(10, 101, 10))
    )
    assert (get_output_starts(bridge), bridge.rejections) == ([i / 10 for i in range(100)], [])


def test_a_large_message_is_split_at_the_chunk_size_limit(bridge):
    bridge.send_messages(build_phones_message("c", build_rows(0, limits.MAX_PHONES_PER_CHUNK + 1)))
    assert [len(chunk.labels) for chunk in bridge.get_output(PhoneChunk)] == [
        limits.MAX_PHONES_PER_CHUNK,
        1,
    ]


def test_a_duplicate_final_result_is_sent_once_even_inside_a_longer_one(words_bridge):
    bridge = words_bridge
    bridge.send_messages(
        build_utterance(0, "my name"),
        build_utterance(0, "my name"),
        build_utterance(0, "my name is ada"),
        build_utterance(1, "is"),
    )
    assert (get_output_texts(bridge), bridge.rejections) == (["my name", "is ada"], [])


def test_an_out_of_order_final_result_is_sent_and_can_be_reordered(words_bridge):
    messages = build_utterance(5, "second"), build_utterance(0, "first")
    assert get_output_texts(words_bridge.send_messages(*messages)) == ["second", "first"]
    reordering_bridge = OfflineBridge(
        build_call_center_config(extra_settings="word_reorder_seconds = 1")
    )
    assert get_output_texts(reordering_bridge.send_messages(*messages).advance_clock(2)) == [
        "first",
        "second",
    ]


def test_words_are_sent_after_their_phones_or_after_the_reorder_timeout(bridge):
    first, second = build_chunks(2)
    assert get_output_texts(bridge.send_messages(first, build_utterance(0, "yes"))) == []
    assert get_output_texts(bridge.send_messages(second, build_utterance(3, "no"))) == ["yes"]
    assert get_output_texts(bridge.advance_clock(2)) == ["yes", "no"]


def test_conflicting_words_for_the_same_time_are_rejected(bridge):
    bridge.send_messages(
        build_utterance(0, "send the money"), build_utterance(0, "spend some honey")
    ).advance_clock(2)
    assert get_output_texts(bridge) == ["send the money"]
    assert "different words arrived earlier" in bridge.rejections[0]


def test_a_long_call_has_bounded_state_and_all_its_duplicates_are_detected(bridge):
    messages = [
        *build_chunks(1500, seconds=0.05),
        *(build_utterance(3 * i, f"a b {i}") for i in range(1500)),
    ]
    count = len(bridge.send_messages(*messages).advance_clock(2).output)
    assert (len(get_output_starts(bridge)), len(get_output_texts(bridge))) == (7500, 1500)
    bridge.save_checkpoint()
    assert len(bridge.rows["c"]) < 6000
    assert (len(bridge.send_messages(*messages).output), bridge.rejections) == (count, [])


@pytest.mark.parametrize("has_ended", [False, True])
def test_another_call_with_the_same_id_adds_nothing_and_is_reported(bridge, has_ended):
    bridge.send_messages(*build_chunks(30), *[END_MESSAGE] * has_ended).advance_clock(3)
    bridge.send_messages(*build_chunks(60, label_prefix="b")[0 if has_ended else 10 :])
    assert all(
        label.startswith("a") for chunk in bridge.get_output(PhoneChunk) for label in chunk.labels
    )
    first, second = bridge.get_output(Open)
    assert first != second
    assert "belongs to another call" in bridge.rejections[-1]


def test_a_late_claim_and_a_changed_claim_are_forwarded(bridge):
    bridge.send_messages(
        *build_chunks(1),
        *(build_event_message("c", customer=name) for name in ("ada", "ada", "eve")),
    )
    assert bridge.output[0].claim is None
    assert [claim.claim for claim in bridge.get_output(Claim)] == ["ada", "eve"]


def test_speech_within_end_seconds_is_sent_and_later_speech_is_rejected(bridge):
    messages = build_chunks(3)
    bridge.send_messages(messages[0], END_MESSAGE).advance_clock(2).send_messages(
        messages[1]
    ).advance_clock(3).send_messages(*messages, END_MESSAGE)
    assert bridge.get_output(End)[0].phone_chunks == {"en": 2}
    assert bridge.rejections == ["the call has ended (end_seconds, idle_seconds)"]


def test_an_end_message_alone_opens_no_session_but_ends_the_speech_that_follows(bridge):
    assert bridge.send_messages(END_MESSAGE).advance_clock(10).output == []
    assert len(bridge.send_messages(*build_chunks(2)).advance_clock(3).get_output(End)) == 1


def test_the_idle_timeout_ends_a_call_but_not_while_the_agent_speaks():
    bridge = OfflineBridge(
        build_call_center_config(extra_settings="idle_seconds = 10"), idle_timeout=30
    ).send_messages(*build_chunks(1))
    for _ in range(5):
        bridge.advance_clock(9).send_messages(
            build_phones_message("c", build_rows(5, 10), leg="agent", customer="the agent")
        )
    assert not bridge.get_output(End)
    assert bridge.get_output(Open) == bridge.output[:1] * 5  # keepalives
    assert bridge.advance_clock(10).get_output(End) == [End(session="c", phone_chunks={"en": 1})]
    assert not bridge.get_output(Claim)


def test_closed_calls_are_evicted_and_open_calls_are_limited():
    bridge = OfflineBridge(build_call_center_config(), remember_closed=5, max_open_sessions=1)
    bridge.send_messages(*build_chunks(1), *build_chunks(1, "other"), END_MESSAGE).advance_clock(
        8
    ).save_checkpoint()
    assert (bridge.rows, bridge.rejections) == ({}, ["too many calls are open (max_open_sessions)"])
