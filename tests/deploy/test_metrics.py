"""The supervisor's aggregation of worker reports."""

from phonoprint.daemon.monitoring.metrics import Metrics
from phonoprint.daemon.monitoring.recorder import MetricsRecorder


def test_stream_fault_counters_start_at_zero_so_that_the_first_fault_has_a_rate():
    metrics, recorder = Metrics({"phones"}), MetricsRecorder()
    recorder.increment("stream_chunks", "en", amount=0)
    metrics.add_report("worker", recorder.pop_report(""))
    get_value = metrics.registry.get_sample_value
    for stream in ("en", "other"):
        for fault in ("incomplete", "mismatched"):
            labels = {"stream": stream, "fault": fault}
            assert get_value("phonoprint_stream_faults_total", labels) == 0
    assert get_value("phonoprint_stream_drift_count", {"stream": "en"}) == 0


def test_a_gauge_is_the_sum_over_live_workers_and_is_removed_with_the_last():
    metrics = Metrics({"phones"})

    def update_gauge(worker_name, gauges):
        metrics.set_gauges(worker_name, gauges)
        return metrics.registry.get_sample_value("phonoprint_model", {"version": "v"})

    assert update_gauge("a", {("model", "v"): 1}) == 1
    assert update_gauge("b", {("model", "v"): 1}) == 2
    assert update_gauge("a", {}) == 1
    assert update_gauge("b", {}) is None
