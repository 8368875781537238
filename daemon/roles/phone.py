"""The phone worker: turns recognizer output into evidence for the fusion workers."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.amqp.topology import get_monitor_queue
from phonoprint.daemon.roles.voiceprint_loader import Accounts, VoiceprintLoader
from phonoprint.daemon.runtime.model_watcher import ModelWatcher
from phonoprint.daemon.runtime.partition_assignment import PartitionedWorker
from phonoprint.daemon.runtime.partition_handler import PartitionHandler
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.model import Model
from phonoprint.schemas.capture import CAPTURE_CONTENT_TYPE, CAPTURE_REQUESTS, CaptureReply
from phonoprint.schemas.codec import INPUTS, JSON, encode_message, parse_content_type
from phonoprint.schemas.evidence import SpeakerEvidence
from phonoprint.schemas.messages import Open
from phonoprint.schemas.routing import compute_fusion_partition_index
from phonoprint.workers.phone.session import PhoneOutput
from phonoprint.workers.phone.session_input import RejectedChunk
from phonoprint.workers.phone.state_machine import (
    PhoneStateMachine,
    is_open_row,
    read_model_versions,
)
from phonoprint.workers.state_machine import Header

_BUFFER_CHECK_INTERVAL_BYTES = 2 << 20


class PhoneHandler(PartitionHandler):
    """Connects a phone partition's queue to its state machine."""

    accepts_bundles = True
    state_machine: PhoneStateMachine

    def __init__(
        self, context: WorkerContext, state_machine: PhoneStateMachine, partition_index: int
    ) -> None:
        super().__init__(context, "phones")
        self.state_machine = state_machine
        self._last_received_at = self._blocked_since = math.inf  # Unix times, for latency_seconds
        self._internal_exchange = context.names.internal_exchange
        self._fusion_queue = context.names.get_partition_queue(
            "fusion", compute_fusion_partition_index(partition_index)
        )
        self._unchecked_bytes = 0

    def handle_delivery(self, delivery: Delivery) -> None:
        content_type, body = delivery.content_type, delivery.body
        self._last_received_at = delivery.received_at
        # Recognizers cannot publish to the internal exchange.
        if content_type == CAPTURE_CONTENT_TYPE and delivery.exchange == self._internal_exchange:
            self.state_machine.request_capture(CAPTURE_REQUESTS.decode(body))
            return
        self._unchecked_bytes += len(body)
        if self._unchecked_bytes > _BUFFER_CHECK_INTERVAL_BYTES:
            self._unchecked_bytes = 0
            self.state_machine.update_buffer_limits()
        message = INPUTS.decode(body, content_type)
        is_json = type(message) is Open and parse_content_type(content_type) == JSON
        self.state_machine.receive_message(message, is_json)

    def flush(self) -> list[Output]:
        outputs = super().flush()
        is_blocked = self.state_machine.is_blocked_on_voiceprint
        self._blocked_since = (
            min(self._blocked_since, self._last_received_at) if is_blocked else math.inf
        )
        return outputs

    def pop_blocked_since(self) -> float:
        """Return and reset the receive time of the input that waits for a voiceprint, or inf."""
        blocked_since, self._blocked_since = self._blocked_since, math.inf
        return blocked_since

    def contains_speech(self, row: bytes) -> bool:
        return is_open_row(row)

    def _encode_payload(self, payload: PhoneOutput, requires_checkpoint: bool) -> Output:
        if isinstance(payload, RejectedChunk):
            output = self._reject_body(payload.reason, encode_message(payload.message))
            return replace(output, requires_checkpoint=requires_checkpoint)
        if isinstance(payload, CaptureReply):
            return Output(
                self._internal_exchange,
                self._context.names.control_exchange,  # also the name of the control queue
                encode_message(payload),
                requires_checkpoint=requires_checkpoint,
            )
        if isinstance(payload, SpeakerEvidence) and payload.close_info:
            for stream, drift in payload.close_info.drift.items():
                self._context.metrics.observe(drift, "stream_drift", stream)
        return Output(
            self._internal_exchange,
            self._fusion_queue,
            encode_message(payload),
            is_batched=True,
            bypasses_barrier=True,
            is_deferrable=isinstance(payload, SpeakerEvidence) and payload.is_deferrable,
            requires_checkpoint=requires_checkpoint,
        )


class PhoneWorker(PartitionedWorker[PhoneHandler]):
    """Runs the phone partitions assigned to this process."""

    poll_interval = 0.07  # a longer one uses less CPU, but nears the 100 ms limit for decisions

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, "phones", context.settings.partitions)
        self._model_watcher = ModelWatcher(context)
        self._voiceprint_loader = VoiceprintLoader(
            context, self._model_watcher.registry, self._list_state_machines, self._set_accounts
        )

    def create_handler(
        self, partition_index: int, header: Header | None, rows: Mapping[str, bytes]
    ) -> PhoneHandler:
        # The registry's references are weak, so hold the models until the sessions do.
        _models = [self._model_watcher.load_model(version) for version in read_model_versions(rows)]
        state_machine = PhoneStateMachine(
            self._model_watcher.registry,
            self._context.settings,
            partition_index=partition_index,
            partition_count=self._partition_count,
            header=header,
            rows=rows,
        )
        return PhoneHandler(self._context, state_machine, partition_index)

    def run_iteration(self) -> bool:
        has_more_input = super().run_iteration()
        self._voiceprint_loader.load_pending_claims()
        return has_more_input

    def run_periodic_tasks(self) -> None:
        super().run_periodic_tasks()
        self._model_watcher.poll_changes(self._voiceprint_loader)
        self._publish_call_samples()
        metrics = self._context.metrics
        model_streams = self._model_watcher.registry.active_model.inventory.streams
        for state_machine in self._list_state_machines():
            for stream, chunk_count in state_machine.pop_chunk_counts().items():
                label = stream if stream in model_streams else "other"
                metrics.increment("stream_chunks", label, amount=chunk_count)
        for stream in model_streams:
            metrics.increment("stream_chunks", stream, amount=0)  # a silent stream must show as 0

    def _publish_call_samples(self) -> None:
        """Send samples to the monitor. They bypass the outbox, so that they never block a call."""
        names = self._context.names
        for state_machine in self._list_state_machines():
            for sample in state_machine.pop_call_samples():
                queue, body = get_monitor_queue(names), encode_message(sample)
                output = Output(names.internal_exchange, queue, body, mandatory=False)
                self._publisher.send(output, lambda: None)

    def _list_state_machines(self) -> list[PhoneStateMachine]:
        consumers = self._consumers.values()
        return [consumer.handler.state_machine for consumer in consumers if consumer.handler]

    def _set_accounts(self, model: Model, accounts: Accounts) -> None:
        for consumer in self._consumers.values():
            if consumer.handler and consumer.handler.state_machine.set_accounts(model, accounts):
                consumer.request_flush(consumer.handler.pop_blocked_since())
