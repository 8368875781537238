"""The bridge worker: binds a queue to a user's exchange, and translates its messages to input."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.bundles import Bundler
from phonoprint.daemon.amqp.declarations import Declaration
from phonoprint.daemon.amqp.delivery import Delivery, Properties
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.amqp.rejections import ORIGIN_HEADER, ORIGIN_KEY_HEADER
from phonoprint.daemon.runtime.partition_assignment import PartitionedWorker
from phonoprint.daemon.runtime.partition_handler import PartitionHandler
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.formats.sources import read_symbol_table
from phonoprint.schemas.codec import JSON, MSGPACK, encode_message
from phonoprint.schemas.messages import Input, Open
from phonoprint.schemas.routing import BrokerNames
from phonoprint.workers.bridge.config import AMQP_PROPERTIES, BridgeConfig
from phonoprint.workers.bridge.parser import BridgeParser
from phonoprint.workers.bridge.selectors import Envelope, convert_to_text
from phonoprint.workers.bridge.state_machine import BridgeStateMachine, has_buffered_speech
from phonoprint.workers.state_machine import Header

# A rejected message's original metadata, under names that cannot collide with phonoprint's headers.
_ROUTING_KEY_HEADER = "bridge.key"
_PROPERTY_PREFIX = "bridge.property."
_HEADER_PREFIX = "bridge.header."
_MAX_METADATA_BYTES = 32 << 10  # all properties must fit in one frame
_MAX_HEADER_NAME_BYTES = 255
_HEADER_OVERHEAD_BYTES = 6  # the name's length, and the value's type and length
_REBIND_INTERVAL_SECONDS = 5.0


def create_parser(bridge: BridgeConfig) -> BridgeParser:
    """Create the parser of `bridge`. Raise `BadInput` if its settings are invalid."""
    return BridgeParser(bridge, lambda path: read_symbol_table(Path(path)))


def create_envelope(delivery: Delivery, names: BrokerNames) -> Envelope | None:
    """Return the message as its producer published it, or None for one of phonoprint's results."""
    # A delivery names the exchange that it was published to, not those that it passed through.
    exchange = delivery.exchange
    if exchange.startswith(names.namespace):
        if exchange == names.results_exchange:
            return None
        if exchange == names.internal_exchange:
            return _restore_envelope(delivery)
    routing_key = delivery.routing_key
    if not isinstance(routing_key, str):
        routing_key = convert_to_text(routing_key) or ""
    return Envelope(routing_key, delivery.properties, delivery.body)


def _restore_envelope(delivery: Delivery) -> Envelope:
    """Rebuild a requeued message from the headers that `_encode_metadata` returned."""
    metadata = delivery.properties.headers or {}
    properties = Properties(
        content_type=delivery.content_type,
        headers={
            name.removeprefix(_HEADER_PREFIX): value
            for name, value in metadata.items()
            if name.startswith(_HEADER_PREFIX)
        },
        **{name: metadata.get(_PROPERTY_PREFIX + name) for name in AMQP_PROPERTIES},
    )
    return Envelope(metadata.get(_ROUTING_KEY_HEADER, ""), properties, delivery.body)


def _encode_metadata(envelope: Envelope) -> dict[str, str]:
    """Return the routing key and every scalar property and header that fits, shortest first.

    Corrected settings may select any of them when the message is requeued.
    """
    properties = envelope.properties
    values = {_PROPERTY_PREFIX + name: getattr(properties, name) for name in AMQP_PROPERTIES}
    values |= {
        f"{_HEADER_PREFIX}{name}": value for name, value in (properties.headers or {}).items()
    }
    texts = {name: text for name, value in values.items() if (text := convert_to_text(value))}
    metadata, remaining_bytes = {_ROUTING_KEY_HEADER: envelope.routing_key}, _MAX_METADATA_BYTES
    for name in sorted(texts, key=lambda name: len(texts[name])):
        remaining_bytes -= len(name.encode()) + len(texts[name].encode()) + _HEADER_OVERHEAD_BYTES
        if remaining_bytes >= 0 and len(name.encode()) <= _MAX_HEADER_NAME_BYTES:
            metadata[name] = texts[name]
    return metadata


class BridgeHandler(PartitionHandler):
    """Connects a bridge's queue to its state machine, and bundles the output by partition."""

    state_machine: BridgeStateMachine

    def __init__(
        self,
        context: WorkerContext,
        state_machine: BridgeStateMachine,
        bridge: BridgeConfig,
        parser: BridgeParser,
    ) -> None:
        super().__init__(context, topology.get_bridge_role(bridge))
        self.state_machine, self._bridge, self._parser = state_machine, bridge, parser
        self._bundler = Bundler(context.settings)
        self._requires_checkpoint = False  # whether any message in the bundler does

    def handle_delivery(self, delivery: Delivery) -> None:
        envelope = create_envelope(delivery, self._context.names)
        if envelope and (input_parser := self._parser.find_input(envelope)):
            self.state_machine.receive_messages(input_parser.parse_message(envelope))

    def flush(self) -> list[Output]:
        self._requires_checkpoint = False
        outputs = super().flush() + self._bundler.flush()
        if self._requires_checkpoint:  # a bundle mixes sessions, so all of them wait
            return [replace(output, requires_checkpoint=True) for output in outputs]
        return outputs

    def contains_speech(self, row: bytes) -> bool:
        return has_buffered_speech(row)

    def reject_delivery(self, reason: str, delivery: Delivery) -> Output:
        """Make the bridge's queue the origin, so that requeueing reaches no other consumer."""
        names = self._context.names
        output = super().reject_delivery(reason, delivery)
        if output.headers and (envelope := create_envelope(delivery, names)):
            queue = topology.get_bridge_queue(self._bridge, names)
            origin = {ORIGIN_HEADER: names.internal_exchange, ORIGIN_KEY_HEADER: queue}
            return replace(output, headers=output.headers | origin | _encode_metadata(envelope))
        return output

    def _encode_payload(self, payload: Input, requires_checkpoint: bool) -> None:
        # A session's results use the encoding of its open message.
        is_json = type(payload) is Open and self._bridge.encoding == "json"
        body = encode_message(payload, JSON if is_json else MSGPACK)
        self._bundler.add(payload.session, body, is_json)
        self._requires_checkpoint |= requires_checkpoint


class BridgeWorker(PartitionedWorker[BridgeHandler]):
    """Runs the only bridge in its settings, as one partition with an owner and a standby."""

    def __init__(self, context: WorkerContext) -> None:
        (self._bridge,) = context.settings.bridge
        super().__init__(context, topology.get_bridge_role(self._bridge), partition_count=1)
        self._parser = create_parser(self._bridge)
        self._parser.warm_up()
        context.store.check_connection()  # connect early, so that a takeover is fast
        self._bindings = topology.build_bridge_bindings(self._bridge, context.names)
        self._bound_at = context.clock()

    def create_handler(
        self, partition_index: int, header: Header | None, rows: Mapping[str, bytes]
    ) -> BridgeHandler:
        state_machine = BridgeStateMachine(
            self._bridge, self._parser, self._context.settings, header=header, rows=rows
        )
        return BridgeHandler(self._context, state_machine, self._bridge, self._parser)

    def build_declarations(self) -> list[Declaration]:
        queue_declarations = topology.build_bridge_queue(self._bridge, self._context.names)
        return [*super().build_declarations(), *queue_declarations, *self._bindings]

    def run_periodic_tasks(self) -> None:
        super().run_periodic_tasks()
        connection, now = self._context.connection, self._context.clock()
        is_due = now - self._bound_at >= _REBIND_INTERVAL_SECONDS
        if is_due and connection.is_ready and not self.is_stopping:
            # An exchange that is deleted and declared again loses its bindings without notice.
            self._bound_at = now
            connection.redeclare([binding for binding in self._bindings if not binding.unbind])
