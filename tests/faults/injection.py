"""Fault injectors. Each causes a fault, checks that /readyz reports it, and removes it.

Each takes the Deployment and a `random.Random` as its last two parameters.
"""

import time
from functools import partial

import psutil
from support.broker import run_rabbitmqctl
from support.service import wait_until


def wait_until_not_ready(host, *reasons):
    """Wait until /readyz fails with one of `reasons`, and assert that /healthz still succeeds."""

    def is_reported():
        response = host.get_endpoint("/readyz")
        return response.status == 503 and any(reason in response.text for reason in reasons)

    wait_until(is_reported, 60)
    assert host.get_endpoint("/healthz").status == 200


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_worker(role, deployment, rng):
    host = rng.choice(deployment.hosts)
    (worker,) = wait_until(lambda: host.get_worker_processes(role))
    worker.kill()
    wait_until(lambda: host.get_worker_processes(role) not in ([], [worker]), 5)
    wait_until_not_ready(host, role)


def kill_supervisor(deployment, rng):
    host = rng.choice(deployment.hosts)
    orphans = host.get_worker_processes()
    host.process.kill()
    host.process.wait()
    host.start()
    wait_until(lambda: all(map(has_exited, orphans)))


def kill_all_hosts(deployment, rng):
    for host in deployment.hosts:
        for process in [host.process, *host.get_worker_processes()]:
            process.kill()
        host.process.wait()
    for host in deployment.hosts:
        host.start()


def restart_hosts_sequentially(deployment, rng):
    for host in deployment.hosts:
        assert host.stop() == 0
        host.start()
        host.wait_until_ready()


def suspend_worker(role, deployment, rng):
    suspended_host, standby_host = rng.sample(deployment.hosts, 2)
    (worker,) = suspended_host.get_worker_processes(role)
    worker.suspend()
    try:
        wait_until_not_ready(suspended_host, "not responding")
        # With SQLite, a worker suspended in a transaction keeps the only write lock.
        if deployment.postgres:
            queue_count = deployment.settings.partitions if role == "phones" else 1
            wait_until(lambda: len(standby_host.get_assigned_queues(role)) == queue_count, 60)
    finally:
        worker.resume()


def blackhole_connections(deployment, rng):
    for proxy in deployment.proxies:
        proxy.blackhole_connections()
    wait_until_not_ready(deployment.proxied_host, "no broker", "subscribing")
    wait_until(lambda: "no broker" not in deployment.proxied_host.get_endpoint("/readyz").text)


def restart_broker_node(stop_method, deployment, rng):
    """Restart a random node. `stop_method` is "stop" or "kill"."""
    node = rng.choice(deployment.nodes)
    getattr(node, stop_method)()
    if len(deployment.nodes) == 1:
        wait_until_not_ready(deployment.direct_host, "no broker")
    else:
        time.sleep(1.5)
        deployment.wait_until_ready()  # on the two remaining nodes
    node.start()


def raise_disk_alarm(deployment, rng):
    node = rng.choice(deployment.nodes)
    run_rabbitmqctl(node, "set_disk_free_limit", "1000000GB")
    try:
        wait_until_not_ready(deployment.direct_host, "blocked")
        time.sleep(rng.uniform(1, 4))
    finally:
        run_rabbitmqctl(node, "set_disk_free_limit", "50MB")


def restart_database(stop_method, deployment, rng):
    """Restart PostgreSQL. `stop_method` is "stop" or "kill"."""
    getattr(deployment.postgres, stop_method)()
    wait_until_not_ready(deployment.direct_host, "store", "database")
    time.sleep(rng.uniform(0, 3))
    deployment.postgres.start()


def simulate_full_disk(deployment, rng):
    """Make the workers' SQLite writes fail, by setting their file size limit to zero."""
    hosts = deployment.hosts
    workers = [
        worker
        for host in hosts
        for role in ("phones", "fusion")
        for worker in host.get_worker_processes(role)
    ]
    _, hard_limit = workers[0].rlimit(psutil.RLIMIT_FSIZE)
    for worker in workers:
        worker.rlimit(psutil.RLIMIT_FSIZE, (0, hard_limit))
    try:
        wait_until(lambda: any("store" in host.get_endpoint("/readyz").text for host in hosts), 60)
        time.sleep(rng.uniform(0, 3))
    finally:
        for worker in workers:
            worker.rlimit(psutil.RLIMIT_FSIZE, (hard_limit, hard_limit))


STATEFUL_WORKER_KILLS = {
    f"kill {role}": partial(kill_worker, role) for role in ("phones", "fusion")
}
COMMON_FAULTS = {
    **STATEFUL_WORKER_KILLS,
    "kill router": partial(kill_worker, "router"),
    "kill control": partial(kill_worker, "control"),
    "kill supervisor": kill_supervisor,
    "kill all hosts": kill_all_hosts,
    "rolling restart": restart_hosts_sequentially,
    "suspend phones": partial(suspend_worker, "phones"),
    "suspend fusion": partial(suspend_worker, "fusion"),
    "blackhole connections": blackhole_connections,
    "restart broker": partial(restart_broker_node, "stop"),
    "kill broker": partial(restart_broker_node, "kill"),
    "disk alarm": raise_disk_alarm,
}
SQLITE_FAULTS = {"database disk full": simulate_full_disk}
POSTGRES_FAULTS = {
    "stop database": partial(restart_database, "stop"),
    "crash database": partial(restart_database, "kill"),
}
ALL_FAULTS = COMMON_FAULTS | SQLITE_FAULTS | POSTGRES_FAULTS


def inject_fault(name, deployment, rng):
    """Inject the fault `name` after a random delay, and wait until the deployment has recovered."""
    time.sleep(rng.uniform(0.3, 2))
    ALL_FAULTS[name](deployment, rng)
    deployment.wait_until_ready()
