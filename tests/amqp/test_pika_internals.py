"""The fast path decodes the same deliveries as pika's public path, from the same bytes."""

import random
import time
from contextlib import contextmanager
from unittest.mock import patch

import pika
import pytest
from pika import frame, spec
from pika.adapters.select_connection import IOLoop
from pika.channel import Channel

from phonoprint.daemon.amqp.pika_internals import (
    FastConnection,
    LazyDeliver,
    LazyProperties,
    enable_lazy_decoding,
)

CHANNEL_NUMBERS = (1, 2)
CONSUMER_TAG = "consumer"
BODY_FRAME_BYTES = 1000


def get_fields(value, reference):
    """Return the attributes of `value` that the pika object `reference` has."""
    return {name: getattr(value, name) for name in vars(reference)}


def generate_text(rng):
    return "".join(rng.choices("aZ/.é ", k=rng.randrange(40)))


def generate_method(rng, consumer_tag):
    return spec.Basic.Deliver(
        consumer_tag=consumer_tag,
        delivery_tag=rng.getrandbits(64),
        redelivered=rng.random() < 0.5,
        exchange=generate_text(rng),
        routing_key=generate_text(rng),
    )


def generate_properties(rng):
    fields = {
        "content_type": rng.choice(["", "application/json", "x" * 255]),
        "headers": {generate_text(rng): generate_text(rng)},
        "correlation_id": generate_text(rng),
        "timestamp": rng.getrandbits(40),
    }
    return pika.BasicProperties(
        **{name: value for name, value in fields.items() if rng.random() < 0.5}
    )


def generate_socket_reads(rng, delivery_count):
    """Return the bytes of deliveries on interleaved channels, split at arbitrary offsets."""
    frames_by_channel = {number: [] for number in CHANNEL_NUMBERS}
    for number, frames in frames_by_channel.items():
        for _ in range(delivery_count):
            body = rng.randbytes(rng.choice([0, 1, 200, BODY_FRAME_BYTES, 3500]))
            frames.append(frame.Method(number, generate_method(rng, CONSUMER_TAG)))
            frames.append(frame.Header(number, len(body), generate_properties(rng)))
            for offset in range(0, len(body), BODY_FRAME_BYTES):
                frames.append(frame.Body(number, body[offset : offset + BODY_FRAME_BYTES]))
    stream = bytearray()
    while pending := [frames for frames in frames_by_channel.values() if frames]:
        stream += rng.choice(pending).pop(0).marshal()
    reads = []
    while stream:
        reads.append(bytes(stream[: rng.choice([1, 7, 500, 20_000])]))
        del stream[: len(reads[-1])]
    return reads


@contextmanager
def open_without_socket(connection_class):
    """Yield a connection and its channels in the open state. Nothing is connected."""
    loop = IOLoop()
    connection = connection_class(custom_ioloop=loop, internal_connection_workflow=False)
    connection._set_connection_state(connection.CONNECTION_OPEN)
    for number in CHANNEL_NUMBERS:
        channel = connection._channels[number] = Channel(connection, number, None)
        channel._set_state(channel.OPEN)
    try:
        yield connection, connection._channels
    finally:
        loop.close()


def parse_with_public_path(reads):
    messages = {number: [] for number in CHANNEL_NUMBERS}
    with open_without_socket(pika.SelectConnection) as (connection, channels):
        for channel in channels.values():
            channel._consumers[CONSUMER_TAG] = lambda channel, *message: messages[
                channel.channel_number
            ].append(message)
        for data in reads:
            connection._on_data_available(data)
    return messages


def parse_with_fast_path(reads, is_lazy):
    inboxes = {number: [] for number in CHANNEL_NUMBERS}
    with (
        patch.dict(spec.methods),
        patch.dict(spec.props),
        open_without_socket(FastConnection) as (connection, channels),
    ):
        if is_lazy:
            enable_lazy_decoding()
        for number, channel in channels.items():
            connection.register_inbox(channel, inboxes[number])
        for data in reads:
            connection._on_data_available(data)
    return inboxes


@pytest.mark.parametrize("is_lazy", [False, True])
def test_the_fast_path_and_the_public_path_parse_the_same_bytes_equally(is_lazy):
    reads, started_at = generate_socket_reads(random.Random(0), delivery_count=100), time.time()
    expected, actual = parse_with_public_path(reads), parse_with_fast_path(reads, is_lazy)
    for number in CHANNEL_NUMBERS:
        assert len(expected[number]) == 100
        for delivery, message in zip(actual[number], expected[number], strict=True):
            method, properties, body = message
            assert (delivery.body, delivery.content_type) == (body, properties.content_type)
            assert delivery.tag == method.delivery_tag
            assert delivery.exchange == method.exchange
            assert delivery.routing_key == method.routing_key
            assert get_fields(delivery.properties, properties) == vars(properties)
            assert isinstance(delivery.properties, LazyProperties) == is_lazy
            assert started_at <= delivery.received_at <= time.time()


def test_lazy_fields_equal_the_fields_that_pika_encoded():
    rng = random.Random(0)
    for _ in range(200):
        method, lazy_method = generate_method(rng, generate_text(rng)), LazyDeliver()
        lazy_method.decode(frame.Method(1, method).marshal()[spec.FRAME_HEADER_SIZE : -1], 4)
        assert get_fields(lazy_method, method) == vars(method)

        properties, lazy_properties = generate_properties(rng), LazyProperties()
        lazy_properties.decode(b"".join(properties.encode()))
        assert get_fields(lazy_properties, properties) == vars(properties)
