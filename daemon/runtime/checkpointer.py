"""Loads and stores a partition's state off the I/O loop, under the partition's epoch."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import msgspec

from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.runtime.partition_handler import HandlerFactory, PartitionHandler
from phonoprint.daemon.runtime.store_errors import STORE_RETRY_SECONDS
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.daemon.store import FencedError
from phonoprint.daemon.store.history import HistoryUpdate
from phonoprint.workers.state_machine import Header

log = logging.getLogger(__name__)
_SLOW_STORE_SECONDS = 5.0
_GOLDEN_RATIO_FRACTION = 0.618  # its multiples modulo 1 are evenly spread


class _StoredHeader(msgspec.Struct):
    header: Header
    outbox: list[Output]


def has_stored_output(stored_header: bytes | None) -> bool:
    """Return whether a partition's stored header has output that may be unpublished."""
    return bool(stored_header and msgspec.msgpack.decode(stored_header, type=_StoredHeader).outbox)


class Checkpointer:
    """Runs one store job at a time, and retries it until it succeeds, is fenced or is canceled.

    `on_fenced` is called when another worker has acquired the partition.
    """

    def __init__(
        self,
        context: WorkerContext,
        queue: str,
        partition_index: int,
        on_fenced: Callable[[], None],
    ) -> None:
        self._context, self._queue, self._on_fenced = context, queue, on_fenced
        self._epoch = 0
        self._has_stored_output = self._is_canceled = False
        self._busy_since: float | None = None
        # Stagger the partitions' checkpoints, so that one does not delay another.
        phase = partition_index * _GOLDEN_RATIO_FRACTION % 1
        self._due_at = context.clock() + context.settings.checkpoint_seconds * phase

    @property
    def is_busy(self) -> bool:
        """Whether a load or a save is in progress."""
        return self._busy_since is not None

    @property
    def is_slow(self) -> bool:
        """Whether the job in progress has taken long enough to fail the readiness check."""
        busy_since = self._busy_since
        return busy_since is not None and self._context.clock() - busy_since > _SLOW_STORE_SECONDS

    @property
    def is_due(self) -> bool:
        """Whether `checkpoint_seconds` have passed since the last full checkpoint."""
        return self._context.clock() >= self._due_at

    def load_partition[H: PartitionHandler](
        self, create_handler: HandlerFactory[H], on_loaded: Callable[[H, list[Output]], None]
    ) -> None:
        """Fence earlier owners, then call `on_loaded` with a handler and the stored outbox."""

        def load() -> tuple[int, H, list[Output]]:
            state = self._context.store.sessions.acquire_partition(self._queue)
            if state.header is None:
                return state.epoch, create_handler(None, state.sessions), []
            stored = msgspec.msgpack.decode(state.header, type=_StoredHeader)
            return state.epoch, create_handler(stored.header, state.sessions), stored.outbox

        def on_success(result: tuple[int, H, list[Output]]) -> None:
            self._epoch, handler, outputs = result
            self._has_stored_output = bool(outputs)
            on_loaded(handler, outputs)

        self._start_job(load, on_success)

    def save_checkpoint(
        self,
        handler: PartitionHandler,
        outputs: list[Output],
        on_saved: Callable[[], None],
        *,
        nondeterministic_only: bool = False,
    ) -> bool:
        """Store the changed sessions, new records and unconfirmed `outputs` in one transaction.

        With `nondeterministic_only`, store only the sessions that had a nondeterministic event.
        Return False, and do not call `on_saved`, if the store is already up to date.
        """
        if not nondeterministic_only:
            self._due_at = self._context.clock() + self._context.settings.checkpoint_seconds
        state_machine = handler.state_machine
        rows = state_machine.take_snapshot(nondeterministic_only=nondeterministic_only)
        audit_records, history_records = handler.pop_audit_records(), handler.pop_history_records()
        if not (rows or audit_records or history_records or outputs or self._has_stored_output):
            return False
        self._has_stored_output = bool(outputs)
        save = partial(
            self._context.store.sessions.save_checkpoint,
            self._queue,
            epoch=self._epoch,
            header=msgspec.msgpack.encode(_StoredHeader(state_machine.header, outputs)),
            sessions=rows,
            audit_records=audit_records,
            history=HistoryUpdate(history_records, self._context.settings),
            contains_speech=handler.contains_speech,
        )

        def on_success(_: None) -> None:
            state_machine.confirm_snapshot()
            on_saved()

        self._start_job(save, on_success)
        return True

    def cancel(self) -> None:
        """Stop retrying, and ignore the result of the job in progress."""
        self._is_canceled = True
        self._context.store_errors.clear_error(self._queue)

    def _start_job[T](self, job: Callable[[], T], on_success: Callable[[T], None]) -> None:
        self._busy_since = self._context.clock()
        self._submit_job(job, on_success)

    def _submit_job[T](self, job: Callable[[], T], on_success: Callable[[T], None]) -> None:
        if not self._is_canceled:
            self._context.run_in_background(job, partial(self._on_job_done, job, on_success))

    def _on_job_done[T](
        self, job: Callable[[], T], on_success: Callable[[T], None], future: Future[T]
    ) -> None:
        if self._is_canceled:
            return
        if isinstance(future.exception(), FencedError):
            log.info("%s has another owner", self._queue)
            self._on_fenced()
        elif self._context.store_errors.record_result(self._queue, future.exception()):
            self._busy_since = None
            on_success(future.result())
        else:
            retry = partial(self._submit_job, job, on_success)
            self._context.connection.call_later(STORE_RETRY_SECONDS, retry)
