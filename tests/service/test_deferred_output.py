"""Deferred output blocks no other session, and is always published in bounded time."""

import sqlite3
import time
from contextlib import closing
from itertools import islice

from support.messages import find_trial
from support.service import wait_until

from phonoprint.schemas.results import Update
from phonoprint.workers.offline.playback import CallPlayback


def start_call(client, dev, session_id, step_count):
    """Open a genuine call, play `step_count` steps, and return it with the remaining steps."""
    trial = find_trial(dev, target=True)
    playback = CallPlayback(dev.calls[trial.call])
    # A dry run, because the same call is played repeatedly.
    session = client.follow(playback.create_open_message(session_id, trial.model, dry_run=True))
    remaining_steps = playback.play(session)
    list(islice(remaining_steps, step_count + 1))
    return session, remaining_steps


def test_an_update_is_published_although_no_input_follows_it(service, dev):
    with service.create_client() as client:
        for index in range(4):
            session, _ = start_call(client, dev, f"brief-{index}", 6)
            first_result = next(session.results(10))
            assert (type(first_result), first_result.at) == (Update, 2.5)


def test_a_new_call_that_waits_for_the_store_blocks_no_other_call(create_service, dev):
    with create_service(partitions=1) as service, service.create_client() as client:
        old_session, remaining_steps = start_call(client, dev, "old", 6)
        next(old_session.results(30))
        path = service.settings["store"].removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            new_session, _ = start_call(client, dev, "new", 1000)
            client.flush()
            wait_until(lambda: service.get_metric("messages_total", role="phones") > 300)
            list(remaining_steps)
            list(old_session.results(8))
            assert (old_session.decision.outcome, new_session.decision) == ("accept", None)
        list(new_session.results(30))
        assert new_session.summary.score == old_session.summary.score


def test_latency_includes_the_wait_for_the_store(create_service):
    with create_service(partitions=1) as service, service.create_client() as client:
        wait_until(lambda: service.get_assigned_queues("phones"))
        path = service.settings["store"].removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, timeout=10, isolation_level=None)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            session = client.open(streams=["en"])
            session.end()
            client.flush()
            wait_until(lambda: service.get_metric("messages_total", role="phones") == 2)
            time.sleep(2)
        list(session.results(30))
        wait_until(lambda: service.get_metric("latency_seconds_count"))
        assert service.get_metric("latency_seconds_sum") >= 2
