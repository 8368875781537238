"""The library API: the service's state machines in one process, with no broker and no store."""

import uuid
from collections.abc import Sequence
from typing import Any

from phonoprint.data.call import Call
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.model import Model
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.codec import INPUTS, InvalidMessageError
from phonoprint.schemas.messages import Input, Open
from phonoprint.schemas.results import Result
from phonoprint.schemas.writer import SessionWriter
from phonoprint.speaker.options import validate_false_accept_rate
from phonoprint.workers.fusion.state_machine import FusionStateMachine
from phonoprint.workers.memory_accounts import MemoryAccounts
from phonoprint.workers.model_registry import ModelRegistry
from phonoprint.workers.phone.session_input import RejectedChunk
from phonoprint.workers.phone.state_machine import PhoneStateMachine
from phonoprint.workers.policy import Policy
lazy from phonoprint.speaker import Voiceprint
lazy from phonoprint.speaker.customers import Customer


class Engine:
    """Accepts messages and returns results. `tick` is its clock, for timeouts and lockouts."""

    def __init__(self, model: Model, policy: Policy | None = None) -> None:
        policy = policy or Policy()
        if policy.false_accept_rate is not None:
            validate_false_accept_rate(policy.false_accept_rate)
        self.model = model
        self.rejected: list[RejectedChunk] = []  # chunks found invalid after `send` returned
        self._registry = ModelRegistry(model)
        self._phone_machine = PhoneStateMachine(self._registry, policy)
        self._fusion_machine = FusionStateMachine(self._registry, policy)
        self._accounts = MemoryAccounts(model, policy)
        self._watchlist: dict[str, Voiceprint] = {}

    def enrol(self, speaker: str, calls: Sequence[Call]) -> None:
        """Enroll `speaker`. Raises `EnrolmentRefused` for unusable speech or a listed voice."""
        if speaker in self._accounts:
            raise BadInput(f"speaker {speaker} is already enrolled; call forget() first")
        speaker_model, calls_by_id = self.model.require_speaker(), _assign_call_ids(speaker, calls)
        voiceprint = speaker_model.enroll_speaker(calls_by_id, speaker)
        if watchlist := self._registry.get_watchlist(self.model.version):
            batch, list_size = watchlist.voiceprints, len(watchlist.names)
            for call in calls:
                if speaker_model.find_watchlist_match(call, batch, list_size) is not None:
                    raise EnrolmentRefused("on_watchlist", "a call matches a watchlist entry")
        self._accounts.add_customer(Customer(speaker, speaker, calls_by_id, voiceprint))
        self._phone_machine.invalidate_voiceprints(self._accounts)  # the calibration may change

    def forget(self, speaker: str) -> None:
        """Delete the voiceprint and history of `speaker`, if any. Open sessions stop using them."""
        self._phone_machine.invalidate_voiceprints(self._accounts)
        self._accounts.delete_customer(speaker)

    def watch(self, name: str, calls: Sequence[Call]) -> None:
        """Add a known fraudster to the watchlist."""
        speaker_model = self.model.require_speaker()
        self._watchlist[name] = speaker_model.enroll_speaker(_assign_call_ids(name, calls), name)
        self._registry.set_watchlist(self.model, self._watchlist)

    def open(
        self,
        *,
        streams: Sequence[str] = (),
        claim: str | None = None,
        session: str | None = None,
        **options: Any,
    ) -> SessionWriter:
        """Open a session. `options` are the other fields of `Open`, such as `words=True`."""
        session_id = session or uuid.uuid4().hex
        open_message = Open(session=session_id, claim=claim, streams=tuple(streams), **options)
        return SessionWriter(open_message, self.send)

    def send(self, message: Input) -> None:
        """Process `message`. Raises `BadInput` if the service would reject it."""
        try:
            self._phone_machine.receive_message(INPUTS.validate_message(message).message)
        except InvalidMessageError as error:
            raise BadInput(str(error)) from None

    def tick(self, seconds: float) -> None:
        """Advance the clock by `seconds`, and apply the timeouts that expire."""
        self._resolve_claims()
        self._phone_machine.advance_clock(seconds)
        self._fusion_machine.advance_clock(seconds)

    def results(self) -> list[Result]:
        """Return the results that have become ready since the previous call."""
        results = self._process_input()
        while self._phone_machine.is_blocked_on_voiceprint:  # a claim was corrected
            results += self._process_input()
        return results

    def _process_input(self) -> list[Result]:
        self._resolve_claims()
        for payload, _ in self._phone_machine.flush():
            if isinstance(payload, RejectedChunk):
                self.rejected.append(payload)
            elif not isinstance(payload, CaptureReply):
                self._fusion_machine.receive_evidence(payload)
        results = [output.payload.result for output in self._fusion_machine.flush()]
        for record in self._fusion_machine.pop_history_records():
            if self._accounts.add_record(record, self._phone_machine.clock_seconds):
                self._phone_machine.invalidate_voiceprints([record.claim or ""])
        self._phone_machine.discard_changes()
        self._fusion_machine.discard_changes()
        return results

    def _resolve_claims(self) -> None:
        now = self._phone_machine.clock_seconds
        for model, claims in self._phone_machine.get_pending_claims().items():
            accounts = {claim: self._accounts.find_account(claim, now) for claim in claims}
            self._phone_machine.set_accounts(model, accounts)


def _assign_call_ids(name: str, calls: Sequence[Call]) -> dict[str, Call]:
    # The NUL prefix cannot match the id of a background call.
    return {f"\0{name}\0{index}": call for index, call in enumerate(calls)}
