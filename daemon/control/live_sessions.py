"""Decides whether a live session may alter an existing voiceprint."""

from phonoprint.daemon.store import Store
from phonoprint.errors import EnrolmentRefused
from phonoprint.schemas.capture import CaptureReply

_UNTRUSTED_OUTCOMES = {
    "reject",
    "replay",
    "watchlist",
    "too_many_attempts",
    "identity_changed",
    "session_reused",
    "opted_out",
}


def validate_session(store: Store, captured: CaptureReply) -> None:
    """Raise `EnrolmentRefused` if the session was rejected, raised an alert or claimed an opt-out.

    The capture has what the phone worker knows, which may not be stored yet. The store adds what
    only the fusion worker knows.
    """
    causes = [f"raised the alert {kind}" for kind in captured.alerts]
    if captured.session_outcome in _UNTRUSTED_OUTCOMES:
        causes.append(f"has the outcome {captured.session_outcome}")
    for event in store.history.list_session_events(captured.session):
        if event.kind == "alert":
            causes.append(f"raised the alert {event.outcome}")
        elif event.outcome in _UNTRUSTED_OUTCOMES:
            causes.append(f"has the outcome {event.outcome}")
    claimed = store.speakers.get_speaker(captured.claim) if captured.claim else None
    if claimed and claimed.opted_out:
        causes.append("claims a speaker who has opted out")
    if causes:
        raise EnrolmentRefused("untrusted_session", f"session {captured.session} {causes[0]}")
