"""Test helpers: external messages, an external exchange, and a bridge that needs no broker."""

import json
import secrets
import tomllib
from operator import attrgetter
from typing import NamedTuple

import msgspec
import numpy as np
import pika

from phonoprint.daemon.amqp.declarations import ExchangeDeclaration, QueueBinding, QueueDeclaration
from phonoprint.daemon.roles.bridge import create_parser
from phonoprint.schemas.codec import INPUTS, RESULTS, InvalidMessageError
from phonoprint.workers.bridge.config import BridgeConfig
from phonoprint.workers.bridge.selectors import Envelope
from phonoprint.workers.bridge.state_machine import BridgeStateMachine
from phonoprint.workers.policy import Policy

CALL_CENTER_CONFIG = """
[[bridge]]
exchange = "{exchange}"
name = "asr"
session = "key:1"
claim = "header:customer"
channel = "header:leg"
caller = "caller"
streams = {streams}
{extra_settings}
[[bridge.input]]
key = "call.*.phones.*"
format = "ctm"
stream = "key:3"
[[bridge.input]]
key = "call.*.words"
format = "vosk"
[[bridge.input]]
key = "call.*.event"
format = "none"
claim = "body:customer"
end = {{ "body:event" = "hangup" }}
"""


class BusMessage(NamedTuple):
    """A message as an external producer publishes it."""

    routing_key: str
    body: bytes
    headers: dict = {}  # noqa: RUF012
    extra_properties: dict = {}  # noqa: RUF012

    @property
    def properties(self):
        return pika.BasicProperties(headers=self.headers, delivery_mode=2, **self.extra_properties)


class TimedMessage(NamedTuple):
    """A message and the call time, in seconds, at which it is published."""

    time: float
    message: BusMessage


def build_call_center_config(exchange="asr", streams=("en",), extra_settings=""):
    """Return the TOML of a bridge with inputs for phones, words and events."""
    return CALL_CENTER_CONFIG.format(
        exchange=exchange, streams=json.dumps(list(streams)), extra_settings=extra_settings
    )


def build_phones_message(call_id, rows, stream="en", leg="caller", **headers):
    """Return a CTM message. Each of `rows` is (label, start, end)."""
    lines = [f"{call_id} 1 {start:.7f} {end - start:.7f} {label}\n" for label, start, end in rows]
    body = "".join(lines).encode()
    return BusMessage(f"call.{call_id}.phones.{stream}", body, {"leg": leg, **headers})


def build_words_message(call_id, rows, leg="caller", **headers):
    """Return a Vosk message. Each of `rows` is (word, start, end)."""
    result = [{"word": word, "start": start, "end": end, "conf": 0.9} for word, start, end in rows]
    body = json.dumps({"result": result, "text": " ".join(entry["word"] for entry in result)})
    return BusMessage(f"call.{call_id}.words", body.encode(), {"leg": leg, **headers})


def build_event_message(call_id, **fields):
    """Return a JSON message with `fields` and no speech."""
    return BusMessage(f"call.{call_id}.event", json.dumps(fields).encode())


def build_timed_messages(call_id, call, step_seconds=0.5, **headers):
    """Return the phones of `call` in time order, as one message per stream and `step_seconds`."""
    timed_messages = []
    for stream, phones in call.streams.items():
        rows = list(zip(phones.labels, phones.starts.tolist(), phones.ends.tolist(), strict=True))
        steps = np.ceil(phones.ends / step_seconds)
        for step in np.unique(steps):
            step_rows = [rows[i] for i in np.flatnonzero(steps == step)]
            message = build_phones_message(call_id, step_rows, stream, **headers)
            timed_messages.append(TimedMessage(step * step_seconds, message))
    return sorted(timed_messages, key=attrgetter("time"))


class OfflineBridge:
    """A bridge's parser and state machine. Records their output, rejections and checkpoints."""

    def __init__(self, toml, **policy):
        table = tomllib.loads(toml)
        (table,) = table.get("bridge", [{"exchange": "x", **table}])
        self.config = msgspec.convert(table, BridgeConfig)
        self.parser, self.policy = create_parser(self.config), Policy(**policy)
        self.machine = BridgeStateMachine(self.config, self.parser, self.policy)
        self.output, self.rejections, self.rows = [], [], {}
        self.save_checkpoint()

    def send_messages(self, *messages):
        for message in messages:
            envelope = Envelope(message.routing_key, message.properties, message.body)
            try:
                if input_parser := self.parser.find_input(envelope):
                    self.machine.receive_messages(input_parser.parse_message(envelope))
            except InvalidMessageError as error:
                self.rejections.append(str(error))
            self._flush_output()
        return self

    def advance_clock(self, seconds):
        for _ in range(seconds):
            self.machine.advance_clock(1)
            self._flush_output()
        return self

    def save_checkpoint(self, nondeterministic_only=False):
        rows = self.rows | self.machine.take_snapshot(nondeterministic_only=nondeterministic_only)
        self.rows = {session_id: row for session_id, row in rows.items() if row}
        self.header = self.machine.header
        self.machine.confirm_snapshot()

    def restore_checkpoint(self, header=None, rows=None):
        """Restart as after a crash, from `header` and `rows` or from the last checkpoint."""
        self.header, self.rows = header or self.header, rows or self.rows
        self.machine = BridgeStateMachine(
            self.config, self.parser, self.policy, self.header, self.rows
        )

    def get_output(self, message_type):
        return [message for message in self.output if isinstance(message, message_type)]

    def _flush_output(self):
        outputs = self.machine.flush()
        if any(output.requires_checkpoint for output in outputs):
            self.save_checkpoint(nondeterministic_only=True)
        self.output += [INPUTS.validate_message(output.payload).message for output in outputs]


class ExternalExchange:
    """An exchange that another system owns, on an open `BlockingConnection`."""

    def __init__(self, connection, name=None, exchange_type="topic"):
        self.connection, self.name = connection, name or f"asr-{secrets.token_hex(4)}"
        connection.declare(ExchangeDeclaration(self.name, exchange_type))
        self._enable_confirms()

    def publish_messages(self, *messages):
        """Publish all `messages`, and then wait for their confirms."""
        if self._channel is not self.connection.channel:  # a new channel has no confirm mode
            self._enable_confirms()
        for message in messages:
            self._channel.basic_publish(
                self.name, message.routing_key, message.body, message.properties
            )
        self._sent_count += len(messages)
        self.connection.wait_until(lambda: self._confirmed_count >= self._sent_count, 120)

    def subscribe(self, binding_key, exchange=None):
        """Return a list of deliveries that grows while the connection is polled."""
        queue = f"subscriber-{secrets.token_hex(8)}"
        binding = QueueBinding(queue, exchange or self.name, binding_key)
        self.connection.declare(QueueDeclaration(queue, exclusive=True), binding)
        return self.connection.consume(queue, auto_ack=True)

    def wait_for_results(self, deliveries, *call_ids):
        """Return the results of each of `call_ids`, once all of them are in `deliveries`."""
        results_by_call, decoded_count = {call_id: {} for call_id in call_ids}, 0

        def is_call_complete(call_id):
            results = results_by_call[call_id]
            summary = results.get(f"{call_id}/summary")
            return summary and len(results) >= summary.utterances + 2

        def has_all_results():
            nonlocal decoded_count
            for delivery in deliveries[decoded_count:]:
                result = RESULTS.decode(delivery.body, delivery.content_type)
                results = results_by_call.get(result.session, {})
                assert results.setdefault(result.id, result) == result
            decoded_count = len(deliveries)
            return all(map(is_call_complete, call_ids))

        self.connection.wait_until(has_all_results, 90)
        return {call_id: list(results.values()) for call_id, results in results_by_call.items()}

    def _enable_confirms(self):
        self._channel, self._sent_count, self._confirmed_count = self.connection.channel, 0, 0
        self.connection.call(self._channel.confirm_delivery, self._handle_confirm)

    def _handle_confirm(self, frame):
        method = frame.method
        assert isinstance(method, pika.spec.Basic.Ack)
        self._confirmed_count = max(
            method.delivery_tag * method.multiple, self._confirmed_count + 1
        )
