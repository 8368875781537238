"""Blocking polling with a timeout."""

import time
from collections.abc import Callable


def poll_until[T](
    get_value: Callable[[], T], timeout_seconds: float, interval_seconds: float = 0.05
) -> T:
    """Return the first truthy result of `get_value`, or its last result at the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := get_value()) and time.monotonic() < deadline:
        time.sleep(interval_seconds)
    return value
