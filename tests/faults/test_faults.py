"""After each fault, real processes produce the results of a fault-free run."""

import random
import secrets
import shutil
import time
from itertools import repeat

import pytest
from faults.injection import inject_fault
from support.broker import PrivateCluster
from support.deployment import Deployment, TrafficGenerator
from support.messages import create_engine, create_playback, find_trial
from support.postgres import PrivatePostgres, find_postgres
from support.service import wait_until

from phonoprint.daemon.client import Client
from phonoprint.daemon.local.broker import DEBIAN_SERVER_PATH, PrivateBroker
from phonoprint.daemon.store import Store
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls


def count_phone_partitions(deployment):
    """Return the number of phone partitions that each host has loaded."""
    return [len(host.get_assigned_queues("phones")) for host in deployment.hosts]


@pytest.fixture(scope="module")
def calls(dev):
    trials = dev.trials[:: len(dev.trials) // 12]
    return [
        ReplayCall(create_playback(dev, trial.call), trial.model, delay_seconds=2.0 * index)
        for index, trial in enumerate(trials)
    ]


@pytest.fixture(scope="module")
def assert_tolerates_faults(calls, model, dev):
    """`assert_tolerates_faults(deployment, *fault_names)` injects the faults under traffic."""
    engine = create_engine(model, dev, dev.enroll)

    def check_results(deployment, *fault_names):
        rng = random.Random(" ".join(fault_names))
        with TrafficGenerator(deployment, repeat(calls), speed=10) as traffic:
            for name in fault_names:
                inject_fault(name, deployment, rng)
        counts = deployment.compare_results(traffic, engine)
        assert counts["calls"] >= len(calls)
        assert (counts["lost"], counts["mismatched"], counts["rejected"]) == (0, 0, 0)

    return check_results


@pytest.fixture(scope="module")
def postgres(requires_server, require_dependency, tmp_path_factory):
    require_dependency(find_postgres(), "PostgreSQL")
    with PrivatePostgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(scope="module")
def create_deployment(requires_server, tmp_path_factory, model_file, enrolled_store, dev, run_cli):
    """`create_deployment(nodes, postgres=None, **settings)` uses a new namespace and store."""

    def create_isolated_deployment(nodes, postgres=None, **settings):
        directory = tmp_path_factory.mktemp("deployment")
        if postgres:
            store_url = postgres.create_database()
            run_cli("enroll", dev.path, "--model", model_file, "--store", store_url)
        else:
            store_url = f"sqlite:///{shutil.copy(enrolled_store, directory / 'store.db')}"
        settings |= {"model": model_file, "namespace": f"faults-{secrets.token_hex(4)}"}
        return Deployment(directory, nodes, postgres, store=store_url, **settings)

    return create_isolated_deployment


@pytest.fixture(scope="module")
def node(rabbitmq_server, tmp_path_factory):
    """A broker that tests may stop and kill."""
    with PrivateBroker(tmp_path_factory.mktemp("node"), server_path=rabbitmq_server) as broker:
        yield broker


@pytest.fixture(scope="class")
def deployment(create_deployment, node):
    # `idle_timeout` is shorter than the outages, to verify that they do not count as idle time.
    with create_deployment([node], idle_timeout=8) as started_deployment:
        yield started_deployment


class TestOneNodeAndSQLite:
    @pytest.mark.parametrize(
        "fault_names",
        [
            ("kill phones", "kill fusion", "kill router", "kill control", "kill phones"),
            ("kill supervisor", "kill all hosts"),
            ("rolling restart",),
            ("restart broker", "kill broker"),
            ("disk alarm", "blackhole connections"),
            ("database disk full", "suspend phones"),
        ],
        ids=", ".join,
    )
    def test_results_equal_those_of_a_fault_free_run(
        self, deployment, assert_tolerates_faults, fault_names
    ):
        assert_tolerates_faults(deployment, *fault_names)

    def test_failover_takes_under_five_seconds_and_partitions_rebalance(self, deployment):
        failing_host, standby_host = deployment.hosts
        wait_until(lambda: count_phone_partitions(deployment) == [2, 2])
        for process in [failing_host.process, *failing_host.get_worker_processes()]:
            process.kill()
        wait_until(lambda: len(standby_host.get_assigned_queues("phones")) == 4, 5)
        failing_host.process.wait()
        failing_host.start()
        wait_until(lambda: count_phone_partitions(deployment) == [2, 2], 60)

    def test_no_session_times_out_in_the_backlog_of_an_outage(self, deployment, calls, model, dev):
        with TrafficGenerator(deployment, [calls], speed=5) as traffic:
            time.sleep(2)
            for host in deployment.hosts:
                host.stop()
            time.sleep(10)
            for host in deployment.hosts:
                host.start()
        counts = deployment.compare_results(traffic, create_engine(model, dev, dev.enroll))
        assert (counts["calls"], counts["lost"], counts["mismatched"]) == (len(calls), 0, 0)


def test_a_lockout_counts_each_failure_once_and_survives_crashes(create_deployment, node, dev):
    claim = find_trial(dev, target=True).model
    genuine_calls, impostor_calls = (
        [trial.call for trial in dev.trials if trial.model == claim and trial.target == target]
        for target in (True, False)
    )
    # With no periodic checkpoint, each crash causes every earlier failure to be delivered again.
    settings = {"max_failed_attempts": 3, "checkpoint_seconds": 60}
    with (
        create_deployment([node], **settings) as deployment,
        Client(deployment.settings) as client,
        Store(deployment.settings.store) as store,
    ):

        def play_call(call_id):
            call = ReplayCall(create_playback(dev, call_id, step_seconds=5), claim)
            (session,) = replay_calls(client, [call], speed=0, dry_run=False)
            return session.decision

        def kill_workers(role):
            for host in deployment.hosts:
                for process in host.get_worker_processes(role):
                    process.kill()

        assert [play_call(call_id).outcome for call_id in impostor_calls[:2]] == ["reject"] * 2
        kill_workers("fusion")
        assert play_call(genuine_calls[0]).outcome == "accept"
        assert play_call(impostor_calls[2]).outcome == "reject"
        kill_workers("fusion")
        kill_workers("phones")
        wait_until(lambda: store.speakers.get_speaker(claim).locked_until, 60)
        decision = play_call(genuine_calls[1])
        assert (decision.outcome, decision.alerts) == ("too_many_attempts", ["too_many_attempts"])
        deployment.direct_host.run_cli("speakers", "unlock", claim)
        kill_workers("fusion")
        assert play_call(genuine_calls[1]).outcome == "accept"
        assert len(list(store.audit.iter_records(kind="lockout"))) == 1


def test_postgresql_outages_and_suspended_workers_change_no_result(
    create_deployment, node, postgres, assert_tolerates_faults
):
    with create_deployment([node], postgres) as deployment:
        assert_tolerates_faults(
            deployment, "stop database", "suspend phones", "crash database", "suspend fusion"
        )


def test_the_loss_of_one_node_of_three_changes_no_result(
    create_deployment, rabbitmq_server, postgres, assert_tolerates_faults, tmp_path
):
    with (
        PrivateCluster(tmp_path, server_path=rabbitmq_server) as cluster,
        create_deployment(cluster.nodes, postgres) as deployment,
    ):
        assert_tolerates_faults(deployment, "kill broker", "kill phones", "kill broker")


def test_faults_change_no_result_on_debians_rabbitmq(
    require_dependency, create_deployment, assert_tolerates_faults, tmp_path
):
    require_dependency(DEBIAN_SERVER_PATH.exists(), "Debian's rabbitmq-server")
    with (
        PrivateBroker(tmp_path, server_path=DEBIAN_SERVER_PATH) as node,
        create_deployment([node]) as deployment,
    ):
        wait_until(lambda: count_phone_partitions(deployment) == [2, 2])
        assert_tolerates_faults(
            deployment, "kill phones", "kill fusion", "rolling restart", "kill broker"
        )
