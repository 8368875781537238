"""The states of a partition consumer, and the order of publishing, storing and acknowledging."""

from functools import partial

import pytest
from support.runtime import EchoHandler, FakePublisher

from phonoprint.daemon.amqp.bundles import BUNDLE_CONTENT_TYPE
from phonoprint.daemon.runtime.clock_probe import PROBE_CONTENT_TYPE
from phonoprint.daemon.runtime.partition_consumer import ConsumerState, PartitionConsumer
from phonoprint.daemon.store.history import TimedRecord
from phonoprint.errors import StoreError
from phonoprint.schemas.codec import encode_message
from phonoprint.workers.history import SessionAlert


class Partition:
    """A consumer with its fake subscription and publisher."""

    def __init__(self, context, **options):
        self._context, self.publisher = context, FakePublisher()
        self.consumer = PartitionConsumer(
            context, self.publisher, "echo", 0, partial(EchoHandler, context), **options
        )
        self.subscription = context.connection.subscriptions[self.consumer.queue]

    def run_iteration(self, *bodies, **delivery_options):
        for body in bodies:
            self.subscription.deliver(body, **delivery_options)
        self.consumer.consume_input()
        return self.consumer.process_output()

    def activate(self):
        """Load the partition in response to another consumer's probe, which has tag 1."""
        self.deliver_probe(b"unknown token")
        self._context.run_jobs()
        self.run_iteration()
        self.subscription.acknowledged_tags.clear()
        return self

    def deliver_probe(self, token):
        exchange = self._context.names.internal_exchange
        self.run_iteration(token, content_type=PROBE_CONTENT_TYPE, exchange=exchange)

    def start_checkpoint(self):
        self._context.clock.advance(self._context.settings.checkpoint_seconds)
        self.run_iteration()


@pytest.fixture
def partition(context):
    return Partition(context).activate()


def test_a_standby_loads_the_partition_only_after_a_delivery(context):
    partition = Partition(context)
    partition.run_iteration()
    assert (partition.consumer.state, context.jobs) == (ConsumerState.STANDBY, [])
    partition.run_iteration(b"a")
    assert (partition.consumer.state, partition.publisher.bodies) == (ConsumerState.LOADING, [])
    context.run_jobs()
    partition.run_iteration()
    assert (partition.consumer.state, partition.publisher.bodies) == (ConsumerState.ACTIVE, [b"a"])


def test_urgent_history_starts_a_checkpoint_at_a_limited_rate(context, partition, monkeypatch):
    def add_alert(session):
        records.append(TimedRecord(SessionAlert(session, session, None, "watchlist"), 0))
        partition.run_iteration(session.encode())
        context.run_jobs()

    def pop_records(_):
        return [records.pop() for _ in range(len(records))]

    records, list_events = [], context.store.history.list_session_events
    monkeypatch.setattr(EchoHandler, "has_urgent_history", property(lambda _: bool(records)))
    monkeypatch.setattr(EchoHandler, "pop_history_records", pop_records)
    add_alert("a")
    add_alert("b")
    assert (len(list_events("a")), len(list_events("b"))) == (1, 0)
    context.clock.advance(0.11)
    partition.run_iteration()
    context.run_jobs()
    assert (len(list_events("b")), partition.subscription.acknowledged_tags) == (1, [])


def test_input_is_acknowledged_only_after_a_checkpoint_that_covers_it(context, partition):
    partition.run_iteration(b"a")
    partition.start_checkpoint()
    partition.run_iteration(b"b")
    context.run_jobs(StoreError("disk full"))
    assert partition.publisher.bodies == [b"a", b"b"]
    assert partition.subscription.acknowledged_tags == []
    context.connection.fire_timers()
    context.run_jobs()
    assert partition.subscription.acknowledged_tags == [2]


def test_nondeterministic_output_is_published_only_after_it_is_stored(context, partition):
    partition.run_iteration(b"nondeterministic", b"a")
    partition.run_iteration(b"nondeterministic 2")
    assert partition.publisher.bodies == [b"a"]
    context.run_jobs()
    assert partition.publisher.bodies == [b"a", b"nondeterministic"]
    partition.run_iteration()
    context.run_jobs()
    assert partition.publisher.bodies == [b"a", b"nondeterministic", b"nondeterministic 2"]
    assert partition.subscription.acknowledged_tags == []  # session "a" is not stored yet


def test_a_successor_publishes_the_unconfirmed_output_again(context, partition):
    partition.run_iteration(b"a")
    partition.publisher.confirm_all()
    partition.run_iteration(b"b")
    partition.start_checkpoint()
    context.run_jobs()
    assert Partition(context).activate().publisher.bodies == [b"b"]


def test_a_fenced_consumer_closes_without_acknowledging_or_publishing(context, partition):
    Partition(context).activate()
    partition.run_iteration(b"nondeterministic")
    context.run_jobs()
    assert partition.consumer.state is ConsumerState.CLOSED
    assert not partition.subscription.is_consuming
    assert (partition.subscription.acknowledged_tags, partition.publisher.bodies) == ([], [])


def test_draining_stores_and_acknowledges_the_handled_input_and_takes_no_more(context, partition):
    partition.run_iteration(b"a")
    partition.consumer.drain()
    for _ in range(2):
        partition.run_iteration(b"late")
        assert partition.consumer.state is ConsumerState.DRAINING
        context.run_jobs()
        partition.publisher.confirm_all()
    partition.run_iteration()
    assert partition.consumer.state is ConsumerState.CLOSED
    assert (partition.subscription.acknowledged_tags, partition.publisher.bodies) == ([2], [b"a"])


def test_a_consumer_drained_while_loading_stays_closed(context):
    partition = Partition(context)
    partition.run_iteration(b"a")
    partition.consumer.drain()
    context.run_jobs()
    assert (partition.consumer.state, partition.consumer.handler) == (ConsumerState.CLOSED, None)


def test_only_the_pending_probe_advances_the_clock(context, partition):
    partition.consumer.run_periodic_tasks()
    (token,) = partition.publisher.bodies
    context.clock.advance(1)
    for probe_token, expected_seconds in ((b"unknown token", 0), (token, 1)):
        partition.deliver_probe(probe_token)
        assert partition.consumer.handler.state_machine.clock_seconds == expected_seconds


@pytest.mark.parametrize(
    ("body", "expected_reason"),
    [
        (b"invalid", "invalid body"),
        (b"input error", "failed: ValueError"),
        (b"encoding error", "failed: ValueError"),
    ],
)
def test_an_error_in_one_message_affects_no_other(
    context, partition, caplog, body, expected_reason
):
    partition.run_iteration(b"a", body, b"b")
    outputs = [sent.output for sent in partition.publisher.sent]
    (rejection,) = (output for output in outputs if output.exchange == context.names.rejects)
    assert [output.body for output in outputs if output is not rejection] == [b"a", b"b"]
    assert rejection.headers["reason"].startswith(expected_reason)
    assert "private text" not in caplog.text + rejection.headers["reason"]
    assert (("rejects", "echo"), 1) in context.metrics.pop_report("").counts


def test_a_flush_error_closes_the_consumer_without_a_checkpoint(context, partition, caplog):
    context.clock.advance(context.settings.checkpoint_seconds)
    partition.run_iteration(b"a", b"flush error")
    assert partition.consumer.state is ConsumerState.CLOSED
    assert (context.jobs, partition.subscription.acknowledged_tags) == ([], [])
    assert "ValueError at" in caplog.text
    assert "private text" not in caplog.text


def test_input_that_is_not_ready_stays_in_order_and_unacknowledged(context, partition):
    assert not partition.run_iteration(b"a", b"not ready", b"b")
    partition.start_checkpoint()
    context.run_jobs()
    assert (partition.publisher.bodies, partition.subscription.acknowledged_tags) == ([b"a"], [2])
    partition.consumer.handler.set_ready()
    partition.run_iteration()
    assert partition.publisher.bodies == [b"a", b"not ready", b"b"]


def test_output_has_the_receive_time_of_input_that_waited_for_the_store(context):
    partition = Partition(context)
    partition.run_iteration(b"nondeterministic", received_at=5.0)
    for _ in ("load", "checkpoint"):
        context.run_jobs()
        partition.run_iteration()
    partition.run_iteration(b"a", received_at=9.0)
    partition.consumer.request_flush(received_at=7.0)
    partition.run_iteration(b"b", received_at=10.0)
    assert [sent.received_at for sent in partition.publisher.sent] == [5.0, 9.0, 7.0]


def test_a_bundle_is_unpacked_for_a_handler_that_accepts_bundles(context, partition, monkeypatch):
    monkeypatch.setattr(EchoHandler, "accepts_bundles", True)
    bundle = encode_message([(b"a", False), (b"b", True)])
    partition.run_iteration(bundle, content_type=BUNDLE_CONTENT_TYPE)
    assert partition.publisher.bodies == [b"a", b"b"]
    assert context.metrics.pop_report("").counts == [(("messages", "echo"), 2)]


def test_a_full_outbox_pauses_input_until_the_broker_confirms(partition):
    assert partition.run_iteration(*[b"a"] * 6001)
    while partition.run_iteration():
        pass
    assert len(partition.subscription.inbox) == 1
    assert partition.consumer.health_error == "output is backed up"
    partition.publisher.confirm_all()
    partition.run_iteration()
    assert (partition.subscription.inbox, partition.consumer.health_error) == ([], "")


def test_an_inbox_overflow_leads_to_a_temporarily_reduced_prefetch(context):
    partition = Partition(context)
    partition.run_iteration(*[bytes(1 << 20)] * 33)
    assert partition.consumer.inbox_overflowed
    assert partition.consumer.state is ConsumerState.CLOSED
    successor = Partition(context, reduced_prefetch=True).activate()
    assert successor.subscription.prefetch_count < partition.subscription.prefetch_count
    context.clock.advance(61)
    successor.consumer.run_periodic_tasks()
    assert successor.consumer.state is ConsumerState.DRAINING
