"""Loading, saving, retrying and fencing, against an SQLite store."""

from functools import partial
from unittest.mock import Mock

import pytest
from support.runtime import EchoHandler

from phonoprint.daemon.amqp.publisher import Output
from phonoprint.daemon.runtime.checkpointer import Checkpointer, has_stored_output
from phonoprint.errors import StoreError
from phonoprint.workers.state_machine import Header

# A partition header with two unconfirmed outputs, as written by release 0.1.0.
V1_STORED_HEADER = bytes.fromhex(
    "82a668656164657283a6666f726d617401a5636c6f636bcb4029000000000000a673657269616c07a66f7574626f"
    "78929ba26578a36b6579c40865766964656e6365b36170706c69636174696f6e2f6d73677061636bc0c0c0c3c3c3"
    "c39ba7726573756c7473a86465636973696f6ec4027b7db06170706c69636174696f6e2f6a736f6ea26964a36369"
    "6481a161a162c2c2c2c2"
)


class Owner:
    """A checkpointer that has loaded the partition, with the handler and outbox that it loaded."""

    def __init__(self, context):
        self.on_fenced, self.on_saved, on_loaded = Mock(), Mock(), Mock()
        self.checkpointer = Checkpointer(context, "queue", 0, self.on_fenced)
        self.checkpointer.load_partition(partial(EchoHandler, context), on_loaded)
        context.run_jobs()
        self.handler, self.outputs = on_loaded.call_args.args
        self.state_machine = self.handler.state_machine

    def save_bodies(self, *bodies, outputs=(), **options):
        for body in bodies:
            self.state_machine.receive_body(body)
        self.handler.flush()
        return self.checkpointer.save_checkpoint(
            self.handler, list(outputs), self.on_saved, **options
        )


@pytest.fixture
def owner(context):
    return Owner(context)


def test_the_next_owner_loads_the_rows_clock_and_outbox(context, owner):
    outputs = [Output("exchange", "key", b"unconfirmed")]
    owner.state_machine.advance_clock(3)
    assert owner.save_bodies(b"a", outputs=outputs)
    assert (owner.checkpointer.is_busy, owner.on_saved.call_count) == (True, 0)
    context.run_jobs()
    assert (owner.checkpointer.is_busy, owner.on_saved.call_count) == (False, 1)
    successor = Owner(context)
    assert (successor.state_machine.rows, successor.outputs) == ({"a": b"a"}, outputs)
    assert successor.state_machine.clock_seconds == 3


def test_a_header_written_by_the_first_release_loads(context):
    sessions = context.store.sessions
    epoch = sessions.acquire_partition("queue").epoch
    sessions.save_checkpoint("queue", epoch=epoch, header=V1_STORED_HEADER, sessions={})
    owner = Owner(context)
    assert has_stored_output(V1_STORED_HEADER)
    assert owner.state_machine.header == Header(clock=12.5, serial=7)
    assert owner.outputs == [
        Output(
            "ex", "key", b"evidence", is_batched=True, bypasses_barrier=True, is_deferrable=True
        ),
        Output("results", "decision", b"{}", "application/json", "id", "cid", {"a": "b"}, False),
    ]


def test_an_unchanged_partition_is_saved_only_to_clear_its_stored_outbox(context, owner):
    assert not owner.save_bodies()
    for outputs in ([Output("exchange", "key", b"unconfirmed")], []):
        assert owner.save_bodies(outputs=outputs)
        context.run_jobs()
    assert not owner.save_bodies()
    assert Owner(context).outputs == []


def test_a_partial_checkpoint_stores_only_nondeterministic_sessions(context, owner):
    owner.save_bodies(b"a", b"nondeterministic", nondeterministic_only=True)
    context.run_jobs()
    assert owner.checkpointer.is_due
    assert Owner(context).state_machine.rows.keys() == {"nondeterministic"}


def test_a_full_checkpoint_is_due_after_checkpoint_seconds(context, owner):
    owner.save_bodies()
    context.clock.advance(context.settings.checkpoint_seconds - 1)
    assert not owner.checkpointer.is_due
    context.clock.advance(1)
    assert owner.checkpointer.is_due


def test_a_previous_owner_is_fenced_and_stores_nothing(context, owner):
    Owner(context)
    owner.save_bodies(b"a")
    context.run_jobs()
    assert (owner.on_fenced.call_count, owner.on_saved.call_count) == (1, 0)
    assert Owner(context).state_machine.rows == {}


def test_a_failed_save_is_retried_and_logged_once(context, owner, caplog):
    owner.save_bodies(b"a")
    for _ in range(3):
        context.run_jobs(StoreError("disk full"))
        context.clock.advance(2)
        context.connection.fire_timers()
    assert (context.store_errors.health_error, caplog.text.count("disk full")) == ("disk full", 1)
    assert (owner.checkpointer.is_slow, owner.on_saved.call_count) == (True, 0)
    context.run_jobs()
    assert (context.store_errors.health_error, owner.on_saved.call_count) == ("", 1)
    assert Owner(context).state_machine.rows == {"a": b"a"}


def test_canceling_stops_the_retries_and_clears_the_error(context, owner, caplog):
    owner.save_bodies(b"a")
    context.run_jobs(ValueError("private text"))
    assert "ValueError at" in context.store_errors.health_error
    assert "private text" not in context.store_errors.health_error + caplog.text
    owner.checkpointer.cancel()
    context.connection.fire_timers()
    assert (context.jobs, context.store_errors.health_error) == ([], "")
