"""The base class of the worker roles, and the resources that a process gives its worker."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial

from phonoprint.daemon.amqp.connection import ReconnectingConnection
from phonoprint.daemon.amqp.declarations import Declaration
from phonoprint.daemon.monitoring.recorder import MetricsRecorder
from phonoprint.daemon.runtime.store_errors import StoreErrorReporter
from phonoprint.daemon.settings import Settings
from phonoprint.schemas.routing import BrokerNames
lazy from phonoprint.daemon.store import Store


@dataclass
class WorkerContext:
    """The settings, connections and threads of one worker process."""

    name: str  # unique among the workers of all hosts, and unchanged by a restart
    settings: Settings
    connection: ReconnectingConnection
    replica_count: int  # workers of this role under the same supervisor
    clock: Callable[[], float] = time.monotonic
    metrics: MetricsRecorder = field(default_factory=MetricsRecorder)
    store_errors: StoreErrorReporter = field(default_factory=StoreErrorReporter)
    _executors: dict[str, ThreadPoolExecutor] = field(default_factory=dict)

    @cached_property
    def names(self) -> BrokerNames:
        """The names of the deployment's exchanges and queues."""
        return self.settings.names

    @cached_property
    def store(self) -> Store:
        """The store, opened on first use."""
        return Store(self.settings.store)

    def run_in_background[T](
        self, job: Callable[[], T], on_done: Callable[[Future[T]], None], thread_name: str = "store"
    ) -> Future[T]:
        """Run `job` after the earlier jobs of `thread_name`, then `on_done` on the I/O loop."""
        if thread_name not in self._executors:
            self._executors[thread_name] = ThreadPoolExecutor(1, thread_name)
        future = self._executors[thread_name].submit(job)
        future.add_done_callback(lambda _: self.connection.call_soon(partial(on_done, future)))
        return future


class Worker(ABC):
    """The logic of one role. Every method runs on the I/O loop."""

    poll_interval = 0.02  # seconds between loop iterations, during which deliveries accumulate

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self.is_stopping = False

    @abstractmethod
    def on_connected(self) -> None:
        """Subscribe to the role's queues."""

    @abstractmethod
    def on_disconnected(self) -> None:
        """Discard all state that belongs to the lost connection."""

    @abstractmethod
    def run_iteration(self) -> bool:
        """Handle the received deliveries, and return whether work remains."""

    def run_periodic_tasks(self) -> None:  # noqa: B027
        """Do the work that is due every second, with or without a connection."""

    def build_declarations(self) -> list[Declaration]:
        """Return what this worker declares in addition to the deployment's topology."""
        return []

    def request_stop(self) -> None:
        """Stop taking input. The process exits once `is_drained` is true."""
        self.is_stopping = True

    @property
    def health_error(self) -> str:
        """Why the worker cannot work, apart from broker and store errors; empty if it can."""
        return ""

    @property
    @abstractmethod
    def is_drained(self) -> bool:
        """Whether a stopping process can exit without causing work to be repeated."""
