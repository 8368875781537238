"""Tests access to the user's exchanges, without affecting their producers or consumers."""

from dataclasses import dataclass

from phonoprint.daemon.amqp.blocking_connection import (
    ACCESS_REFUSED,
    BlockingConnection,
    RefusedError,
)
from phonoprint.daemon.amqp.declarations import (
    ExchangeBinding,
    ExchangeDeclaration,
    QueueBinding,
    QueueDeclaration,
)
from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.roles.bridge import create_envelope
from phonoprint.daemon.tools.doctor.broker_checks import generate_temporary_name
from phonoprint.daemon.tools.doctor.report import Report
from phonoprint.schemas.routing import BrokerNames
from phonoprint.workers.bridge.selectors import Envelope

_MAX_MESSAGES, _MAX_BYTES = 500, 64 << 20
# A full queue drops its oldest message, so it never nacks or blocks a producer.
_QUEUE_ARGUMENTS = {
    "x-max-length": _MAX_MESSAGES,
    "x-max-length-bytes": _MAX_BYTES,
    "x-overflow": "drop-head",
}


@dataclass(frozen=True)
class ExchangeProbe:
    """Binds temporary queues and exchanges, and reports each finding under a `topic`."""

    connection: BlockingConnection
    names: BrokerNames
    report: Report
    sample_seconds: float

    def check_writable(self, exchange: str, topic: str) -> None:
        """Check that `exchange` exists and that results can be routed to it."""
        source = generate_temporary_name(self.names)
        self.connection.declare(ExchangeDeclaration(source, "fanout", auto_delete=True))
        try:
            self.connection.check_exists(ExchangeDeclaration(exchange, "direct"))
            self.connection.declare(ExchangeBinding(destination=exchange, source=source))
            self.report.add_success(topic, f"may send results to {exchange}")
        except RefusedError as error:
            self._report_refusal(error, exchange, "write", topic)
        finally:
            self.connection.delete_exchange(source)

    def sample_messages(self, exchange: str, binding_keys: list[str], topic: str) -> list[Envelope]:
        """Return copies of the messages that `exchange` routes within `sample_seconds`."""
        connection, queue = self.connection, generate_temporary_name(self.names)
        try:
            connection.declare(QueueDeclaration(queue, _QUEUE_ARGUMENTS, exclusive=True))
            connection.declare(*(QueueBinding(queue, exchange, key) for key in binding_keys))
            deliveries = connection.consume(queue, prefetch_count=_MAX_MESSAGES)
            connection.poll_until(lambda: _is_sample_full(deliveries), self.sample_seconds)
            connection.close_channel()
        except RefusedError as error:
            self._report_refusal(error, exchange, "read", topic)
            return []
        finally:
            connection.delete_queue(queue)
        envelopes = [
            envelope
            for delivery in deliveries
            if (envelope := create_envelope(delivery, self.names))
        ]
        if not envelopes:
            self.report.add_warning(
                topic,
                f"no message passed through {exchange} in {self.sample_seconds:g} s",
                "run doctor during a call, or raise --seconds; a direct exchange needs exact keys",
            )
        return envelopes

    def _report_refusal(
        self, error: RefusedError, exchange: str, permission: str, topic: str
    ) -> None:
        if error.code == ACCESS_REFUSED:
            remedy = f"give the user {permission} permission on {exchange} (set_permissions)"
        else:
            remedy = f"correct the exchange name or virtual host, or have {exchange} declared"
        self.report.add_failure(topic, error.text, remedy)


def _is_sample_full(deliveries: list[Delivery]) -> bool:
    byte_count = sum(len(delivery.body) for delivery in deliveries)
    return len(deliveries) >= _MAX_MESSAGES or byte_count > _MAX_BYTES
