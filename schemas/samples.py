"""Messages from phone workers to the monitor, which tests live calls against other accounts."""

from typing import Literal

from msgspec import Struct

from phonoprint.schemas.codec import Codec
from phonoprint.schemas.evidence import SessionContext
from phonoprint.schemas.results import Outcome


class CallSample(Struct, tag="sample", kw_only=True):
    """The last speech of a closed session that claimed an enrolled account."""

    version: Literal[1] = 1
    context: SessionContext
    claim: str
    outcome: Outcome
    is_failure: bool  # the attempt counts toward a lockout
    call: bytes  # see `Call.to_bytes`


CALL_SAMPLES: Codec[CallSample] = Codec(CallSample, max_bytes=16 << 20)
