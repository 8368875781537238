"""The daemon on a real broker."""

import json
import random
import subprocess
import time

import pytest
from support.messages import (
    build_messages,
    create_engine,
    create_playback,
    find_trial,
    index_by_id,
    send_messages,
)
from support.service import wait_until

from phonoprint.daemon.amqp.declarations import QueueBinding, QueueDeclaration
from phonoprint.daemon.local.service import CLI_COMMAND, build_environment
from phonoprint.daemon.tools.replay import ReplayCall, replay_calls
from phonoprint.schemas.codec import JSON, MSGPACK, RESULTS
from phonoprint.schemas.results import Confidences


@pytest.fixture(scope="module")
def genuine_call(dev):
    trial = find_trial(dev, target=True)
    return ReplayCall(create_playback(dev, trial.call), trial.model)


@pytest.fixture(scope="module")
def trial_subset(simulated_directory, tmp_path_factory):
    return select_trials(simulated_directory / "dev", tmp_path_factory.mktemp("subset"), 12)


def select_trials(source_directory, output_directory, trial_count):
    """Fill `output_directory` with `trial_count` of the source's trials, half of them genuine."""
    for path in source_directory.iterdir():
        if path.name != "trials":
            (output_directory / path.name).symlink_to(path)
    lines = (source_directory / "trials").read_text().splitlines(keepends=True)
    selected_lines = []
    for label in ("target", "nontarget"):
        candidates = [line for line in lines if label in line.split()]
        selected_lines += random.Random(0).sample(candidates, trial_count // 2)
    (output_directory / "trials").write_text("".join(selected_lines))
    return output_directory


@pytest.mark.parametrize("options", [(), ("--seconds", 11.3)])
def test_replay_prints_what_score_prints(service, trial_subset, model_file, run_cli, options):
    offline = run_cli("score", trial_subset, "--model", model_file, *options).stdout
    assert service.run_cli("replay", trial_subset, "--speed", 0, *options).stdout == offline
    assert " accept\n" in offline
    assert " reject\n" in offline


def test_two_hundred_real_calls_and_real_words_get_their_offline_results(
    create_service, shared_directory, run_cli, tmp_path
):
    calls, words = shared_directory / "corpus/calls", shared_directory / "corpus/words/dictation"
    (directory := tmp_path / "dev").mkdir()
    select_trials(calls / "dev", directory, 200)
    model, store = tmp_path / "model.npz", f"sqlite:///{tmp_path / 'store.db'}"
    run_cli("train", calls / "train", words / "train", "--model", model)
    # Two enrollments contain a recording that is unlike the reader's others.
    refusals = run_cli("enroll", directory, "--model", model, "--store", store, status=3).stderr
    assert refusals.count("more than one voice") == 2
    with create_service(model=model, store=store, partitions=8) as service:
        live = service.run_cli("replay", directory, "--speed", 0).stdout
        live_words = service.run_cli("replay", words / "dev", "--speed", 0, "--json").stdout
    assert live == run_cli("score", directory, "--model", model).stdout
    assert live_words == run_cli("confidence", words / "dev", "--model", model).stdout
    assert (len(live.splitlines()), len(live_words.splitlines())) == (200, 4937)


@pytest.mark.parametrize(("content_type", "partitions"), [(MSGPACK, None), (JSON, 0)])
def test_shuffled_and_repeated_messages_give_the_same_results(
    service, genuine_call, model, dev, content_type, partitions
):
    """With no partition count, the client publishes to the router."""
    messages = build_messages(
        genuine_call.playback, f"shuffled-{partitions}", genuine_call.claim, dry_run=True
    )
    expected = index_by_id(send_messages(create_engine(model, dev, dev.enroll), messages))
    open_message, *shuffled_messages = messages
    shuffled_messages += random.Random(1).sample(shuffled_messages, 100)
    random.Random(2).shuffle(shuffled_messages)
    with service.create_client(content_type=content_type, partitions=partitions) as client:
        for message in shuffled_messages[:200]:
            client.send(message)
        session = client.follow(open_message)
        for message in shuffled_messages[200:]:
            client.send(message)
        assert index_by_id(session.results(30)) == expected


def test_results_reach_the_durable_queues_and_the_metrics(create_service, genuine_call):
    with (
        create_service(result_queues="decisions confidences") as service,
        service.create_client() as client,
    ):
        results = []
        (session,) = replay_calls(
            client, [genuine_call], 0, lambda _, result: results.append(result)
        )
        (message,) = service.drain_queue(service.names.qualify_name("decisions"))
        properties = message.properties
        assert RESULTS.decode(message.body) == session.decision
        assert (properties.message_id, properties.delivery_mode) == (session.decision.id, 2)
        confidences = [result for result in results if isinstance(result, Confidences)]
        queued = service.drain_queue(service.names.qualify_name("confidences"))
        assert [RESULTS.decode(message.body) for message in queued] == confidences
        with service.create_connection() as connection:
            assert connection.get_queue_status(service.names.qualify_name("alerts")) is None
        wait_until(lambda: service.get_metric("score_count") == 1)
        assert service.get_metric("decisions_total", outcome="accept") == 1
        assert service.get_metric("word_confidence_count") == sum(
            len(result.words) for result in confidences
        )
        assert service.get_metric("latency_seconds_count") > 0
        metrics_and_log = service.get_endpoint("/metrics").text + service.log_path.read_text()
        assert genuine_call.claim not in metrics_and_log
        assert session.id not in metrics_and_log


def test_sigterm_stops_every_process_and_an_open_call_resumes_after_a_restart(
    create_service, genuine_call
):
    service = create_service()
    with service, service.create_client() as client:
        session = client.follow(
            genuine_call.playback.create_open_message("interrupted", genuine_call.claim)
        )
        steps = genuine_call.playback.play(session)
        for _ in range(4):
            next(steps)
        wait_until(lambda: service.get_metric("open_sessions") >= 1)
        workers = service.get_worker_processes()
        assert service.stop() == 0
        assert not any(worker.is_running() for worker in workers)
        list(steps)
        service.start()
        list(session.results(60))
    assert (session.summary.outcome, session.summary.incomplete_streams) == ("accept", [])


def test_timeouts_apply_in_the_live_service(create_service, genuine_call):
    with create_service(idle_timeout=2) as service, service.create_client() as client:
        session = client.open(streams=["en"], claim=genuine_call.claim)
        list(session.results(30))
    assert session.decision.outcome == "timed_out"


def test_a_hung_worker_is_replaced(create_service):
    with create_service(hung_seconds=4) as service:
        service.get_worker_processes("router")[0].suspend()
        wait_until(lambda: service.get_metric("restarts_total", role="router") == 1)
        service.wait_until_ready()


def test_a_full_result_queue_delays_results_and_drops_none(service, genuine_call):
    bounded_queue = service.names.qualify_name("bounded")
    arguments = {"x-max-length": 1, "x-overflow": "reject-publish"}
    with service.create_connection() as connection, service.create_client() as client:
        binding = QueueBinding(
            bounded_queue, service.names.results_exchange, f"decision.*.{client.route}"
        )
        connection.declare(QueueDeclaration(bounded_queue, arguments), binding)
        sessions = [client.open(streams=["en"]) for _ in range(3)]
        for session in sessions:
            session.end()
        time.sleep(1)
        assert connection.count_messages(bounded_queue) == 1
        deliveries = connection.consume(bounded_queue, auto_ack=True)

        def get_message_ids():
            return {delivery.properties.message_id for delivery in deliveries}

        connection.wait_until(lambda: len(get_message_ids()) == 3)
        connection.delete_queue(bounded_queue)
    assert get_message_ids() == {f"{session.id}/decision" for session in sessions}


def test_the_partition_count_changes_only_when_nothing_can_be_lost(create_service, genuine_call):
    service = create_service()
    with service, service.create_client() as client:
        session = client.open(streams=["en"])
        wait_until(lambda: service.get_metric("open_sessions") == 1)
        assert "stop serve" in service.run_cli("repartition", 3, status=2).stderr
        service.stop()
        assert (
            "has 2 partitions, not 3"
            in service.run_cli("serve", "--partitions", 3, status=2).stderr
        )
        assert "still has calls" in service.run_cli("repartition", 3, status=2).stderr
        service.start()
        session.end()
        list(session.results(60))
    service.run_cli("repartition", 3)
    service.settings["partitions"] = 3
    with service, service.create_client() as client:
        sessions = replay_calls(client, [genuine_call] * 6, 0)
    assert {session.decision.outcome for session in sessions} == {"accept"}


def test_tail_prints_results_without_consuming_them(service, genuine_call):
    command = [*CLI_COMMAND, "tail", "--only", "decision", "--count", "1", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=build_environment(service.settings), **pipes) as tail:
        assert "waiting" in tail.stderr.readline()
        with service.create_client() as client:
            (session,) = replay_calls(client, [genuine_call], 0)
        assert json.loads(tail.communicate(timeout=30)[0])["id"] == session.decision.id
    queued = service.drain_queue(service.names.qualify_name("decisions"))
    assert session.decision.id in {message.properties.message_id for message in queued}
