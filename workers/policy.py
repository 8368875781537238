"""The operator's settings for sessions."""

from typing import Annotated

from msgspec import Meta, Struct

from phonoprint.speaker.options import MAX_FALSE_ACCEPT_RATE, MIN_FALSE_ACCEPT_RATE

Duration = Annotated[float, Meta(gt=0, le=1e9)]
_FalseAcceptRate = Annotated[float, Meta(ge=MIN_FALSE_ACCEPT_RATE, le=MAX_FALSE_ACCEPT_RATE)]


class Policy(Struct, frozen=True, kw_only=True):
    """Thresholds, timeouts and limits. Durations are seconds on `StateMachine.clock_seconds`."""

    false_accept_rate: _FalseAcceptRate | None = None  # None selects the model's rate
    word_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.5
    change_alerts: bool = True
    word_timeout: Duration = 3.0
    stream_timeout: Duration = 10.0
    idle_timeout: Duration = 300.0
    remember_closed: Duration = 3600.0
    max_open_sessions: Annotated[int, Meta(ge=1)] = 40_000
    max_failed_attempts: Annotated[int, Meta(ge=1)] = 5
    attempt_window_seconds: Duration = 86_400.0
    lockout_seconds: Duration = 3600.0
