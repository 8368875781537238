"""The bridge's CPU time per message, against bare pika consuming and publishing the same bodies.

Both drain a full quorum queue, publish persistently with confirms, and acknowledge in bulk. The
bridge is the real process, with its SQLite checkpoints.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import pika
from bridge.bus import BusMessage, ExternalExchange
from support.service import Service

from benchmarks.environment import Row
from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.declarations import QUORUM, QueueBinding, QueueDeclaration
from phonoprint.daemon.amqp.delivery import get_persistent_properties
from phonoprint.daemon.amqp.topology import build_worker_queue
from phonoprint.daemon.local.broker import PrivateBroker, install_server
from phonoprint.daemon.polling import poll_until
from phonoprint.daemon.settings import Settings

Token = tuple[str, float, float]  # text, start, end
_STREAMS = ("de", "en", "es", "ja", "zh")
_LABELS = ("AH", "N", "S", "IY", "T", "SIL", "K")
_CHECKPOINT_SECONDS = Settings().checkpoint_seconds
_ACK_BATCH_SIZE = 500


def _format_ctm(tokens: list[Token]) -> str:
    return "".join(f"call 1 {start:.2f} {end - start:.2f} {text}\n" for text, start, end in tokens)


def _format_rec(tokens: list[Token]) -> str:
    return "".join(
        f"{start * 1e7:.0f} {end * 1e7:.0f} {text} -51.5\n" for text, start, end in tokens
    )


def _format_deepgram(tokens: list[Token]) -> str:
    words = [
        {"word": text, "start": start, "end": end, "confidence": 0.9} for text, start, end in tokens
    ]
    result = {"type": "Results", "channel_index": [0, 1], "is_final": True}
    channel = {"alternatives": [{"words": words}]}
    return json.dumps(result | {"start": words[0]["start"], "channel": channel})


class Workload(NamedTuple):
    """Concurrent calls that each send `step_count` messages per stream."""

    format_name: str
    format_body: Callable[[list[Token]], str]
    kind: str  # "phones" or "words"
    token_count: int  # per message
    call_count: int
    step_count: int

    @property
    def name(self) -> str:
        return f"{self.format_name}{self.token_count}"

    def build_messages(self) -> list[BusMessage]:
        """Return all messages, in time order."""
        messages, duration = [], 0.08 if self.kind == "phones" else 0.3
        for step in range(self.step_count):
            tokens = [
                (_LABELS[i % len(_LABELS)], round(i * duration, 2), round((i + 1) * duration, 2))
                for i in range(step * self.token_count, (step + 1) * self.token_count)
            ]
            body = self.format_body(tokens).encode()
            for call_index in range(self.call_count):
                headers = {"customer": f"caller-{call_index}", "leg": "caller"}
                for stream in _STREAMS if self.kind == "phones" else ("words",):
                    routing_key = f"{self.format_name}.{self.name}-{call_index}.{stream}"
                    messages.append(BusMessage(routing_key, body, headers))
        return messages

    def build_config(self) -> str:
        """Return the TOML of a bridge on the exchange `name`."""
        phone_settings = f'stream = "key:2"\nstreams = {json.dumps(_STREAMS)}'
        return f"""
            [[bridge]]
            exchange = "{self.name}"
            name = "bench"
            format = "{self.format_name}"
            session = "key:1"
            claim = "header:customer"
            channel = "header:leg"
            caller = "caller"
            {phone_settings if self.kind == "phones" else ""}
        """


WORKLOADS = (
    Workload("ctm", _format_ctm, "phones", token_count=6, call_count=200, step_count=30),
    Workload("rec", _format_rec, "phones", token_count=6, call_count=200, step_count=30),
    Workload("deepgram", _format_deepgram, "words", token_count=8, call_count=500, step_count=30),
    Workload("ctm", _format_ctm, "phones", token_count=1000, call_count=40, step_count=10),
    Workload("rec", _format_rec, "phones", token_count=1000, call_count=40, step_count=10),
    Workload("deepgram", _format_deepgram, "words", token_count=400, call_count=200, step_count=10),
)


def _publish_in_batches(exchange: ExternalExchange, messages: list[BusMessage]) -> None:
    for batch in batched(messages, 1000, strict=False):
        exchange.publish_messages(*batch)


def _measure_pika_seconds(
    url: str, connection: BlockingConnection, messages: list[BusMessage]
) -> float:
    """Return the CPU time that bare pika needs to forward `messages` from one queue to another."""
    exchange = ExternalExchange(connection)
    source, sink = f"{exchange.name}.in", f"{exchange.name}.out"
    queues = [QueueDeclaration(name, QUORUM) for name in (source, sink)]
    connection.declare(*queues, QueueBinding(source, exchange.name, "#"))
    _publish_in_batches(exchange, messages)
    properties, acknowledged_tag = get_persistent_properties("text/plain"), 0

    def start_forwarding(channel: Any) -> None:
        def handle_confirm(frame: Any) -> None:
            nonlocal acknowledged_tag
            tag = frame.method.delivery_tag
            if tag - acknowledged_tag >= _ACK_BATCH_SIZE or tag == len(messages):
                channel.basic_ack(acknowledged_tag := tag, multiple=True)
            if tag == len(messages):
                forwarder.close()

        def forward_message(_channel: Any, _method: Any, _properties: Any, body: bytes) -> None:
            channel.basic_publish("", sink, body, properties)

        channel.confirm_delivery(handle_confirm)
        channel.basic_qos(prefetch_count=4 * _ACK_BATCH_SIZE)
        channel.basic_consume(source, forward_message)

    forwarder = pika.SelectConnection(
        pika.URLParameters(url),
        on_open_callback=lambda _: forwarder.channel(on_open_callback=start_forwarding),
        on_close_callback=lambda *_: forwarder.ioloop.stop(),
    )
    start_time = time.process_time()
    forwarder.ioloop.start()
    seconds = time.process_time() - start_time
    for queue in (source, sink):
        connection.delete_queue(queue)
    return seconds


def _measure_bridge_seconds(
    service: Service, exchange: ExternalExchange, messages: list[BusMessage]
) -> float:
    """Return the CPU time that the bridge process needs for `messages`."""
    queue = service.names.get_partition_queue("bridge.bench", 0)
    queue_declaration, *_ = build_worker_queue(service.names, queue)
    exchange.connection.declare(queue_declaration)
    with service.create_connection() as blocker:  # the active consumer, until the queue is full
        blocker.consume(queue, prefetch_count=1)
        service.start()
        service.wait_until_ready()
        _publish_in_batches(exchange, messages)
        (worker,) = service.get_worker_processes("bridge")
        start_times = worker.cpu_times()
    assert poll_until(lambda: service.get_metric("messages_total") >= len(messages), 300, 0.5)
    time.sleep(_CHECKPOINT_SECONDS)
    assert service.get_metric("rejects_total") == service.get_metric("restarts_total") == 0
    end_times = worker.cpu_times()
    return float(end_times.user + end_times.system - start_times.user - start_times.system)


def _measure_workload(url: str, directory: Path, workload: Workload) -> Row:
    messages, name = workload.build_messages(), workload.name
    config = directory / f"{name}.toml"
    config.write_text(workload.build_config())
    other_roles = ("phone_workers", "fusion_workers", "routers", "control_workers")
    settings = dict.fromkeys(other_roles, 0) | {"store": f"sqlite:///{directory / name}.db"}
    service = Service(directory / "log", broker=url, config=config, namespace=name, **settings)
    with service.create_connection() as connection:
        pika_seconds = _measure_pika_seconds(url, connection, messages)
    with service.create_connection() as connection:
        try:
            seconds = _measure_bridge_seconds(service, ExternalExchange(connection, name), messages)
        finally:
            service.stop()
    size = f"{workload.token_count} {workload.kind} a message ({len(messages[-1].body)} B)"
    times = f"{seconds / len(messages) * 1e6:.0f} against {pika_seconds / len(messages) * 1e6:.0f}"
    ratio = f"{seconds / pika_seconds:.1f} times bare pika ({times} µs)"
    return f"bridge, {workload.format_name}, {size}", ratio, "at most 2 times"


def measure_bridge(shared_directory: Path) -> Iterator[Row]:
    """Yield one result row for each of `WORKLOADS`. The messages are generated."""
    with (
        tempfile.TemporaryDirectory() as directory,
        PrivateBroker(Path(directory) / "broker", server_path=install_server()) as broker,
    ):
        for workload in WORKLOADS:
            yield _measure_workload(broker.url, Path(directory), workload)
