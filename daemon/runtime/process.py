"""A worker process. It is configured on stdin, reports on stdout, and exits when stdin closes."""

import gc
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pkgutil import resolve_name

import msgspec

from phonoprint.daemon.amqp import topology
from phonoprint.daemon.amqp.connection import ReconnectingConnection
from phonoprint.daemon.amqp.declarations import Declaration
from phonoprint.daemon.amqp.parameters import silence_pika_logging
from phonoprint.daemon.amqp.pika_internals import enable_lazy_decoding
from phonoprint.daemon.runtime.worker import Worker, WorkerContext
from phonoprint.daemon.settings import Settings
from phonoprint.errors import PhonoprintError

log = logging.getLogger("phonoprint.daemon.runtime.process")  # __name__ is "__main__"
# Import paths, so that a process imports only the libraries of its role.
WORKER_CLASSES = {
    "phones": "phonoprint.daemon.roles.phone:PhoneWorker",
    "fusion": "phonoprint.daemon.roles.fusion:FusionWorker",
    "router": "phonoprint.daemon.roles.router:Router",
    "control": "phonoprint.daemon.roles.control:ControlWorker",
    "monitor": "phonoprint.daemon.roles.monitor:MonitorWorker",
    "bridge": "phonoprint.daemon.roles.bridge:BridgeWorker",
}
DRAIN_TIMEOUT_SECONDS = 10.0
_MAX_QUEUED_REPORTS = 60


class WorkerConfig(msgspec.Struct):
    """Sent on stdin, because a command line would show passwords to every user of the host."""

    role: str
    name: str
    settings: Settings
    replica_count: int


class WorkerProcess:
    """Runs one worker on the I/O loop, and sends the supervisor a report every second."""

    def __init__(self, config: WorkerConfig) -> None:
        self._connection = ReconnectingConnection(
            config.settings, config.name, self._build_declarations
        )
        self._context = WorkerContext(
            config.name, config.settings, self._connection, config.replica_count
        )
        self._worker: Worker = resolve_name(WORKER_CLASSES[config.role])(self._context)
        self._reports: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_REPORTS)
        self._drain_deadline = 0.0

    def run(self) -> None:
        """Run until SIGTERM, SIGINT or the end of stdin, then drain the worker."""
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            signal.signal(
                stop_signal, lambda *_: threading.Thread(target=self._request_stop).start()
            )
        threading.Thread(target=self._watch_supervisor, daemon=True).start()
        threading.Thread(target=self._write_reports, daemon=True).start()
        self._connection.call_every(1.0, self._run_periodic_tasks)
        self._connection.call_later(0, self._report_when_ready)
        gc.freeze()  # the model and the libraries are permanent, so collections can skip them
        gc.set_threshold(50_000)  # deliveries are short-lived, and freed by reference counting
        self._connection.run(self._worker, self._worker.poll_interval)
        self._queue_report()
        self._reports.join()

    def _build_declarations(self) -> Iterator[Declaration]:
        yield from topology.build_declarations(self._context.settings)
        yield from self._worker.build_declarations()

    def _get_health_error(self) -> str:
        connection = self._connection
        if self._worker.is_stopping:
            return "stopping"
        if not connection.is_ready:
            return f"no broker: {connection.failure_reason}"
        if connection.is_silent:
            return "no broker: it is silent"
        if connection.is_blocked:
            return "the broker has blocked publishing"
        return self._context.store_errors.health_error or self._worker.health_error

    def _run_periodic_tasks(self) -> None:
        self._worker.run_periodic_tasks()
        self._queue_report()

    def _report_when_ready(self) -> None:
        if self._get_health_error():
            self._connection.call_later(0.05, self._report_when_ready)
        else:
            self._queue_report()

    def _queue_report(self) -> None:
        if not self._reports.full():
            report = self._context.metrics.pop_report(self._get_health_error())
            self._reports.put(msgspec.json.encode(report))

    def _write_reports(self) -> None:
        while True:
            line = self._reports.get() + b"\n"
            with suppress(OSError):  # the supervisor has exited, which also stops this process
                while line:
                    line = line[os.write(sys.stdout.fileno(), line) :]
            self._reports.task_done()

    def _watch_supervisor(self) -> None:
        os.read(sys.stdin.fileno(), 1)
        self._request_stop()

    def _request_stop(self) -> None:
        self._connection.call_soon(self._start_draining)

    def _start_draining(self) -> None:
        if not self._worker.is_stopping:
            self._worker.request_stop()
            self._drain_deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
            self._stop_when_drained()

    def _stop_when_drained(self) -> None:
        has_timed_out = time.monotonic() > self._drain_deadline
        if self._worker.is_drained or has_timed_out or not self._connection.is_ready:
            self._connection.stop()
        else:
            self._connection.call_later(0.02, self._stop_when_drained)


def main() -> None:
    """Run the worker that the first line of stdin describes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=WorkerConfig)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {config.role}[%(process)d]: %(message)s")
    logging.getLogger("phonoprint").setLevel(logging.INFO)
    silence_pika_logging()
    enable_lazy_decoding()
    try:
        WorkerProcess(config).run()
    except PhonoprintError as error:
        log.error("%s", error)
        os._exit(error.exit_code)
    os._exit(0)  # does not join a thread that is blocked on an unreachable database


if __name__ == "__main__":
    main()
