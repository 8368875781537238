"""The order in which an outbox publishes, defers and releases output."""

import pytest

from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.runtime.outbox import Outbox


@pytest.fixture
def outbox(publisher):
    return Outbox(publisher)


def create_output(body, **flags):
    return Output("exchange", "key", body, **flags)


def test_output_is_published_at_once_and_retained_until_confirmed(outbox, publisher):
    outputs = [create_output(b"a"), create_output(b"b")]
    outbox.add_outputs(outputs)
    assert (publisher.bodies, outbox.list_unconfirmed()) == ([b"a", b"b"], outputs)
    publisher.confirm_all()
    assert outbox.list_unconfirmed() == []


def test_only_output_that_bypasses_the_barrier_precedes_deferred_output(outbox, publisher):
    deferred = create_output(b"b", requires_checkpoint=True, bypasses_barrier=True)
    outbox.add_outputs([create_output(b"a"), deferred])
    outbox.add_outputs([create_output(b"c"), create_output(b"d", bypasses_barrier=True)])
    assert publisher.bodies == [b"d"]
    assert len(outbox.list_unconfirmed()) == 4
    outbox.release_outputs(outbox.last_sequence_number)
    assert (publisher.bodies, outbox.has_deferred_output) == ([b"d", b"a", b"b", b"c"], False)


def test_a_checkpoint_releases_only_the_output_that_it_contains(outbox, publisher):
    outbox.add_outputs([create_output(b"a", requires_checkpoint=True)], received_at=5.0)
    stored_sequence_number = outbox.last_sequence_number
    outbox.add_outputs([create_output(b"b", requires_checkpoint=True)], received_at=6.0)
    outbox.release_outputs(stored_sequence_number)
    assert [(sent.output.body, sent.received_at) for sent in publisher.sent] == [(b"a", 5.0)]
    assert outbox.has_deferred_output


def test_restored_output_needs_no_further_checkpoint(outbox, publisher):
    outbox.restore_outputs([create_output(b"a", requires_checkpoint=True)])
    assert (publisher.bodies, outbox.has_deferred_output) == ([b"a"], False)


@pytest.mark.parametrize(("output_count", "byte_count"), [(5001, 1), (9, 1 << 20)])
def test_the_outbox_is_full_until_the_broker_confirms(outbox, publisher, output_count, byte_count):
    outbox.add_outputs([create_output(bytes(byte_count))] * output_count)
    assert outbox.is_full
    publisher.confirm_all()
    assert not outbox.is_full


def test_a_large_outbox_is_stored_only_if_output_is_deferred(outbox):
    outbox.add_outputs([create_output(bytes(9 << 20))])
    assert outbox.is_too_large_to_store
    outbox.add_outputs([create_output(b"a", requires_checkpoint=True)])
    assert not outbox.is_too_large_to_store
