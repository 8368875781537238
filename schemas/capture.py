"""Messages between the control worker and a phone worker, for enrollment from a live call.

Both use the internal exchange, and are ignored when they arrive through any other.
"""

from typing import Literal

from msgspec import Struct

from phonoprint.schemas.codec import Codec
from phonoprint.schemas.results import AlertKind, Outcome

CAPTURE_CONTENT_TYPE = "application/x-phonoprint-capture"


class CaptureRequest(Struct, tag="capture", kw_only=True):
    """Requests a session's recent speech, as soon as there is enough to enroll."""

    version: Literal[1] = 1
    session: str
    request: bytes  # opaque to the phone worker, which copies it to the reply


class CaptureReply(Struct, tag="captured", kw_only=True):
    """The speech for a `CaptureRequest`, or the reason why there is none."""

    version: Literal[1] = 1
    session: str
    request: bytes
    outcome: Literal["captured", "not_enough_speech", "no_such_session"]
    call: bytes | None = None  # see `Call.to_bytes`
    claim: str | None = None
    session_outcome: Outcome | None = None  # None while the claim is undecided
    alerts: list[AlertKind] = []


CAPTURE_REQUESTS: Codec[CaptureRequest] = Codec(CaptureRequest)
CAPTURE_REPLIES: Codec[CaptureReply] = Codec(CaptureReply, max_bytes=16 << 20)
