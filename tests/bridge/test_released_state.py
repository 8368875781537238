"""`released_state.json` has a checkpoint written by release 0.1, and that release's next output.

The call `open` has a skipped gap, a buffered phone segment and a buffered utterance.
"""

import json
from pathlib import Path

import msgspec
from bridge.bus import (
    OfflineBridge,
    build_call_center_config,
    build_event_message,
    build_phones_message,
    build_words_message,
)

from phonoprint.schemas.messages import Input
from phonoprint.workers.bridge.call_state import decode_call, encode_call
from phonoprint.workers.bridge.state_machine import has_buffered_speech
from phonoprint.workers.state_machine import Header

STATE = json.loads(Path(__file__).with_name("released_state.json").read_text())
ROWS = {session_id: bytes.fromhex(row) for session_id, row in STATE["rows"].items()}


def build_chunk(call_id, start_index):
    indices = range(start_index, start_index + 5)
    return build_phones_message(call_id, [(f"a{i % 7}", i / 10, i / 10 + 0.1) for i in indices])


def remove_appended_fields(value, released_value):
    """Return `value` with each array cut to its length in `released_value`."""
    if isinstance(value, dict):
        return {key: remove_appended_fields(value[key], released_value[key]) for key in value}
    if isinstance(value, list):
        return list(map(remove_appended_fields, value, released_value, strict=False))
    return value


def test_released_rows_keep_their_fields_when_encoded_again():
    for row in ROWS.values():
        released, current = map(msgspec.msgpack.decode, (row, encode_call(decode_call(row))))
        assert remove_appended_fields(current, released) == released
    assert [key for key, row in ROWS.items() if has_buffered_speech(row)] == ["open"]


def test_a_released_checkpoint_continues_with_the_released_output():
    bridge = OfflineBridge(build_call_center_config())
    bridge.restore_checkpoint(msgspec.convert(STATE["header"], Header), ROWS)
    duplicate_words = build_words_message("open", [("my", 0, 0.4)])
    bridge.send_messages(build_chunk("closed", 5), build_chunk("open", 0), duplicate_words)
    assert bridge.output == []
    bridge.send_messages(build_chunk("open", 15), build_event_message("open", event="hangup"))
    assert bridge.advance_clock(3).output == msgspec.convert(STATE["output"], list[Input])
    assert bridge.rejections == []
