"""Message encoding and validation, as msgpack or JSON according to the AMQP `content_type`."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from phonoprint.errors import BadInput
from phonoprint.schemas import limits
from phonoprint.schemas.messages import Input, Name
from phonoprint.schemas.results import Result

MSGPACK = "application/msgpack"
JSON = "application/json"
_MSGPACK_MEDIA_TYPES = (MSGPACK, "application/x-msgpack", "application/vnd.msgpack")


class InvalidMessageError(ValueError):
    """A message that cannot be processed. Its text is the reason given in the rejects queue."""


class ValidatedMessage[T](NamedTuple):
    """A valid message body, and the message that a receiver decodes from it."""

    body: bytes
    message: T


@lru_cache(maxsize=64)
def parse_content_type(content_type: object) -> str:
    """Return `MSGPACK` (the default) or `JSON`. Raise `InvalidMessageError` for any other type."""
    media_type = str(content_type or MSGPACK).partition(";")[0].strip().lower()
    if media_type in _MSGPACK_MEDIA_TYPES:
        return MSGPACK
    if media_type == JSON:
        return JSON
    raise InvalidMessageError(f"content_type is {media_type[:80]!r}, not {MSGPACK} or {JSON}")


class Codec[T]:
    """Decodes and validates messages of `message_type`, a struct or a tagged union of structs."""

    def __init__(self, message_type: Any, max_bytes: int = limits.MAX_MESSAGE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._decoders: dict[object, Any] = {
            MSGPACK: msgspec.msgpack.Decoder(message_type).decode,
            JSON: msgspec.json.Decoder(message_type).decode,
        }

    def decode(self, body: bytes, content_type: object = MSGPACK) -> T:
        """Return the message in `body`. Raise `InvalidMessageError` if it is not valid."""
        if len(body) > self._max_bytes:
            raise InvalidMessageError(
                f"the body has {len(body)} bytes; the limit is {self._max_bytes}"
            )
        decoders = self._decoders
        decode_body = decoders.get(content_type) or decoders[parse_content_type(content_type)]
        try:
            message: T = decode_body(body)
        except RecursionError:
            raise InvalidMessageError("the body is nested too deeply") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise InvalidMessageError(str(error)[:500]) from None
        return message

    def validate_message(self, message: object, content_type: str = MSGPACK) -> ValidatedMessage[T]:
        """Encode and decode `message`, because msgspec checks constraints only when it decodes.

        Raise `BadInput` if the service would reject the message.
        """
        try:
            body = encode_message(message, content_type)
            return ValidatedMessage(body, self.decode(body, content_type))
        except (InvalidMessageError, UnicodeError, OverflowError) as error:
            raise BadInput(str(error)) from None


def _convert_numpy_value(value: Any) -> object:
    """Convert a NumPy scalar or array to built-in types for the encoder."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidMessageError(f"a message cannot contain a {type(value).__name__}")


_JSON_ENCODER = msgspec.json.Encoder(enc_hook=_convert_numpy_value)
_MSGPACK_ENCODER = msgspec.msgpack.Encoder(enc_hook=_convert_numpy_value)


def encode_message(message: object, content_type: str = MSGPACK) -> bytes:
    """Return the body for `message`, without validating it. NumPy values are accepted."""
    return (_JSON_ENCODER if content_type == JSON else _MSGPACK_ENCODER).encode(message)


class _SessionField(msgspec.Struct, gc=False):
    session: Name


INPUTS: Codec[Input] = Codec(Input)
RESULTS: Codec[Result] = Codec(Result, max_bytes=64 * limits.MAX_MESSAGE_BYTES)
_SESSION_FIELDS: Codec[_SessionField] = Codec(_SessionField)


def decode_session_id(body: bytes, content_type: object) -> str:
    """Decode only the `session` field of an input message, which is all that routing needs."""
    return _SESSION_FIELDS.decode(body, content_type).session
