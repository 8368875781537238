"""Control requests on a store with no service, and calls that enrollment must refuse."""

import uuid

from msgspec import UNSET
from sqlalchemy import func, select

from phonoprint.daemon.control.operations import RequestExecutor
from phonoprint.daemon.control.voiceprints import load_voiceprints
from phonoprint.daemon.store import tables
from phonoprint.data.call import Call, Phones
from phonoprint.schemas import control
from phonoprint.schemas.control import Import


class ControlDriver:
    """Executes requests on a store. `alice_calls` and `bob_calls` are two speakers' call ids."""

    def __init__(self, store, model, dev):
        self._store, self._model, self._dev = store, model, dev
        self.executor = RequestExecutor(store, model)
        self.alice_calls, self.bob_calls = (
            [call_id for call_id, speaker in dev.utt2spk.items() if speaker == name]
            for name in list(dev.enroll)[:2]
        )

    def send_request(self, request_type, request_id=None, **fields):
        request = request_type(id=request_id or uuid.uuid4().hex, **fields)
        return self.executor.execute_request(request, actor="tester")

    def enroll_calls(
        self, calls, mode="new", speaker="alice", request_id=None, override=UNSET, **fields
    ):
        """Import `calls`, a list of call ids or a dict of calls, and return the outcome."""
        if not isinstance(calls, dict):
            calls = {call_id: self._dev.calls[call_id] for call_id in calls}
        speech = {call_id: call.to_bytes() for call_id, call in calls.items()}
        record = control.Portable(speaker=speaker, calls=speech, **fields)
        return self.send_request(
            Import, request_id, record=record, mode=mode, override=override
        ).outcome

    def load_voiceprint(self, speaker="alice", model=None):
        """Return the store's voiceprint as bytes, or the reason why there is none."""
        result = load_voiceprints(self._store, model or self._model, [speaker])[speaker]
        return result if isinstance(result, str) else result.to_bytes()

    def compute_voiceprint(self, call_ids, model=None):
        """Return the voiceprint that the library computes for alice, without the store."""
        calls = {call_id: self._dev.calls[call_id] for call_id in call_ids}
        return (model or self._model).require_speaker().enroll_speaker(calls, "alice").to_bytes()

    def count_rows(self):
        with self._store.database.begin_read() as connection:
            return {
                table.name: connection.scalar(select(func.count()).select_from(table))
                for table in (tables.speakers, tables.calls, tables.voiceprints)
            }


def truncate_call(call, seconds):
    streams = {}
    for name, phones in call.streams.items():
        mask = phones.ends <= seconds
        streams[name] = Phones(
            phones.alphabet, phones.ids[mask], phones.starts[mask], phones.ends[mask]
        )
    return Call(streams, call.speech)


def rename_phone_labels(call):
    streams = {}
    for name, phones in call.streams.items():
        alphabet = [f"x{label}" for label in phones.alphabet]
        streams[name] = Phones(alphabet, phones.ids, phones.starts, phones.ends)
    return Call(streams)
