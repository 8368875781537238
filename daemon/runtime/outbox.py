"""A partition's output, from its creation until the broker confirms it."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from phonoprint.daemon.amqp.publisher import Output, Publisher

_MAX_MESSAGES = 5000
_MAX_BYTES = 8 << 20


class _DeferredOutput(NamedTuple):
    sequence_number: int
    received_at: float | None


class Outbox:
    """Publishes output at once, or defers it until a checkpoint that contains it is stored."""

    def __init__(self, publisher: Publisher) -> None:
        self.last_sequence_number = 0
        self._publisher = publisher
        self._unconfirmed: dict[int, Output] = {}  # by sequence number; includes deferred output
        self._deferred: deque[_DeferredOutput] = deque()
        self._byte_count = 0

    @property
    def has_deferred_output(self) -> bool:
        """Whether any output is waiting for a checkpoint."""
        return bool(self._deferred)

    @property
    def is_full(self) -> bool:
        """Whether the partition must stop taking input until the broker confirms output."""
        return len(self._unconfirmed) > _MAX_MESSAGES or self._byte_count > _MAX_BYTES

    @property
    def is_too_large_to_store(self) -> bool:
        """Whether a checkpoint should wait for confirms: the output is large and all published."""
        return self._byte_count > _MAX_BYTES and not self._deferred

    def list_unconfirmed(self) -> list[Output]:
        """Return the output that a checkpoint must contain, in order."""
        return list(self._unconfirmed.values())

    def add_outputs(self, outputs: Sequence[Output], received_at: float | None = None) -> None:
        """Publish or defer the outputs of one flush, caused by input of Unix time `received_at`.

        An output that `requires_checkpoint` is deferred and is a barrier: the other outputs of
        this flush and of later ones wait with it, except one that `bypasses_barrier`.
        """
        has_barrier = bool(self._deferred) or any(output.requires_checkpoint for output in outputs)
        for output in outputs:
            sequence_number = self._append_output(output)
            if output.requires_checkpoint or (has_barrier and not output.bypasses_barrier):
                self._deferred.append(_DeferredOutput(sequence_number, received_at))
            else:
                self._publish_output(sequence_number, received_at)

    def restore_outputs(self, outputs: Sequence[Output]) -> None:
        """Publish the outputs of a loaded checkpoint. They are stored, so none is deferred."""
        for output in outputs:
            self._publish_output(self._append_output(output), received_at=None)

    def release_outputs(self, last_sequence_number: int) -> None:
        """Publish the deferred outputs up to `last_sequence_number`, which are now stored."""
        while self._deferred and self._deferred[0].sequence_number <= last_sequence_number:
            deferred = self._deferred.popleft()
            self._publish_output(deferred.sequence_number, deferred.received_at)

    def _append_output(self, output: Output) -> int:
        self.last_sequence_number += 1
        self._unconfirmed[self.last_sequence_number] = output
        self._byte_count += len(output.body)
        return self.last_sequence_number

    def _publish_output(self, sequence_number: int, received_at: float | None) -> None:
        on_confirm = partial(self._remove_output, sequence_number)
        self._publisher.send(self._unconfirmed[sequence_number], on_confirm, received_at)

    def _remove_output(self, sequence_number: int) -> None:
        self._byte_count -= len(self._unconfirmed.pop(sequence_number).body)
