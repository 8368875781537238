"""The workers of one `serve` divide the partitions before any of them subscribes."""

import sqlite3
import time
from contextlib import closing

import pytest
from support.service import wait_until


def count_takeovers(service):
    path = service.settings["store"].removeprefix("sqlite:///")
    with closing(sqlite3.connect(path, timeout=10)) as store:
        rows = store.execute("SELECT CAST(queue AS TEXT), epoch FROM partitions")
        return sum(epoch for queue, epoch in rows if ".phones." in queue)


@pytest.fixture
def staggered_restart(create_service):
    """Two restarted phone workers, of which one is suspended before it connects."""
    with create_service(phone_workers=2) as service:
        wait_until(lambda: count_takeovers(service) >= 2)
        initial_count = count_takeovers(service)
        old_workers = service.get_worker_processes("phones")
        for worker in old_workers:
            worker.suspend()  # so that neither takes over from the other
        for worker in old_workers:
            worker.kill()
        late_worker = wait_until(
            lambda: set(service.get_worker_processes("phones")) - set(old_workers)
        ).pop()
        late_worker.suspend()
        wait_until(lambda: "subscribing" in service.get_endpoint("/readyz").text)
        yield service, late_worker, initial_count
        late_worker.resume()


def test_the_first_ready_worker_leaves_partitions_for_the_other_replica(staggered_restart):
    service, late_worker, initial_count = staggered_restart
    time.sleep(0.5)
    late_worker.resume()
    wait_until(lambda: count_takeovers(service) >= initial_count + 2)
    time.sleep(4)  # long enough for a partition to be handed over
    assert count_takeovers(service) == initial_count + 2


def test_the_wait_for_a_missing_replica_times_out(staggered_restart):
    service, _, initial_count = staggered_restart
    assert wait_until(lambda: count_takeovers(service) == initial_count + 2, 15)


def test_a_suspended_worker_is_reported_as_not_responding_despite_its_last_report(
    staggered_restart,
):
    service, late_worker, _ = staggered_restart
    (early_worker,) = set(service.get_worker_processes("phones")) - {late_worker}
    early_worker.suspend()
    try:
        wait_until(lambda: "not responding" in service.get_endpoint("/readyz").text, 10)
        text = service.get_endpoint("/readyz").text
    finally:
        early_worker.resume()
    assert ("subscribing" in text, "restarting" in text) == (False, True)
