"""The monitor: stores samples of live calls, and keeps the active model calibrated."""

import logging
import math
import time
from concurrent.futures import Future
from functools import cached_property, partial

from phonoprint.daemon.amqp.blocking_connection import BlockingConnection
from phonoprint.daemon.amqp.connection import Subscription
from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output, Publisher
from phonoprint.daemon.amqp.topology import get_monitor_queue, list_queues
from phonoprint.daemon.calibration.monitor import CalibrationMonitor, PassResult
from phonoprint.daemon.calibration.multiple_accounts import PendingAlert, record_alert
from phonoprint.daemon.calibration.status import CalibrationStatus
from phonoprint.daemon.runtime.store_errors import STORE_RETRY_SECONDS
from phonoprint.daemon.runtime.worker import Worker, WorkerContext
from phonoprint.errors import BrokerError
from phonoprint.schemas.codec import JSON, MSGPACK, InvalidMessageError, encode_message
from phonoprint.schemas.routing import build_result_routing_key
from phonoprint.schemas.samples import CALL_SAMPLES

log = logging.getLogger(__name__)
_PREFETCH_COUNT = 32
_PASS_THREAD, _PASS_INTERVAL_SECONDS = "calibration", 1.5


class MonitorWorker(Worker):
    """Works only while it is the active consumer of the monitor's queue, so one host adapts.

    A standby publishes an empty probe every second. Receiving anything shows that it is active.
    """

    poll_interval = 0.25

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context)
        self._queue = get_monitor_queue(context.names)
        self._publisher = Publisher(context.connection)
        self._subscription: Subscription
        self._is_active = self._is_storing = False
        self._next_pass_at = 0.0  # infinite while a pass runs
        self._status: CalibrationStatus | None = None
        self._published_sample_ids: set[str] = set()  # whose alerts are not yet recorded

    def on_connected(self) -> None:
        self._subscription = self._context.connection.subscribe(self._queue, _PREFETCH_COUNT)

    def on_disconnected(self) -> None:
        self._subscription.close()
        self._is_active, self._status = False, None
        self._published_sample_ids.clear()
        self._context.store_errors.clear_error(_PASS_THREAD)

    def run_iteration(self) -> bool:
        subscription = self._subscription
        if subscription.inbox and not (self._is_storing or self.is_stopping):
            self._is_active = self._is_storing = True
            deliveries = subscription.inbox.copy()
            self._context.run_in_background(
                partial(self._save_samples, deliveries),
                partial(self._on_samples_saved, subscription, deliveries),
            )
        return False

    def run_periodic_tasks(self) -> None:
        context = self._context
        if not self._is_active:
            context.connection.publish(context.names.internal_exchange, self._queue, b"")
        elif context.clock() >= self._next_pass_at and not self.is_stopping:
            self._next_pass_at = math.inf
            # The lambda defers opening the store to the background thread.
            context.run_in_background(
                lambda: self._monitor.run_pass(), self._on_pass_done, _PASS_THREAD
            )
        if self._status:
            self._record_status(self._status)

    @property
    def is_drained(self) -> bool:
        return not self._is_storing  # the next active monitor repeats an interrupted pass

    @cached_property
    def _monitor(self) -> CalibrationMonitor:
        context = self._context
        return CalibrationMonitor(
            context.store, context.settings, time.time, self._has_evidence_backlog
        )

    def _has_evidence_backlog(self) -> bool:
        settings = self._context.settings
        try:
            with BlockingConnection(settings) as connection:
                return any(map(connection.count_messages, list_queues(settings, "fusion")))
        except BrokerError:
            return True

    def _save_samples(self, deliveries: list[Delivery]) -> None:
        for body in (delivery.body for delivery in deliveries if delivery.body):
            try:
                self._context.store.samples.save_sample(CALL_SAMPLES.decode(body), now=time.time())
            except InvalidMessageError as error:  # the rejects queue would keep its speech
                log.warning("dropped a call sample: %s", error)

    def _on_samples_saved(
        self, subscription: Subscription, deliveries: list[Delivery], future: Future[None]
    ) -> None:
        if not self._context.store_errors.record_result("samples", future.exception()):
            self._context.connection.call_later(STORE_RETRY_SECONDS, self._finish_storing)
            return
        self._finish_storing()
        if subscription.is_consuming:
            del subscription.inbox[: len(deliveries)]
            subscription.ack(deliveries[-1].tag)
            sample_count = sum(bool(delivery.body) for delivery in deliveries)
            self._context.metrics.increment("messages", "monitor", amount=sample_count)

    def _finish_storing(self) -> None:
        self._is_storing = False

    def _on_pass_done(self, future: Future[PassResult]) -> None:
        self._next_pass_at = self._context.clock() + _PASS_INTERVAL_SECONDS
        if not self._context.store_errors.record_result(_PASS_THREAD, future.exception()):
            return
        result = future.result()
        if result.adaptation:
            self._context.metrics.increment("adaptations", result.adaptation)
        if self._is_active:
            self._status = result.status
            self._published_sample_ids &= {pending.sample_id for pending in result.alerts}
            for pending in result.alerts:
                if pending.sample_id not in self._published_sample_ids:
                    self._publish_alert(pending)

    def _publish_alert(self, pending: PendingAlert) -> None:
        context, alert = self._context, pending.alert

        def on_recorded(future: Future[None]) -> None:
            if future.exception():  # publish and record it again, under the same id
                self._published_sample_ids.discard(pending.sample_id)
            else:
                context.metrics.increment("alerts", alert.kind)

        content_type = JSON if pending.context.is_json else MSGPACK
        output = Output(
            context.names.results_exchange,
            build_result_routing_key(alert, pending.context.route),
            encode_message(alert, content_type),
            content_type,
            correlation_id=alert.correlation_id,
            mandatory="alerts" in context.settings.result_queues,
        )
        job = partial(record_alert, context.store, pending)
        self._published_sample_ids.add(pending.sample_id)
        self._publisher.send(output, partial(context.run_in_background, job, on_recorded))

    def _record_status(self, status: CalibrationStatus) -> None:
        offset = status.threshold_offset
        for value, *key in (
            (offset is not None, "calibrated", status.cause),
            (status.customer_count, "customers", "enrolled"),
            (status.missing_customer_count if offset is None else 0, "customers", "needed"),
            (status.enrollment.threshold_offset, "threshold_offset", "enrollment"),
            (status.live.threshold_offset, "threshold_offset", "live"),
            (status.enrollment.promised_rate, "false_accept_rate", "promised"),
            (status.enrollment.measured_rate, "false_accept_rate", "enrollment"),
            (status.live.measured_rate, "false_accept_rate", "live"),
        ):
            if value is not None:
                self._context.metrics.set_gauge(float(value), *key)
