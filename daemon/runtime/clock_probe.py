"""Probes: small messages that a consumer publishes to its own queue.

Any delivery tells a standby that it is the active consumer. When a consumer receives its own
probe, it has handled all input published before that probe. Only then does the partition's clock
advance, so a backlog or a broker outage never counts as a caller's silence.
"""

import secrets
from collections.abc import Callable

PROBE_CONTENT_TYPE = "application/x-phonoprint-probe"
_MAX_CLOCK_STEP_SECONDS = 1.5
_PROBE_TIMEOUT_SECONDS = 30.0


class ClockProbe:
    """Keeps one probe in flight, and measures the queue's lag and the partition's clock steps."""

    def __init__(self, publish_token: Callable[[bytes], None], clock: Callable[[], float]) -> None:
        self.lag_seconds = 0.0
        self._publish_token, self._clock = publish_token, clock
        self._pending_token: bytes | None = None
        self._sent_at = self._first_sent_at = self._last_reply_at = clock()

    def send_if_due(self, *, is_active: bool, can_publish: bool) -> None:
        """Update the lag, and publish a probe unless one is in flight. Call it every second.

        A consumer that is not active always publishes, because another receives its probes.
        """
        now = self._clock()
        if is_active and self._pending_token:
            self.lag_seconds = now - self._first_sent_at
            if now - self._sent_at < _PROBE_TIMEOUT_SECONDS:
                return
        else:
            self._first_sent_at = now
        if can_publish:
            self._pending_token, self._sent_at = secrets.token_bytes(8), now
            self._publish_token(self._pending_token)

    def handle_reply(self, token: bytes) -> float | None:
        """Return the seconds to advance the clock by, or None if `token` is not the pending one."""
        if token != self._pending_token:
            return None
        now = self._clock()
        step_seconds = min(now - self._last_reply_at, _MAX_CLOCK_STEP_SECONDS)
        self.lag_seconds, self._pending_token, self._last_reply_at = now - self._sent_at, None, now
        return step_seconds

    def discard_pending(self) -> None:
        """Stop waiting for the probe in flight, which the previous owner may have consumed."""
        self._pending_token = None
