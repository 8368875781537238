"""Every use of pika's private names and global tables. pyproject.toml pins pika for this file.

`FastConnection` with lazy decoding parses a delivery in about half the CPU time of pika's public
path. tests/amqp/test_pika_internals.py compares the two on the same bytes.
"""

import time
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar

import pika
from pika import spec
from pika.frame import Body, Header, Method

from phonoprint.daemon.amqp.delivery import Delivery

_DELIVER_INDEX = spec.Basic.Deliver.INDEX
_METHOD_ID_BYTES = 4


class AbortedError(Exception):
    """The close reason of a connection that `FastConnection.abort` terminated."""


class FastConnection(pika.SelectConnection):
    """Appends the deliveries of registered channels directly to their inboxes.

    pika's own dispatch searches its callback and consumer registries for every frame.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._inboxes: dict[int, tuple[Any, list[Delivery]]] = {}  # with the channel's assembler
        self._received_at = 0.0
        super().__init__(*arguments, **options)

    def register_inbox(self, channel: Any, inbox: list[Delivery]) -> None:
        """Append the deliveries of `channel` to `inbox` instead of calling its consumer."""
        self._inboxes[channel.channel_number] = channel._content_assembler, inbox

    def close_consumer_channel(self, channel: Any) -> None:
        """Close `channel` without cancelling its consumer first.

        After a cancel, the next consumer would receive newer messages before the requeued ones.
        """
        self._inboxes.pop(channel.channel_number, None)
        channel._consumers.clear()
        channel.close()

    def abort(self) -> None:
        """Close the socket immediately, with `AbortedError` as the reason.

        pika's `close` waits for the broker and cancels consumers, which reorders their messages.
        """
        if not self.is_closed and not isinstance(self._error, AbortedError):
            self._terminate_stream(AbortedError())

    def _on_data_available(self, data_in: bytes) -> None:
        self._received_at = time.time()
        super()._on_data_available(data_in)

    def _process_frame(self, frame: Any) -> None:
        frame_type = type(frame)
        if (
            frame_type is Body
            or frame_type is Header
            or (frame_type is Method and frame.method.INDEX == _DELIVER_INDEX)
        ) and (registration := self._inboxes.get(frame.channel_number)):
            assembler, inbox = registration
            if frame_type is Method:
                assembler._method_frame = frame
            elif message := (
                assembler._handle_body_frame(frame)
                if frame_type is Body
                else assembler.process(frame)
            ):
                method_frame, header_frame, body = message
                method, properties = method_frame.method, header_frame.properties
                inbox.append(
                    Delivery(body, properties.content_type, self._received_at, method, properties)
                )
        else:
            super()._process_frame(frame)


class _LazyFields:
    """Replaces a pika class, and decodes the bytes with it when a field is first read."""

    __slots__ = ("_decoded", "_encoded")
    _pika_class: ClassVar[Any]
    _offset: ClassVar[int] = 0
    _decoded: Any
    _encoded: bytes

    def __init_subclass__(cls) -> None:
        # One property for each field: `__getattr__` would slow down every attribute lookup.
        for name in vars(cls._pika_class()).keys() - set(cls.__slots__):
            setattr(cls, name, property(attrgetter(f"_fields.{name}")))

    @property
    def _fields(self) -> Any:
        if self._decoded is None:
            try:
                self._decoded = self._pika_class().decode(self._encoded, self._offset)
            except Exception:
                self._decoded = self._pika_class()
        return self._decoded


class LazyDeliver(_LazyFields):
    """A lazy `Basic.Deliver`. A loop iteration usually reads only its last delivery's tag."""

    __slots__ = ()
    _pika_class, _offset = spec.Basic.Deliver, _METHOD_ID_BYTES
    INDEX, NAME = _pika_class.INDEX, _pika_class.NAME

    def decode(self, encoded: bytes, _offset: int) -> None:
        """Store the method frame's payload."""
        self._encoded, self._decoded = encoded, None


class LazyProperties(_LazyFields):
    """A lazy `BasicProperties`. If decoding fails, all fields but `content_type` read as None.

    pika discards a delivery with deeply nested headers, and closes the connection on a field that
    it cannot decode. With this class, such a message is processed.
    """

    __slots__ = ("content_type",)
    _pika_class = spec.BasicProperties

    def decode(self, encoded: bytes) -> None:
        """Store the encoded properties, and decode only the content type."""
        self._encoded, self._decoded = encoded, None
        # The content type has the first flag bit, so its length and text follow the 2 flag bytes.
        self.content_type = _decode_text(encoded[3 : 3 + encoded[2]]) if encoded[0] & 0x80 else None


@lru_cache(maxsize=64)
def _decode_text(encoded: bytes) -> str:
    return encoded.decode("latin-1")


def enable_lazy_decoding() -> None:
    """Install the lazy classes in pika's global tables.

    This affects every pika connection in the process, so library code must not call it.
    """
    method_classes: dict[int, Any] = spec.methods
    property_classes: dict[int, Any] = spec.props
    method_classes[_DELIVER_INDEX] = LazyDeliver
    property_classes[spec.BasicProperties.INDEX] = LazyProperties
