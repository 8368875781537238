"""A store with simulated customers, and a monitor on a clock that the test advances."""

import shutil
import time
import uuid

import pytest

from phonoprint.daemon.calibration.monitor import SETTLING_SECONDS, CalibrationMonitor
from phonoprint.daemon.calibration.thresholds import get_threshold_offset
from phonoprint.daemon.control.operations import RequestExecutor
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.schemas.control import Import, Portable
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.samples import CallSample


class MonitoredStore:
    """A store that starts with the default model, and the monitor that works on it."""

    def __init__(self, path, dataset):
        self.path, self.store, self.dataset = path, Store(f"sqlite:///{path}"), dataset
        self.call_ids = {}
        for call_id, speaker in dataset.utt2spk.items():
            self.call_ids.setdefault(speaker, []).append(call_id)
        self.names = list(self.call_ids)
        self.clock_offset, self.has_backlog = 0.0, False
        self.store.models.configure_model(Model.default())
        self.restart_monitor()

    @property
    def active_model(self):
        return self.store.models.load_model(self.store.models.get_active_version())

    def get_time(self):
        return time.time() + self.clock_offset

    def restart_monitor(self, **settings):
        self.monitor = CalibrationMonitor(
            self.store, Settings(**settings), self.get_time, lambda: self.has_backlog
        )

    def run_monitor(self, after_seconds=0.0):
        """Advance the clock, and return the result of a pass for which enrollments have paused."""
        result = self.monitor.run_pass()
        self.clock_offset += after_seconds + SETTLING_SECONDS
        return result if result.adaptation else self.monitor.run_pass()

    def execute_request(self, request_type, **fields):
        request = request_type(id=uuid.uuid4().hex, **fields)
        reply = RequestExecutor(self.store).execute_request(request)
        assert reply.ok, reply

    def enroll_customers(self, names):
        """Enroll each name on their first two calls."""
        for name in names:
            calls = {key: self.dataset.calls[key].to_bytes() for key in self.call_ids[name][:2]}
            self.execute_request(Import, record=Portable(speaker=name, person=name, calls=calls))

    def get_call(self, name, index=-1):
        return self.dataset.calls[self.call_ids[name][index]]

    def save_sample(self, session, claim, call, is_failure=False):
        sample = CallSample(
            context=SessionContext(session, 1, "version", None, 0.5),
            claim=claim,
            outcome="reject" if is_failure else "accept",
            is_failure=is_failure,
            call=call.to_bytes(),
        )
        self.store.samples.save_sample(sample, now=self.get_time())

    def get_offset(self, rate=None, **options):
        return get_threshold_offset(self.store, self.active_model, rate, **options)

    def list_model_events(self):
        """Return the outcome and the reason of each audit record that the monitor wrote."""
        records = self.store.audit.iter_records(kind="model")
        return [
            (record.outcome, record.detail.get("reason"))
            for record in records
            if record.detail.get("actor") == "monitor"
        ]


@pytest.fixture(scope="session")
def customer_dataset(simulated_directory):
    return DataFolder(simulated_directory / "train")


@pytest.fixture
def deployment(tmp_path, customer_dataset):
    """An empty store."""
    monitored = MonitoredStore(tmp_path / "store.db", customer_dataset)
    with monitored.store:
        yield monitored


@pytest.fixture
def adapted(create_once, tmp_path, customer_dataset):
    """A store with 18 customers, and the model that the monitor has just adapted to them."""

    def create_store(path):
        monitored = MonitoredStore(path, customer_dataset)
        with monitored.store:
            monitored.enroll_customers(monitored.names[:18])
            assert monitored.run_monitor().adaptation == "activated"

    shutil.copy(create_once("adapted.db", create_store), tmp_path / "store.db")
    monitored = MonitoredStore(tmp_path / "store.db", customer_dataset)
    with monitored.store:
        (model,) = monitored.store.models.get_adapted_models().values()
        monitored.clock_offset = model.registered - time.time()
        yield monitored
