"""The interface between a partition's consumer and its state machine."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.amqp.rejections import reject_body, reject_delivery
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.daemon.store import AuditRecord
from phonoprint.daemon.store.history import TimedRecord
from phonoprint.workers.state_machine import Header, StateMachine, format_error_location

log = logging.getLogger(__name__)


class InputNotReadyError(Exception):
    """The handler cannot process a delivery until a background job completes."""


class PartitionHandler(ABC):
    """Decodes deliveries for one partition's state machine, and encodes its output."""

    accepts_bundles: ClassVar[bool] = False
    state_machine: StateMachine[Any]

    def __init__(self, context: WorkerContext, role: str) -> None:
        self._context, self._role = context, role

    @abstractmethod
    def handle_delivery(self, delivery: Delivery) -> None:
        """Pass the message in `delivery` to the state machine.

        Raise `InvalidMessageError` to send it to the rejects queue, or `InputNotReadyError`,
        before changing any state, to have it offered again in a later loop iteration.
        """

    @abstractmethod
    def _encode_payload(self, payload: Any, requires_checkpoint: bool) -> Output | None:
        """Return the message for one output of the state machine, or None if it is buffered."""

    def flush(self) -> list[Output]:
        """Run the state machine and encode its output. One encoding error affects no other."""
        outputs = []
        for payload, requires_checkpoint in self.state_machine.flush():
            try:
                output = self._encode_payload(payload, requires_checkpoint)
            except Exception as error:  # a redelivery would fail in the same way
                location = format_error_location(error)
                log.error("cannot encode a %s: %s", type(payload).__name__, location)
                output = self._reject_body(f"failed: {location}", b"")
            if output is not None:
                outputs.append(output)
        return outputs

    def reject_delivery(self, reason: str, delivery: Delivery) -> Output:
        """Count a rejection, and return the copy of `delivery` for the rejects queue."""
        self._context.metrics.increment("rejects", self._role)
        return reject_delivery(self._context.names, reason, delivery)

    @abstractmethod
    def contains_speech(self, row: bytes) -> bool:
        """Return whether a session row has phones, words or a fingerprint. Runs off the I/O loop.

        A row without them is stored more compactly.
        """

    def pop_audit_records(self) -> Sequence[AuditRecord]:
        """Remove and return the audit records for the next checkpoint."""
        return ()

    @property
    def has_urgent_history(self) -> bool:
        """Whether a history record that later calls depend on is waiting for a checkpoint."""
        return False

    def pop_history_records(self) -> Sequence[TimedRecord]:
        """Remove and return the history records for the next checkpoint."""
        return ()

    def _reject_body(self, reason: str, body: bytes) -> Output:
        self._context.metrics.increment("rejects", self._role)
        return reject_body(self._context.names, reason, body)


# Creates a handler from a partition's stored header and session rows. Runs off the I/O loop.
type HandlerFactory[H: PartitionHandler] = Callable[[Header | None, Mapping[str, bytes]], H]
