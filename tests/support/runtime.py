"""Test doubles that run the runtime classes with no broker, no threads and a manual clock."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from support.deliveries import create_delivery

from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.runtime.partition_handler import InputNotReadyError, PartitionHandler
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.daemon.settings import Settings
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.workers.state_machine import StateMachine


class ManualClock:
    """A monotonic clock that moves only when a test advances it."""

    def __init__(self):
        self._now = 1000.0

    def __call__(self):
        return self._now

    def advance(self, seconds):
        self._now += seconds


class FakeSubscription:
    """A subscription whose deliveries come from `deliver`."""

    def __init__(self, prefetch_count):
        self.prefetch_count = prefetch_count
        self.inbox, self.acknowledged_tags = [], []
        self.is_consuming = True
        self._last_tag = 0

    def deliver(self, body, *arguments, **options):
        self._last_tag += 1
        self.inbox.append(create_delivery(body, *arguments, tag=self._last_tag, **options))

    def take_deliveries(self):
        deliveries, self.inbox = self.inbox, []
        return deliveries

    def ack(self, tag):
        self.acknowledged_tags.append(tag)

    def close(self):
        self.is_consuming = False


class FakeConnection:
    """Records subscriptions, published bodies and timers."""

    is_ready, is_blocked = True, False

    def __init__(self):
        self.subscriptions = {}  # by queue
        self.published_bodies, self._timers = [], []

    def subscribe(self, queue, prefetch_count, auto_ack=False):
        self.subscriptions[queue] = FakeSubscription(prefetch_count)
        return self.subscriptions[queue]

    def publish(self, exchange, routing_key, body, *arguments, **options):
        self.published_bodies.append(body)

    def call_later(self, seconds, callback):
        self._timers.append(callback)

    def fire_timers(self):
        timers, self._timers = self._timers, []
        for callback in timers:
            callback()


class SentOutput(NamedTuple):
    output: Output
    on_confirm: Any
    received_at: float | None


class FakePublisher:
    """Records outputs, which stay unconfirmed until `confirm_all`."""

    def __init__(self):
        self.sent, self._confirmed_count = [], 0

    @property
    def bodies(self):
        return [sent.output.body for sent in self.sent]

    def send(self, output, on_confirm, received_at=None):
        self.sent.append(SentOutput(output, on_confirm, received_at))

    def confirm_all(self):
        for sent in self.sent[self._confirmed_count :]:
            sent.on_confirm()
        self._confirmed_count = len(self.sent)


class ManualContext(WorkerContext):
    """A context whose background jobs wait for `run_jobs`."""

    def __init__(self, name="worker", replica_count=1, **settings):
        super().__init__(name, Settings(**settings), FakeConnection(), replica_count, ManualClock())
        self.jobs = []

    def run_in_background(self, job, on_done, thread_name="store"):
        future = Future()
        self.jobs.append((job, on_done, future))
        return future

    def run_jobs(self, error=None):
        """Complete the queued jobs. With `error`, they fail with it instead of running."""
        jobs, self.jobs = self.jobs, []
        for job, on_done, future in jobs:
            try:
                if error:
                    raise error
                future.set_result(job())
            except Exception as job_error:
                future.set_exception(job_error)
            on_done(future)


class EchoStateMachine(StateMachine):
    """Stores and emits each body under itself as the session id."""

    open_session_count = 0

    def __init__(self, header, rows):
        super().__init__(header)
        self.rows, self._is_corrupt = dict(rows), False

    def receive_body(self, body):
        session_id = body.decode()
        self.rows[session_id] = body
        self._changed_sessions.add(session_id)
        if body.startswith(b"nondeterministic"):
            self._mark_nondeterministic(session_id)
        self._is_corrupt |= body == b"flush error"
        self._emit(session_id, body)

    def _process_pending(self):
        if self._is_corrupt:
            raise ValueError("private text")

    def _process_timeouts(self):
        pass

    def _encode_row(self, session_id):
        return self.rows[session_id]


class EchoHandler(PartitionHandler):
    """Echoes each body. Certain bodies raise the error that they name."""

    def __init__(self, context, header=None, rows={}):  # noqa: B006
        super().__init__(context, "echo")
        self.state_machine = EchoStateMachine(header, rows)
        self._is_ready = False

    def set_ready(self):
        self._is_ready = True

    def handle_delivery(self, delivery):
        if delivery.body == b"invalid":
            raise InvalidMessageError("invalid body")
        if delivery.body == b"input error":
            raise ValueError("private text")
        if delivery.body == b"not ready" and not self._is_ready:
            raise InputNotReadyError
        self.state_machine.receive_body(delivery.body)

    def contains_speech(self, row):
        return False

    def _encode_payload(self, payload, requires_checkpoint):
        if payload == b"encoding error":
            raise ValueError("private text")
        return Output(
            "results", "", payload, bypasses_barrier=True, requires_checkpoint=requires_checkpoint
        )
