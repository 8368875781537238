"""A message is either valid or rejected with a reason, for any bytes."""

import random
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.codec import INPUTS, JSON, MSGPACK, InvalidMessageError, encode_message
from phonoprint.schemas.messages import Claim, End, Open, PhoneChunk, Utterance, Word, WordChunk
from phonoprint.schemas.results import Summary
from phonoprint.workers.engine import Engine

CHUNK = {"type": "phones", "session": "s", "stream": "en", "seq": 0}
CHUNK |= {"labels": ["AA"], "starts": [0.0], "ends": [0.1]}
OVERSIZED_COUNT = limits.MAX_PHONES_PER_CHUNK + 1


@pytest.mark.parametrize("content_type", [MSGPACK, JSON])
def test_messages_round_trip_in_both_encodings(messages, content_type):
    assert [
        INPUTS.decode(encode_message(message, content_type), content_type) for message in messages
    ] == messages


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2}, "version"),
        ({"type": "phone"}, "type"),
        ({"seq": "0"}, "seq"),
        ({"seq": -1}, "seq"),
        ({"session": ""}, "session"),
        ({"starts": [float("nan")]}, "starts"),
        ({"ends": [float("inf")]}, "ends"),
        ({"starts": [-0.1]}, "starts"),
        ({"starts": [0.2]}, "ends before it starts"),
        ({"ends": []}, "differ in length"),
        ({"log_likelihoods": [float("nan")]}, "log_likelihoods"),
        ({"log_likelihood": [-1.0]}, "unknown field"),
        ({"speech": [[2, 3], [0, 1]]}, "out of order"),
        (
            {
                "labels": ["a"] * OVERSIZED_COUNT,
                "starts": [0] * OVERSIZED_COUNT,
                "ends": [0] * OVERSIZED_COUNT,
            },
            "length",
        ),
        ({"labels": ["a" * limits.MAX_MESSAGE_BYTES]}, "the limit is"),
    ],
)
def test_a_bad_chunk_is_rejected_with_a_reason(change, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        INPUTS.decode(msgspec.msgpack.encode(CHUNK | change))


@pytest.mark.parametrize(
    ("body", "content_type"),
    [(b'{"x":' + b"[" * 500_000, JSON), (b"\x81\xa1x" + b"\x91" * 500_000, MSGPACK)],
    ids=[JSON, MSGPACK],
)
def test_deep_nesting_is_rejected(body, content_type):
    with pytest.raises(InvalidMessageError):
        INPUTS.decode(body, content_type)


def test_content_types_are_parsed_with_any_case_and_parameters():
    assert INPUTS.decode(encode_message(CHUNK, JSON), "Application/JSON; charset=utf-8").seq == 0
    assert INPUTS.decode(encode_message(CHUNK), None).seq == 0
    with pytest.raises(InvalidMessageError, match="text/xml"):
        INPUTS.decode(b"<a/>", "text/xml")


@pytest.mark.parametrize("content_type", [MSGPACK, JSON])
def test_corrupt_bodies_raise_only_invalid_message_errors(messages, content_type):
    rng, rejected_count = random.Random(0), 0
    for _ in range(5000):
        body = bytearray(encode_message(rng.choice(messages), content_type))
        for _ in range(rng.randint(1, 3)):
            index = rng.randrange(len(body))
            body[index : index + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        try:
            INPUTS.decode(bytes(body), content_type)
        except InvalidMessageError:
            rejected_count += 1
    assert 2500 < rejected_count < 5000


TIMES = st.floats(0, 20) | st.sampled_from([0.0, 2.5, 600.0, 86_000.0, 1e10])
SPANS = st.tuples(TIMES, TIMES).map(sorted)
SCORES = st.floats(-1e12, 1e12)
STREAMS = st.sampled_from(["en", "de", "xx"])
SEQUENCE_NUMBERS = st.integers(0, 2)
WORDS = st.builds(
    lambda text, span, score, confidence: Word(text, *span, score, confidence),
    st.text(min_size=1, max_size=8),
    SPANS,
    st.none() | SCORES,
    st.none() | st.floats(0, 1),
)
UTTERANCES = st.builds(
    lambda span, words: Utterance(*span, tuple(words)), SPANS, st.lists(WORDS, max_size=3)
)


@st.composite
def draw_phone_chunk(draw):
    spans = draw(st.lists(SPANS, max_size=6))
    size_limits = {"min_size": len(spans), "max_size": len(spans)}
    return PhoneChunk(
        session="s",
        stream=draw(STREAMS),
        seq=draw(SEQUENCE_NUMBERS),
        labels=draw(st.lists(st.sampled_from(["AA", "SIL", "a", "\0"]), **size_limits)),
        starts=[start for start, _ in spans],
        ends=[end for _, end in spans],
        log_likelihoods=draw(st.none() | st.lists(SCORES, **size_limits)),
        speech=draw(st.none() | st.lists(SPANS.map(tuple), max_size=1)),
        until=draw(TIMES),
    )


ARBITRARY_MESSAGES = st.one_of(
    draw_phone_chunk(),
    draw_phone_chunk(),
    st.builds(
        WordChunk,
        session=st.just("s"),
        seq=SEQUENCE_NUMBERS,
        utterances=st.lists(UTTERANCES, max_size=2),
    ),
    st.builds(End, session=st.just("s"), phone_chunks=st.dictionaries(STREAMS, SEQUENCE_NUMBERS)),
    st.builds(Claim, session=st.just("s"), claim=st.just("other")),
)


def test_any_valid_but_arbitrary_session_ends_once_and_is_not_accepted(model, dev, target_trial):
    enrollment_calls = [dev.calls[call] for call in dev.enroll[target_trial.model]]

    @settings(max_examples=150)
    @given(st.lists(ARBITRARY_MESSAGES, max_size=12), st.integers(0, 3))
    def check_session(messages, index):
        engine, results = Engine(model), []
        engine.enrol("x", enrollment_calls)
        messages.insert(index, Open(session="s", claim="x", streams=("en", "de"), words=True))
        for message in messages:
            with suppress(BadInput):
                engine.send(message)
            results += engine.results()
        engine.tick(300)
        results += engine.results()
        (summary,) = [result for result in results if isinstance(result, Summary)]
        assert summary.outcome != "accept"
        assert summary.ending != "failed"
        assert len({result.id for result in results}) == len(results)

    check_session()
