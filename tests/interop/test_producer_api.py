"""The validation and the message builder that all Python producers share."""

import numpy as np
import pytest

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.codec import INPUTS, JSON, MSGPACK
from phonoprint.schemas.messages import Claim, End, Open, PhoneChunk, Utterance, Word, WordChunk
from phonoprint.schemas.writer import SessionWriter

pytestmark = pytest.mark.parametrize("content_type", [JSON, MSGPACK])


def test_validation_returns_the_body_and_the_message_with_builtin_types(content_type):
    message = End(session="a", phone_chunks={"en": np.int64(2)})
    validated = INPUTS.validate_message(message, content_type)
    assert validated.message == INPUTS.decode(validated.body, content_type) == message
    assert type(validated.message.phone_chunks["en"]) is int


@pytest.mark.parametrize(
    "message",
    [
        Claim(session="", claim="ada"),
        Claim(session="a", claim="\ud800"),
        Claim(session="a", claim=object()),
        Claim(session="a", claim="a" * limits.MAX_MESSAGE_BYTES),
        End(session="a", phone_chunks={"en": 2**70}),
    ],
    ids=["constraint", "lone surrogate", "unsupported type", "body size", "integer overflow"],
)
def test_validation_raises_bad_input_for_an_invalid_message(message, content_type):
    with pytest.raises(BadInput):
        INPUTS.validate_message(message, content_type)


def test_send_recognition_always_sends_phones_and_sends_words_only_if_there_are_any(content_type):
    messages, utterance = [], Utterance(1, 2, (Word("yes", 1, 2),))
    writer = SessionWriter(
        Open(session="a", streams=("en",), words=True),
        lambda message: messages.append(INPUTS.validate_message(message, content_type).message),
    )
    writer.send_recognition("en", [], [], [], until=1)
    writer.send_recognition("en", ["Y"], [1], [2], [-3], speech=[(1, 2)], utterances=[utterance])
    writer.end()
    columns = {"labels": ["Y"], "starts": [1], "ends": [2], "log_likelihoods": [-3]}
    assert messages[1:] == [
        PhoneChunk(session="a", stream="en", seq=0, labels=[], starts=[], ends=[], until=1),
        PhoneChunk(session="a", stream="en", seq=1, speech=[(1, 2)], **columns),
        WordChunk(session="a", seq=0, utterances=[utterance]),
        End(session="a", phone_chunks={"en": 2}, word_chunks=1),
    ]
