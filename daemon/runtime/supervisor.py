"""Starts the worker processes, replaces any that exits or hangs, and serves their metrics."""

import logging
import math
import os
import secrets
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from phonoprint.daemon.amqp.topology import get_bridge_role
from phonoprint.daemon.monitoring.http_server import start_http_server
from phonoprint.daemon.monitoring.metrics import Metrics
from phonoprint.daemon.monitoring.queue_depth import start_queue_monitor
from phonoprint.daemon.monitoring.recorder import Report
from phonoprint.daemon.runtime.process import DRAIN_TIMEOUT_SECONDS, WorkerConfig
from phonoprint.daemon.settings import Settings

log = logging.getLogger(__name__)
_UNRESPONSIVE_SECONDS = 3.0
_FIRST_REPORT_TIMEOUT_SECONDS = 600.0  # the first start compiles kernels
_RESTART_DELAY_SECONDS = 1.0  # after an error exit; a killed process is replaced at once
# Each worker uses one core, so a library's thread pool would only busy-wait.
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


class _SupervisedWorker:
    """The successive processes of one worker, and the reports that they write."""

    def __init__(
        self, config: WorkerConfig, metrics: Metrics, selector: selectors.BaseSelector
    ) -> None:
        self.config = config
        self.process: subprocess.Popen[bytes] | None = None
        self._metrics, self._selector = metrics, selector
        self._start_at = self._report_deadline = 0.0
        self._last_report_time = math.inf  # until the current process's first report
        self._reported_error = "starting"
        self._partial_line = b""

    @property
    def health_error(self) -> str:
        is_unresponsive = time.monotonic() - self._last_report_time > _UNRESPONSIVE_SECONDS
        return "not responding" if is_unresponsive else self._reported_error

    def check_process(self, stop_deadline: float | None) -> None:
        """Start, kill or stop the process. `stop_deadline` is None until the service stops."""
        now, process = time.monotonic(), self.process
        if process is None:
            if stop_deadline is None and now >= self._start_at:
                self._start_process()
        elif now > min(self._report_deadline, stop_deadline or math.inf):
            log.error("%s does not respond; killing it", self.config.name)
            process.kill()
        elif stop_deadline and process.stdin and not process.stdin.closed:
            process.stdin.close()
            process.terminate()

    def read_output(self, *, is_stopping: bool) -> None:
        """Handle the reports on the process's stdout, or its exit at the end of the file."""
        process, config = self.process, self.config
        assert process and process.stdin and process.stdout
        if data := os.read(process.stdout.fileno(), 1 << 20):
            *lines, self._partial_line = (self._partial_line + data).split(b"\n")
            for line in lines:
                with suppress(msgspec.DecodeError):  # a library may print to stdout
                    self._handle_report(msgspec.json.decode(line, type=Report))
            return
        self._selector.unregister(process.stdout)
        process.stdout.close()
        process.stdin.close()
        exit_status = process.wait()
        self.process, self._partial_line = None, b""
        self._reported_error, self._last_report_time = "restarting", math.inf
        self._metrics.set_gauges(config.name, {})
        if not is_stopping:
            log.warning("%s ended with status %d; replacing it", config.name, exit_status)
            self._metrics.get_series("restarts", config.role).inc()
            self._start_at = time.monotonic() + (_RESTART_DELAY_SECONDS if exit_status > 0 else 0)

    def _start_process(self) -> None:
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "phonoprint.daemon.runtime.process", self.config.role],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=_SINGLE_THREAD_ENVIRONMENT | dict(os.environ),
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(self.config) + b"\n")
        self._report_deadline = time.monotonic() + _FIRST_REPORT_TIMEOUT_SECONDS
        self._selector.register(process.stdout, selectors.EVENT_READ, self)

    def _handle_report(self, report: Report) -> None:
        self._metrics.add_report(self.config.name, report)
        self._reported_error, self._last_report_time = report.health_error, time.monotonic()
        self._report_deadline = self._last_report_time + self.config.settings.hung_seconds


class Supervisor:
    """Runs the workers that `settings` request on this host."""

    def __init__(self, settings: Settings) -> None:
        configs = list(_build_worker_configs(settings))
        self._settings = settings
        self._metrics = Metrics({config.role for config in configs})
        self._selector = selectors.DefaultSelector()
        self._workers = [
            _SupervisedWorker(config, self._metrics, self._selector) for config in configs
        ]
        self._stop_deadline: float | None = None
        self._last_iteration_time = time.monotonic()

    def run(self) -> None:
        """Run until SIGTERM or SIGINT, and return once the workers have stored their state."""
        settings, metrics = self._settings, self._metrics
        metrics.get_series("partitions").set(settings.partitions)
        metrics.get_series("ready").set_function(lambda: not self._list_readiness_errors())
        server = start_http_server(
            settings.metrics_host,
            settings.metrics_port,
            metrics.registry,
            check_liveness=self._list_liveness_errors,
            check_readiness=self._list_readiness_errors,
        )
        log.info("metrics at http://%s:%d/metrics", settings.metrics_host, server.server_port)
        start_queue_monitor(settings, metrics)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop_signal, self._request_stop)
        was_ready = False
        while self._stop_deadline is None or any(worker.process for worker in self._workers):
            self._last_iteration_time = time.monotonic()
            for worker in self._workers:
                worker.check_process(self._stop_deadline)
            for key, _ in self._selector.select(0.5):
                key.data.read_output(is_stopping=self._stop_deadline is not None)
            if not was_ready and (was_ready := not self._list_readiness_errors()):
                log.info("ready")
        server.server_close()

    def _request_stop(self, *_: object) -> None:
        self._stop_deadline = self._stop_deadline or time.monotonic() + DRAIN_TIMEOUT_SECONDS + 5

    def _list_liveness_errors(self) -> list[str]:
        is_unresponsive = time.monotonic() - self._last_iteration_time > _UNRESPONSIVE_SECONDS
        return ["the supervisor is not responding"] if is_unresponsive else []

    def _list_readiness_errors(self) -> list[str]:
        if self._stop_deadline:
            return ["stopping"]
        return [
            f"{worker.config.name}: {error}"
            for worker in self._workers
            if (error := worker.health_error)
        ]


def _build_worker_configs(settings: Settings) -> Iterator[WorkerConfig]:
    host_id = secrets.token_hex(4)
    replica_counts = {
        "phones": settings.phone_workers,
        "fusion": settings.fusion_workers,
        "router": settings.routers,
        "control": settings.control_workers,
        "monitor": settings.monitor_workers,
    }
    for role, replica_count in replica_counts.items():
        for index in range(replica_count):
            yield WorkerConfig(role, f"{role}-{index}-{host_id}", settings, replica_count)
    for bridge in settings.bridge:
        bridge_settings = msgspec.structs.replace(settings, bridge=(bridge,))
        for index in range(settings.bridge_workers):
            name = f"{get_bridge_role(bridge)}-{index}-{host_id}"
            yield WorkerConfig("bridge", name, bridge_settings, settings.bridge_workers)
