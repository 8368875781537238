"""A load generator that maintains concurrent calls at minimal CPU cost and times their results."""

import heapq
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle
from typing import NamedTuple, Self

from phonoprint.daemon.amqp.bundles import Bundler
from phonoprint.daemon.amqp.connection import ReconnectingConnection
from phonoprint.daemon.amqp.declarations import Declaration, QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.delivery import get_persistent_properties
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.tools.replay import ReplayCall
from phonoprint.schemas.codec import JSON, MSGPACK, RESULTS, encode_message
from phonoprint.schemas.messages import WordChunk
from phonoprint.schemas.results import Confidences, Decision
from phonoprint.schemas.routing import compute_partition_index
from phonoprint.schemas.writer import SessionWriter

_PLACEHOLDER_SESSION_ID = "x" * 12
_PROBE_INTERVAL_SECONDS = 0.05
_WAKE_INTERVAL_SECONDS = 0.004
_MAX_UNCONFIRMED_COUNT, _MAX_STEPS_PER_ITERATION = 20_000, 50


class EncodedCall:
    """A call's message bodies by step, encoded once with a placeholder session id.

    `step_times` has the seconds into the call at which each step ends, and `utterance_steps` the
    index of the step that contains each utterance. A load repeats its calls, so by default they
    are dry runs, which are neither flagged as replays nor locked out.
    """

    def __init__(
        self, call: ReplayCall, content_type: str = MSGPACK, *, dry_run: bool = True
    ) -> None:
        self.steps: list[list[bytes]] = [[]]
        self.step_times: list[float] = []
        self.utterance_steps: list[int] = []
        self._content_type = content_type
        open_message = call.playback.create_open_message(
            _PLACEHOLDER_SESSION_ID, call.claim, dry_run=dry_run
        )
        for step_time in call.playback.play(SessionWriter(open_message, self._add_message)):
            if self.step_times:  # the first step also contains the open message
                self.steps.append([])
            self.step_times.append(step_time)

    @property
    def step_seconds(self) -> float:
        return self.step_times[0]

    def stagger_messages(self) -> Self:
        """Space each step's messages evenly over the step, as independent recognizers do."""
        steps, step_times = [], []
        for bodies, step_time in zip(self.steps, self.step_times, strict=True):
            for number, body in enumerate(bodies, 1):
                steps.append([body])
                step_times.append(step_time - self.step_seconds * (1 - number / len(bodies)))
        self.steps, self.step_times = steps, step_times
        return self

    def _add_message(self, message: object) -> None:
        if isinstance(message, WordChunk):
            self.utterance_steps.append(len(self.steps) - 1)
        self.steps[-1].append(encode_message(message, self._content_type))


class RelayQueues(NamedTuple):
    """The queues of a relay process, which give the latency of two hops with no processing."""

    source: str
    destination: str


class _ScheduledStep(NamedTuple):
    due_time: float
    session_id: str
    call_start_time: float


@dataclass
class LoadGenerator:
    """Runs `call_count` concurrent calls for `duration_seconds`, and replaces each that ends.

    The first calls start at random times within `ramp_seconds`. After `run`, `sent_count` is the
    number of messages, `max_delay_seconds` the generator's greatest delay behind its schedule, and
    `latencies` has the seconds of "decisions", "confidences" and "hops" after the ramp.
    """

    settings: Settings
    calls: list[EncodedCall]
    call_count: int
    duration_seconds: float
    speed: float = 1.0
    ramp_seconds: float = 5.0
    content_type: str = MSGPACK
    is_routed: bool = False  # publish to the router instead of the partitions
    is_bundled: bool = False  # publish bundles, as a router does
    max_message_count: float = math.inf
    relay_queues: RelayQueues | None = None
    on_second: Callable[[float], None] = lambda elapsed_seconds: None

    def __post_init__(self) -> None:
        self.sent_count, self.max_delay_seconds = 0, 0.0
        self.latencies: dict[str, list[float]] = defaultdict(list)
        self._result_queue = self.settings.names.qualify_name(f"client.load-{id(self)}")
        self._connection = ReconnectingConnection(self.settings, "load", self._build_declarations)
        self._call_cycle, self._session_numbers = cycle(self.calls), count()
        # By session id: the call, and the time at which each of its steps was published.
        self._sessions: dict[str, tuple[EncodedCall, list[float]]] = {}
        self._bundler, self._unconfirmed_count = Bundler(self.settings), 0

    def run(self) -> Self:
        """Generate the load, and return once the broker has confirmed all of it."""
        self._connection.run(self)
        return self

    def on_connected(self) -> None:
        connection, rng = self._connection, random.Random(0)
        self._results = connection.subscribe(self._result_queue, 0, auto_ack=True)
        self._start_time = time.monotonic()
        self._schedule = sorted(  # a heap
            self._start_call(self._start_time + rng.uniform(0, self.ramp_seconds))
            for _ in range(self.call_count)
        )
        connection.call_every(_WAKE_INTERVAL_SECONDS, lambda: None)
        connection.call_every(1.0, lambda: self.on_second(time.monotonic() - self._start_time))
        if self.relay_queues:
            self._probes = connection.subscribe(self.relay_queues.destination, 0, auto_ack=True)
            connection.call_every(_PROBE_INTERVAL_SECONDS, self._publish_probe)

    def on_disconnected(self) -> None:
        raise SystemExit("the load generator lost its broker connection")

    def run_iteration(self) -> bool:
        """Record latencies and publish the steps that are due; return whether more may be due."""
        now = time.monotonic()
        self._record_latencies(now)
        has_expired = now - self._start_time > self.duration_seconds
        if has_expired or self.sent_count >= self.max_message_count:
            if not self._unconfirmed_count:
                self._connection.stop()
            return False
        step_count = 0
        while (
            step_count < _MAX_STEPS_PER_ITERATION
            and self._schedule[0].due_time <= now
            and self._unconfirmed_count < _MAX_UNCONFIRMED_COUNT
        ):
            self._publish_step(now)
            step_count += 1
        for bundle in self._bundler.flush():
            self._publish_body(
                bundle.exchange, bundle.routing_key, bundle.body, bundle.build_properties()
            )
        return step_count == _MAX_STEPS_PER_ITERATION

    def _build_declarations(self) -> list[Declaration]:
        return [
            QueueDeclaration(self._result_queue, exclusive=True),
            *(
                QueueBinding(self._result_queue, self.settings.names.results_exchange, pattern)
                for pattern in ("decision.#", "confidences.#")
            ),
        ]

    def _start_call(self, start_time: float) -> _ScheduledStep:
        session_id = f"{next(self._session_numbers):012}"
        self._sessions[session_id] = next(self._call_cycle), []
        return _ScheduledStep(start_time, session_id, start_time)

    def _publish_step(self, now: float) -> None:
        due_time, session_id, call_start_time = self._schedule[0]
        self.max_delay_seconds = max(self.max_delay_seconds, now - due_time)
        call, publish_times = self._sessions[session_id]
        step_index = len(publish_times)
        names, properties = self.settings.names, get_persistent_properties(self.content_type)
        exchange = names.input_exchange if self.is_routed else names.partitions_exchange
        routing_key = str(compute_partition_index(session_id, self.settings.partitions))
        for template in call.steps[step_index]:
            body = template.replace(_PLACEHOLDER_SESSION_ID.encode(), session_id.encode(), 1)
            if self.is_bundled:
                self._bundler.add(session_id, body, self.content_type == JSON)
            else:
                self._publish_body(exchange, routing_key, body, properties)
            self.sent_count += 1
        publish_times.append(time.monotonic())
        if step_index == len(call.steps) - 1:
            next_step = self._start_call(due_time + call.step_seconds / self.speed)
        else:
            next_due_time = call_start_time + call.step_times[step_index] / self.speed
            next_step = _ScheduledStep(next_due_time, session_id, call_start_time)
        heapq.heapreplace(self._schedule, next_step)

    def _publish_body(
        self, exchange: str, routing_key: str, body: bytes, properties: object
    ) -> None:
        self._unconfirmed_count += 1
        self._connection.publish(exchange, routing_key, body, properties, self._on_confirm)

    def _on_confirm(self) -> None:
        self._unconfirmed_count -= 1

    def _publish_probe(self) -> None:
        assert self.relay_queues
        body = repr(time.monotonic()).encode()
        self._connection.publish(
            "", self.relay_queues.source, body, get_persistent_properties(None)
        )

    def _record_latencies(self, now: float) -> None:
        for delivery in self._results.take_deliveries():
            result = RESULTS.decode(delivery.body, delivery.content_type)
            call, publish_times = self._sessions[result.session]
            if isinstance(result, Decision):
                step_count = min(
                    math.ceil(result.at / call.step_seconds - 1e-6), len(publish_times)
                )
                self.latencies["decisions"].append(now - publish_times[step_count - 1])
            elif isinstance(result, Confidences):
                step_index = call.utterance_steps[result.utterance]
                self.latencies["confidences"].append(now - publish_times[step_index])
        if now - self._start_time < self.ramp_seconds:
            self.latencies.clear()
        if self.relay_queues:
            probes = self._probes.take_deliveries()
            self.latencies["hops"].extend(now - float(probe.body) for probe in probes)
