"""The fusion worker: turns evidence into decisions, word confidences and alerts."""

import math
import time
from collections.abc import Mapping, Sequence

from phonoprint.daemon.amqp.delivery import Delivery
from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.runtime.model_watcher import ModelWatcher
from phonoprint.daemon.runtime.partition_assignment import PartitionedWorker
from phonoprint.daemon.runtime.partition_handler import InputNotReadyError, PartitionHandler
from phonoprint.daemon.runtime.worker import WorkerContext
from phonoprint.daemon.store import AuditRecord
from phonoprint.daemon.store.history import TimedRecord
from phonoprint.schemas.codec import JSON, MSGPACK, encode_message
from phonoprint.schemas.evidence import EVIDENCE
from phonoprint.schemas.results import Alert, Confidences, Decision, Result, Summary
from phonoprint.schemas.routing import (
    RESULT_QUEUES,
    build_result_routing_key,
    compute_fusion_partition_count,
)
from phonoprint.workers.fusion.state_machine import (
    FusionStateMachine,
    RoutedResult,
    contains_fingerprint,
)
from phonoprint.workers.history import Attempt
from phonoprint.workers.state_machine import Header

_MAX_MESSAGE_ID_BYTES = 255  # an AMQP short string


class FusionHandler(PartitionHandler):
    """Connects a fusion partition's queue to its state machine, and records its results."""

    state_machine: FusionStateMachine

    def __init__(
        self, context: WorkerContext, state_machine: FusionStateMachine, model_watcher: ModelWatcher
    ) -> None:
        super().__init__(context, "fusion")
        self.state_machine, self._model_watcher = state_machine, model_watcher
        self._queued_result_types = {RESULT_QUEUES[name] for name in context.settings.result_queues}
        self._audit_records: list[AuditRecord] = []
        self._history_records: list[TimedRecord] = []
        self._has_urgent_history = False
        self._received_at = math.inf  # Unix time of the earliest input behind unflushed evidence
        self._latest_received_at = 0.0  # of the latest; 0 if there is no unflushed evidence

    def handle_delivery(self, delivery: Delivery) -> None:
        batch = EVIDENCE.decode(delivery.body)
        if missing_versions := self.state_machine.pin_models(batch.items):
            for version in missing_versions:
                self._model_watcher.request_model(version)
            raise InputNotReadyError
        self._received_at = min(self._received_at, batch.received_at)
        self._latest_received_at = max(self._latest_received_at, batch.received_at)
        for evidence in batch.items:
            self.state_machine.receive_evidence(evidence)

    def flush(self) -> list[Output]:
        outputs = super().flush()
        if outputs and self._received_at < math.inf:
            self._context.metrics.observe(
                max(time.time() - self._received_at, 0), "latency_seconds"
            )
        for record in self.state_machine.pop_history_records():
            self._history_records.append(
                TimedRecord(record, self._latest_received_at or time.time())
            )
            self._has_urgent_history |= not isinstance(record, Attempt) or record.is_failure
        self._received_at, self._latest_received_at = math.inf, 0.0
        return outputs

    def contains_speech(self, row: bytes) -> bool:
        return contains_fingerprint(row)

    def pop_audit_records(self) -> Sequence[AuditRecord]:
        audit_records, self._audit_records = self._audit_records, []
        return audit_records

    @property
    def has_urgent_history(self) -> bool:
        return self._has_urgent_history

    def pop_history_records(self) -> Sequence[TimedRecord]:
        records, self._history_records, self._has_urgent_history = self._history_records, [], False
        return records

    def _encode_payload(self, payload: RoutedResult, requires_checkpoint: bool) -> Output:
        result, session_context = payload
        content_type = JSON if session_context.is_json else MSGPACK
        output = Output(
            self._context.names.results_exchange,
            build_result_routing_key(result, session_context.route),
            encode_message(result, content_type),
            content_type,
            message_id=result.id if len(result.id.encode()) <= _MAX_MESSAGE_ID_BYTES else None,
            correlation_id=result.correlation_id,
            mandatory=result.__struct_config__.tag in self._queued_result_types,
            requires_checkpoint=requires_checkpoint,
        )
        self._record_metrics(result)
        if isinstance(result, Decision | Alert):
            self._audit_records.append(_create_audit_record(result, session_context.serial))
        return output

    def _record_metrics(self, result: Result) -> None:
        metrics = self._context.metrics
        if isinstance(result, Decision):
            metrics.increment("decisions", result.outcome)
            if result.outcome in ("accept", "reject"):
                metrics.observe(result.speech_seconds, "decision_speech_seconds", result.outcome)
        elif isinstance(result, Alert):
            metrics.increment("alerts", result.kind)
        elif isinstance(result, Confidences):
            for word in result.words:
                metrics.observe(word.confidence, "word_confidence")
                metrics.increment("words", "accepted" if word.accepted else "doubted")
        elif isinstance(result, Summary):
            metrics.increment("sessions_closed", result.ending)
            if result.score is not None:
                metrics.observe(result.score, "score")
            model_streams = self._model_watcher.registry.get_model(result.model).inventory.streams
            for fault, streams in (
                ("incomplete", result.incomplete_streams),
                ("mismatched", result.mismatched_streams),
            ):
                for stream in streams:
                    label = stream if stream in model_streams else "other"
                    metrics.increment("stream_faults", label, fault)


def _create_audit_record(result: Decision | Alert, session_serial: int) -> AuditRecord:
    outcome: str
    if isinstance(result, Decision):
        kind, outcome = "decision", result.outcome
        detail = f"model {result.model}, score {result.score}, threshold {result.threshold}"
        if result.alerts:
            detail += f", alerts {' '.join(result.alerts)}"
    else:
        kind, outcome, detail = "alert", result.kind, f"model {result.model}"
    return AuditRecord(
        id=f"{result.id}/{session_serial}",
        kind=kind,
        speaker=result.claim,
        session=result.session,
        outcome=outcome,
        detail=f"{detail}, dry run" if result.dry_run else detail,
    )


class FusionWorker(PartitionedWorker[FusionHandler]):
    """Runs the fusion partitions assigned to this process."""

    poll_interval = 0.01

    def __init__(self, context: WorkerContext) -> None:
        partition_count = compute_fusion_partition_count(context.settings.partitions)
        super().__init__(context, "fusion", partition_count)
        self._model_watcher = ModelWatcher(context)

    def create_handler(
        self, partition_index: int, header: Header | None, rows: Mapping[str, bytes]
    ) -> FusionHandler:
        state_machine = FusionStateMachine(
            self._model_watcher.registry, self._context.settings, header=header, rows=rows
        )
        return FusionHandler(self._context, state_machine, self._model_watcher)

    def run_periodic_tasks(self) -> None:
        super().run_periodic_tasks()
        self._model_watcher.poll_changes()
