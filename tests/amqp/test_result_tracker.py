"""`ResultTracker` with an injected clock and no broker."""

from itertools import permutations
from unittest.mock import Mock

import pytest
from support.results import create_confidences, create_decision, create_summary

from phonoprint.daemon.result_tracker import ResultTracker


@pytest.fixture
def clock():
    return Mock(return_value=0.0)


@pytest.fixture
def tracker(clock):
    return ResultTracker(session_timeout_seconds=10, clock=clock)


@pytest.mark.parametrize(
    "results",
    list(permutations([create_decision("a"), create_confidences("a"), create_summary("a", 1)])),
)
def test_a_session_finishes_on_its_last_result_in_any_order(tracker, results):
    session = tracker.open_session("a")
    for result in results:
        assert not session.is_finished
        assert tracker.add_result(result)
        assert not tracker.add_result(result)
    assert session.is_finished
    assert not tracker.is_open("a", session)
    assert tracker.take_all_results() == list(results)
    assert not tracker.has_unread_results


def test_a_result_is_taken_only_once(tracker):
    first, second = tracker.open_session("a"), tracker.open_session("b")
    tracker.add_result(create_decision("a"))
    tracker.add_result(create_decision("b"))
    assert tracker.take_next_result(first) == create_decision("a")
    assert tracker.take_all_results() == [create_decision("b")]
    assert tracker.take_next_result(second) is None


def test_taking_the_last_unread_result_releases_the_session(tracker):
    session = tracker.open_session("a")
    tracker.add_result(create_decision("a"))
    tracker.take_next_result(session)
    assert not tracker.has_unread_results


def test_an_unbuffered_tracker_retains_no_unread_results():
    tracker = ResultTracker(session_timeout_seconds=10, buffer_results=False)
    session = tracker.open_session("a")
    assert tracker.add_result(create_decision("a"))
    assert session.decision == create_decision("a")
    assert tracker.take_all_results() == []


def test_closing_discards_unread_and_later_results(tracker):
    session = tracker.open_session("a")
    tracker.add_result(create_decision("a"))
    tracker.close_session("a")
    tracker.close_session("a")
    assert not tracker.add_result(create_summary("a"))
    assert tracker.take_next_result(session) is None
    assert not tracker.has_unread_results


def test_only_sessions_without_recent_activity_or_results_are_evicted(tracker, clock):
    for session_id in ("sending", "receiving", "idle"):
        tracker.open_session(session_id)
    clock.return_value = 9.0
    tracker.record_activity("sending")
    tracker.record_activity("never opened")
    tracker.add_result(create_decision("receiving"))
    assert tracker.evict_idle_sessions() == []
    clock.return_value = 10.0
    assert tracker.evict_idle_sessions() == ["idle"]
    clock.return_value = 19.0
    assert tracker.evict_idle_sessions() == ["sending", "receiving"]
    assert not tracker.has_unread_results
