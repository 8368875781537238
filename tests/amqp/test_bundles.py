"""Bundling neither changes nor reorders a message."""

from collections import defaultdict

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.deliveries import create_delivery

from phonoprint.daemon.amqp.bundles import BUNDLE_CONTENT_TYPE, Bundler, unpack_bundle
from phonoprint.daemon.settings import Settings
from phonoprint.schemas.codec import JSON, MSGPACK, InvalidMessageError
from phonoprint.schemas.routing import compute_partition_index

BODY_SIZES = st.sampled_from([1, 1, 200, 3000, 20_000])


@given(st.lists(st.tuples(st.sampled_from("abcd"), BODY_SIZES, st.booleans()), max_size=120))
def test_each_partition_receives_its_messages_unchanged_and_in_order(messages):
    bundler = Bundler(Settings(partitions=2))
    expected, actual = defaultdict(list), defaultdict(list)
    for index, (session_id, size, is_json) in enumerate(messages):
        bundler.add(session_id, body := bytes([index]) * size, is_json)
        routing_key = str(compute_partition_index(session_id, 2))
        expected[routing_key].append((JSON if is_json else MSGPACK, body))
    for output in bundler.flush():
        delivery = create_delivery(output.body, output.build_properties().content_type)
        is_bundle = delivery.content_type == BUNDLE_CONTENT_TYPE
        for entry in unpack_bundle(delivery) if is_bundle else [delivery]:
            assert entry.properties.content_type == entry.content_type
            actual[output.routing_key].append((entry.content_type, entry.body))
    assert actual == expected
    assert bundler.flush() == []


def test_a_bundle_is_an_array_of_body_and_flag_pairs():
    bundler = Bundler(Settings(partitions=1))
    bundler.add("call", b"first", False)
    bundler.add("call", b"second", True)
    (output,) = bundler.flush()
    assert output.body == msgspec.msgpack.encode([(b"first", False), (b"second", True)])


def test_entries_inherit_the_origin_and_receive_time_of_their_bundle():
    body = msgspec.msgpack.encode([(b"first", False)])
    bundle = create_delivery(body, tag=7, exchange="partitions", routing_key="1", received_at=5.0)
    (entry,) = unpack_bundle(bundle)
    assert (entry.tag, entry.exchange, entry.routing_key) == (7, "partitions", "1")
    assert entry.received_at == 5.0


@pytest.mark.parametrize(
    "body", [b"\x93\x01", b"\x90", b"\x91" * 5000, msgspec.msgpack.encode([(b"", True, 1)])]
)
def test_a_malformed_bundle_is_rejected(body):
    with pytest.raises(InvalidMessageError):
        unpack_bundle(create_delivery(body))
