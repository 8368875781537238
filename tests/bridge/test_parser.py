import json
import re
from pathlib import Path

import msgspec
import pytest
from bridge.bus import BusMessage, OfflineBridge, build_call_center_config, build_phones_message
from hypothesis import given
from hypothesis import strategies as st

from phonoprint.daemon.settings import load_settings
from phonoprint.errors import BadFile, BadInput
from phonoprint.formats import FORMATS
from phonoprint.schemas.messages import Claim, EmbeddingChunk, End, Open, PhoneChunk, WordChunk
from phonoprint.workers.bridge.config import MAX_BODY_BYTES, BridgeConfig

VOSK_RESULT = {"result": [{"word": "yes", "start": 1.0, "end": 1.5, "conf": 0.8}], "text": "yes"}
CTM_BODY = b"c1 A 0 0.1 AH\nc1 B 0 0.1 EH\nc2 A 0 0.1 IY\n"


def create_bridge(**settings):
    table = {"session": "key", "caller": "*"} | settings
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items() if value is not None]
    return OfflineBridge("\n".join(lines))


def get_output_words(bridge):
    utterances = [
        utterance for chunk in bridge.get_output(WordChunk) for utterance in chunk.utterances
    ]
    return [word for utterance in utterances for word in utterance.words]


def build_deepgram_message(word, start, channel=0, is_final=True, speaker=None):
    words = [{"word": word, "start": start, "end": start + 0.5, "speaker": speaker}]
    body = {"type": "Results", "channel_index": [channel, 2], "is_final": is_final, "start": start}
    return BusMessage(
        "c", json.dumps(body | {"channel": {"alternatives": [{"words": words}]}}).encode()
    )


@pytest.mark.parametrize(
    ("selector", "session"),
    [
        ("key", "a.b.c"),
        ("key:1", "b"),
        ("key:-1", "c"),
        ("header:call", "17"),
        ("property:message_id", "m"),
        ("body:meta.ids.1", "second"),
    ],
)
def test_a_session_id_can_be_selected_from_any_part_of_a_message(selector, session):
    body = json.dumps(VOSK_RESULT | {"meta": {"ids": ["first", "second"]}}).encode()
    bridge = create_bridge(format="vosk", session=selector)
    bridge.send_messages(
        BusMessage("a.b.c", body, {"call": 17}, {"message_id": "m"}), BusMessage("", b"{}")
    )
    assert {message.session for message in bridge.output} == {session}
    assert "the session is unknown" in bridge.rejections[0]


@pytest.mark.parametrize("payload", [VOSK_RESULT, json.dumps(VOSK_RESULT)])
@pytest.mark.parametrize("codec", ["json", "msgpack"])
def test_the_payload_may_be_a_field_of_a_json_or_msgpack_body(payload, codec):
    body = getattr(msgspec, codec).encode({"call": "c", "asr": payload})
    bridge = create_bridge(format="vosk", session="body:call", payload="body:asr")
    bridge.send_messages(BusMessage("", body, {}, {"content_type": f"application/{codec}"}))
    assert [(word.word, word.confidence) for word in get_output_words(bridge)] == [("yes", 0.8)]


def test_interim_results_and_the_agent_channel_are_ignored():
    bridge = create_bridge(format="deepgram", caller=1)
    bridge.send_messages(
        build_deepgram_message("hello", 0),
        build_deepgram_message("ye", 1, 1, is_final=False),
        build_deepgram_message("yes", 1, 1),
        build_deepgram_message("yes", 1, 1),
    )
    assert ([word.word for word in get_output_words(bridge)], bridge.rejections) == (["yes"], [])


def test_a_body_with_several_calls_gives_each_call_its_caller_phones():
    bridge = create_bridge(format="ctm", stream="en", session=None, caller="A").send_messages(
        BusMessage("", CTM_BODY)
    )
    assert [(chunk.session, chunk.labels) for chunk in bridge.get_output(PhoneChunk)] == [
        ("c1", ["AH"]),
        ("c2", ["IY"]),
    ]


@pytest.mark.parametrize(
    ("settings", "messages", "reason"),
    [
        ({"format": "ctm", "session": None}, [BusMessage("", CTM_BODY)], "several channels"),
        ({"format": "ctm", "caller": "A"}, [BusMessage("c", CTM_BODY)], "several calls"),
        (
            {"format": "vosk", "caller": 0},
            [BusMessage("c", json.dumps(VOSK_RESULT).encode())],
            "no channel",
        ),
        (
            {"format": "deepgram", "channel": "header:leg"},
            [build_deepgram_message("a", 0)],
            "channel is unknown",
        ),
        (
            {"format": "deepgram", "speaker": 0},
            [build_deepgram_message("a", 0)],
            "names no speaker",
        ),
        (
            {"format": "deepgram", "offset": "header:at"},
            [build_deepgram_message("a", 0)],
            "not a time",
        ),
        ({"format": "deepgram"}, [BusMessage("c", b"[" * 100_000)], "body:"),
        ({"format": "deepgram"}, [BusMessage("c", bytes(MAX_BODY_BYTES + 1))], "the limit is"),
        (
            {"format": "deepgram"},
            [build_deepgram_message("a", 0)._replace(routing_key="c" * 201)],
            "over 200",
        ),
    ],
)
def test_ambiguous_or_invalid_messages_are_rejected_with_the_reason(settings, messages, reason):
    bridge = create_bridge(**settings).send_messages(*messages)
    assert reason in bridge.rejections[0]
    assert not get_output_words(bridge)


@pytest.mark.parametrize(
    "second_voice",
    [build_deepgram_message("b", 1, channel=1), build_deepgram_message("b", 1, speaker=1)],
)
def test_a_second_channel_or_speaker_rejects_the_rest_of_the_call(second_voice):
    bridge = create_bridge(format="deepgram").send_messages(
        build_deepgram_message("a", 0, speaker=0), second_voice, build_deepgram_message("c", 2)
    )
    assert [word.word for word in get_output_words(bridge)] == ["a"]
    assert ["the call has several" in reason for reason in bridge.rejections] == [True, True]


def test_times_that_restart_in_each_message_are_shifted_by_an_offset():
    messages = [
        BusMessage("c", f"0 0.5 {label}".encode(), {"at": offset})
        for label, offset in (("a", 0), ("b", 500))
    ]
    phone_bridge = create_bridge(
        format="allosaurus", stream="xx", offset="header:at", offset_unit="ms"
    )
    assert [
        chunk.starts for chunk in phone_bridge.send_messages(*messages).get_output(PhoneChunk)
    ] == [[0], [0.5]]
    assert (
        "need an offset"
        in create_bridge(format="allosaurus", stream="xx").send_messages(*messages).rejections[0]
    )
    word_bridge = create_bridge(format="deepgram", offset="header:at")
    assert (
        get_output_words(
            word_bridge.send_messages(build_deepgram_message("a", 1)._replace(headers={"at": "60"}))
        )[0].start
        == 61
    )


def test_kaldi_integer_ids_are_mapped_by_the_symbol_table(tmp_path):
    (tmp_path / "phones.txt").write_text("<eps> 0\nAH_B 1\n")
    bridge = create_bridge(format="ctm", stream="en", symbols=str(tmp_path / "phones.txt"))
    assert bridge.send_messages(BusMessage("c", b"c 1 0 0.1 1")).get_output(PhoneChunk)[
        0
    ].labels == ["AH"]


def test_an_end_message_need_not_be_recognizer_output_and_unmatched_messages_are_ignored():
    bridge = OfflineBridge(
        'format = "vosk"\nsession = "key:1"\ncaller = "*"\nkey = "asr.*"\n'
        'when = { "header:kind" = ["result", "event"] }\nend = { "body:event" = "hangup" }'
    )
    bridge.send_messages(BusMessage("asr.c", json.dumps(VOSK_RESULT).encode(), {"kind": "result"}))
    bridge.send_messages(
        BusMessage("asr.d", b"?", {"kind": "billing"}), BusMessage("crm.d", b"?", {"kind": "event"})
    )
    bridge.send_messages(
        BusMessage("asr.c", b'{"event": "hangup"}', {"kind": "event"})
    ).advance_clock(3)
    assert ([type(message) for message in bridge.output], bridge.rejections) == (
        [Open, WordChunk, End],
        [],
    )


@pytest.mark.parametrize("format_name", FORMATS)
@given(st.binary(max_size=60), st.text(max_size=12), st.none() | st.floats() | st.binary())
def test_any_message_is_translated_or_rejected(format_name, body, key, header):
    stream = "en" if FORMATS[format_name].kinds == ("phones",) else None
    bridge = create_bridge(format=format_name, stream=stream, claim="body:a.0", offset="header:at")
    bridge.send_messages(BusMessage(key, body, {"at": header}))
    assert bridge.output or bridge.rejections


def test_an_unlisted_stream_is_rejected():
    bridge = OfflineBridge(build_call_center_config()).send_messages(
        build_phones_message("c", [("AH", 0, 0.1)], "fr")
    )
    assert bridge.rejections == ["stream 'fr' is not among the bridge's streams"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"format": "vosk", "caller": None}, "set caller"),
        ({"format": "kaldi"}, "format must be one of"),
        ({"format": "rec"}, "name their stream"),
        ({"format": "ctm", "stream": "key:2"}, "list the phone streams"),
        ({"format": "ctm", "streams": ["en"]}, "none contains phones"),
        ({"format": "none"}, "none contains speech"),
    ],
)
def test_invalid_settings_raise_an_error_that_names_the_fix(settings, cause):
    with pytest.raises(BadInput, match=cause):
        create_bridge(**settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (build_call_center_config().replace("header:leg", "headers.leg"), "is not a selector"),
        (build_call_center_config(extra_settings="idle = 3"), "unknown field `idle`"),
        (build_call_center_config() * 2, "a unique name"),
    ],
)
def test_an_invalid_bridge_table_names_its_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bus.toml").write_text(text)
    with pytest.raises(BadFile, match=f"bus.toml.*{cause}"):
        load_settings(tmp_path / "bus.toml")


def test_a_settings_file_with_a_bom_tabs_and_crlf_gives_the_same_config(tmp_path):
    text = "\ufeff" + build_call_center_config().replace(" = ", "\t=\t").replace("\n", "\r\n\r\n")
    (tmp_path / "bus.toml").write_bytes(text.encode())
    assert load_settings(tmp_path / "bus.toml").bridge == (
        OfflineBridge(build_call_center_config()).config,
    )


def test_the_documented_bridges_work_and_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "bridge.md").read_text()
    first, second, third = map(OfflineBridge, re.findall(r"```toml\n(.*?)```", page, re.DOTALL))
    assert (
        get_output_words(
            first.send_messages(
                build_deepgram_message("yes", 0)._replace(routing_key="transcript.c")
            )
        )[0].word
        == "yes"
    )
    words_message = BusMessage(
        "call.c.words", json.dumps({"result": VOSK_RESULT}).encode(), {"leg": "customer"}
    )
    end_message = BusMessage("call.c.event", b'{"account": {"id": 7}, "event": "transfer"}')
    second.send_messages(words_message, end_message).advance_clock(3)
    assert [type(message) for message in second.output] == [Open, Claim, WordChunk, End]
    vector_body = {"call": "c", "account": "ada", "embedding": [1, 2], "start": 0, "end": 3}
    third.send_messages(BusMessage("", json.dumps(vector_body).encode()))
    assert [type(message) for message in third.output] == [Open, EmbeddingChunk]
    for name in (*BridgeConfig.__struct_fields__, *FORMATS):
        assert f"`{name}`" in page or f"[[bridge.{name}]]" in page
