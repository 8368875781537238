"""The router: forwards messages to their session's partition, for producers that do not hash."""

from collections import deque
from dataclasses import dataclass

from phonoprint.daemon.amqp.bundles import Bundler
from phonoprint.daemon.amqp.connection import Subscription
from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output, Publisher
from phonoprint.daemon.amqp.rejections import reject_delivery
from phonoprint.daemon.runtime.worker import Worker, WorkerContext
from phonoprint.schemas.codec import (
    JSON,
    InvalidMessageError,
    decode_session_id,
    parse_content_type,
)

_PREFETCH_COUNT = 500


@dataclass
class _PendingBatch:
    """The deliveries of one loop iteration, whose copies await publisher confirms."""

    last_tag: int
    unconfirmed_count: int

    def on_confirm(self) -> None:
        self.unconfirmed_count -= 1


class Router(Worker):
    """Stores nothing: a batch of deliveries is acknowledged once all its copies are confirmed."""

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._publisher = Publisher(context.connection)
        self._bundler = Bundler(context.settings)
        self._pending_batches: deque[_PendingBatch] = deque()
        self._subscription: Subscription

    def on_connected(self) -> None:
        queue = self._context.names.qualify_name("router")
        self._subscription = self._context.connection.subscribe(queue, _PREFETCH_COUNT)

    def on_disconnected(self) -> None:
        self._pending_batches.clear()

    def run_iteration(self) -> bool:
        subscription, pending_batches = self._subscription, self._pending_batches
        if subscription.inbox and not self.is_stopping:
            deliveries = subscription.take_deliveries()
            self._context.metrics.increment("messages", "router", amount=len(deliveries))
            outputs = self._route_deliveries(deliveries)
            batch = _PendingBatch(last_tag=deliveries[-1].tag, unconfirmed_count=len(outputs))
            pending_batches.append(batch)
            for output in outputs:
                self._publisher.send(output, batch.on_confirm)
        confirmed_tag = 0
        while pending_batches and not pending_batches[0].unconfirmed_count:
            confirmed_tag = pending_batches.popleft().last_tag
        if confirmed_tag:
            subscription.ack(confirmed_tag)
        return False

    @property
    def is_drained(self) -> bool:
        return not self._pending_batches

    def _route_deliveries(self, deliveries: list[Delivery]) -> list[Output]:
        rejections = []
        for delivery in deliveries:
            content_type, body = delivery.content_type, delivery.body
            try:
                session_id = decode_session_id(body, content_type)
                self._bundler.add(session_id, body, parse_content_type(content_type) == JSON)
            except InvalidMessageError as error:
                self._context.metrics.increment("rejects", "router")
                rejections.append(reject_delivery(self._context.names, str(error), delivery))
        return rejections + self._bundler.flush()
