"""Collects a worker's measurements for the supervisor, which serves them."""

from collections import Counter, defaultdict

import msgspec

SeriesKey = tuple[str, ...]  # a metric's name, then its label values


class Report(msgspec.Struct):
    """A worker's health, and its measurements since the previous report."""

    health_error: str  # empty while the worker is healthy
    counts: list[tuple[SeriesKey, float]]
    observations: list[tuple[SeriesKey, list[float]]]
    gauges: list[tuple[SeriesKey, float]]


class MetricsRecorder:
    """Records the metrics of `metrics.py`. A label must never contain a session or a speaker."""

    def __init__(self) -> None:
        self._counts: Counter[SeriesKey] = Counter()
        self._observations: defaultdict[SeriesKey, list[float]] = defaultdict(list)
        self._gauges: dict[SeriesKey, float] = {}

    def increment(self, *key: str, amount: int = 1) -> None:
        """Add `amount` to the counter with the name and label values in `key`."""
        self._counts[key] += amount

    def observe(self, value: float, *key: str) -> None:
        """Add `value` to a histogram."""
        self._observations[key].append(value)

    def set_gauge(self, value: float, *key: str) -> None:
        """Set a gauge. It lasts for one report, so set it every second."""
        self._gauges[key] = value

    def pop_report(self, health_error: str) -> Report:
        """Return the recorded measurements, and reset them."""
        report = Report(
            health_error=health_error,
            counts=list(self._counts.items()),
            observations=list(self._observations.items()),
            gauges=list(self._gauges.items()),
        )
        self._counts.clear()
        self._observations.clear()
        self._gauges.clear()
        return report
