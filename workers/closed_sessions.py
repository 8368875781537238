"""The expiring cache of closed sessions, used to recognize late and duplicate messages."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from math import inf


class ClosedSessions[T]:
    """Entries by session id, ordered by close time.

    An entry is evicted `retention_seconds` after `get_close_time(entry)`, or earlier if it is the
    oldest of more than `capacity`. `on_evict` receives the id of each evicted session.
    """

    def __init__(
        self,
        entries: Mapping[str, T],
        *,
        get_close_time: Callable[[T], float],
        retention_seconds: float,
        on_evict: Callable[[str], None],
        capacity: float = inf,
    ) -> None:
        session_ids = sorted(entries, key=lambda session_id: get_close_time(entries[session_id]))
        self._entries = OrderedDict((session_id, entries[session_id]) for session_id in session_ids)
        self._get_close_time, self._on_evict = get_close_time, on_evict
        self._retention_seconds, self._capacity = retention_seconds, capacity

    def get(self, session_id: str) -> T | None:
        """Return a session's entry, or None."""
        return self._entries.get(session_id)

    def put(self, session_id: str, entry: T) -> None:
        """Add the newest entry, or replace an existing one without changing its position."""
        self._entries[session_id] = entry
        if len(self._entries) > self._capacity:
            self._evict_oldest()

    def discard(self, session_id: str) -> None:
        """Remove a session's entry, if there is one, without calling `on_evict`."""
        self._entries.pop(session_id, None)

    def evict_expired(self, now: float) -> None:
        """Evict the entries that closed at least `retention_seconds` before `now`."""
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if now - self._get_close_time(oldest) < self._retention_seconds:
                break
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        session_id, _ = self._entries.popitem(last=False)
        self._on_evict(session_id)
