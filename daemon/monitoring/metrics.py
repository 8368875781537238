"""The service's Prometheus metrics. The supervisor owns them, so a worker restart resets none."""

import threading
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from phonoprint.daemon.monitoring.recorder import Report, SeriesKey
from phonoprint.schemas.results import AlertKind, Ending, Outcome


class _Definition(NamedTuple):
    metric_type: Any
    labels: list[str]
    help_text: str
    buckets: tuple[float, ...] = ()


_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SPEECH_BUCKETS = (2.5, 5, 7.5, 10, 12.5, 15, 20, 25, 30, 40, 50, 60, 90, 120, 300)
_SCORE_BUCKETS = tuple(range(-20, 21, 2))
_CONFIDENCE_BUCKETS = tuple(tenths / 10 for tenths in range(1, 11))
_DRIFT_BUCKETS = (0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1)  # alert: 0.05

_DEFINITIONS = {
    "decisions": _Definition(Counter, ["outcome"], "Decisions published"),
    "alerts": _Definition(Counter, ["kind"], "Fraud alerts published"),
    "sessions_closed": _Definition(Counter, ["ending"], "Sessions closed, by close reason"),
    "words": _Definition(Counter, ["verdict"], "Words scored: accepted, or doubted"),
    "messages": _Definition(Counter, ["role"], "Messages consumed"),
    "rejects": _Definition(Counter, ["role"], "Messages sent to the rejects queue"),
    "stream_chunks": _Definition(Counter, ["stream"], "Phone chunks received"),
    "stream_faults": _Definition(
        Counter, ["stream", "fault"], "Sessions with an incomplete or unknown stream"
    ),
    "restarts": _Definition(Counter, ["role"], "Worker processes replaced"),
    "adaptations": _Definition(Counter, ["outcome"], "Automatic attempts to replace the model"),
    "calibrated": _Definition(Gauge, ["cause"], "1 while callers can be accepted"),
    "customers": _Definition(Gauge, ["state"], "Accounts enrolled, and still needed to adapt"),
    "threshold_offset": _Definition(Gauge, ["check"], "Z-scores added to the threshold"),
    "false_accept_rate": _Definition(Gauge, ["source"], "As promised, and as each check measured"),
    "open_sessions": _Definition(Gauge, ["queue"], "Open sessions in each partition of this host"),
    "partition_lag_seconds": _Definition(Gauge, ["queue"], "Time to pass through the queue"),
    "queue_messages": _Definition(Gauge, ["role", "queue"], "Messages ready in the broker"),
    "held_messages": _Definition(Gauge, ["queue"], "Messages buffered in the partition's worker"),
    "model": _Definition(Gauge, ["version"], "Workers that start new calls on this model"),
    "partitions": _Definition(Gauge, [], "Phone partitions in the deployment"),
    "ready": _Definition(Gauge, [], "1 while every worker of this host is healthy"),
    "latency_seconds": _Definition(
        Histogram, [], "Time from a worker receiving input to its results", _LATENCY_BUCKETS
    ),
    "decision_speech_seconds": _Definition(
        Histogram, ["outcome"], "Duration of speech before the decision", _SPEECH_BUCKETS
    ),
    "score": _Definition(Histogram, [], "Speaker scores at the end of calls", _SCORE_BUCKETS),
    "word_confidence": _Definition(Histogram, [], "Word confidences", _CONFIDENCE_BUCKETS),
    "stream_drift": _Definition(
        Histogram, ["stream"], "A call's distance from the background", _DRIFT_BUCKETS
    ),
}
# These series start at 0. A counter that first appears at 1 has no rate, which would hide the
# first fraud alert.
_INITIAL_LABEL_VALUES = {
    "decisions": get_args(Outcome),
    "alerts": get_args(AlertKind),
    "sessions_closed": get_args(Ending),
    "adaptations": ("activated", "failed", "fallback"),
    "words": ("accepted", "doubted"),
    "decision_speech_seconds": ("accept", "reject"),
}


class Metrics:
    """Aggregates the reports of one host's workers, which have the given `roles`."""

    def __init__(self, roles: set[str]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._metrics = {}
        for name, (metric_type, labels, help_text, buckets) in _DEFINITIONS.items():
            options = {"buckets": buckets} if buckets else {}
            self._metrics[name] = metric_type(
                name, help_text, labels, namespace="phonoprint", registry=self.registry, **options
            )
        role_labels = dict.fromkeys(("messages", "rejects", "restarts"), tuple(roles))
        for name, label_values in {**_INITIAL_LABEL_VALUES, **role_labels}.items():
            for label_value in label_values:
                self.get_series(name, label_value)
        self._gauges_by_source: dict[str, dict[SeriesKey, float]] = {}
        self._gauges_lock = threading.Lock()
        self._create_stream_series("other")

    def get_series(self, name: str, *label_values: str) -> Any:
        """Return one series of metric `name`, which is created at 0 if it is new."""
        metric = self._metrics[name]
        return metric.labels(*label_values) if label_values else metric

    def add_report(self, worker_name: str, report: Report) -> None:
        """Add a worker's counts and observations, and replace its gauges."""
        for (name, *label_values), amount in report.counts:
            self.get_series(name, *label_values).inc(amount)
            if name == "stream_chunks":
                self._create_stream_series(*label_values)
        for key, values in report.observations:
            observe = self.get_series(*key).observe
            for value in values:
                observe(value)
        self.set_gauges(worker_name, dict(report.gauges))

    def set_gauges(self, source_name: str, gauges: dict[SeriesKey, float]) -> None:
        """Replace the gauges of one source. A series is the sum over the sources that report it."""
        with self._gauges_lock:
            affected_keys = self._gauges_by_source.get(source_name, {}).keys() | gauges.keys()
            self._gauges_by_source[source_name] = gauges
            for key in affected_keys:
                name, *label_values = key
                sources = self._gauges_by_source.values()
                if values := [source[key] for source in sources if key in source]:
                    self.get_series(name, *label_values).set(sum(values))
                else:
                    self._metrics[name].remove(*label_values)

    def _create_stream_series(self, stream: str) -> None:
        for fault in ("incomplete", "mismatched"):
            self.get_series("stream_faults", stream, fault)
        if stream != "other":
            self.get_series("stream_drift", stream)
