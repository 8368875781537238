"""Pending requests to enroll a speaker from a session's recent speech."""

import numpy as np

from phonoprint.data.call import Call
from phonoprint.data.inventory import Inventory
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.codec import InvalidMessageError
from phonoprint.speaker.options import MIN_ENROLLMENT_SECONDS
from phonoprint.workers.phone.verifier import SpeakerVerifier
lazy from phonoprint.speaker.phonetic.features import compute_speech_seconds

_TARGET_SPEECH_SECONDS = 30.0
_MAX_REQUESTS = 8


class CaptureQueue:
    """Requests wait for 30 s of speech. At the close, the minimum to enroll is sufficient."""

    __slots__ = ("_session_id", "requests")

    def __init__(self, session_id: str, requests: list[bytes]) -> None:
        self._session_id, self.requests = session_id, requests

    def add_request(self, request: bytes) -> None:
        """Add a request unless it is pending. Raises `InvalidMessageError` if the queue is full."""
        if request not in self.requests:
            if len(self.requests) >= _MAX_REQUESTS:
                raise InvalidMessageError(f"the session has {_MAX_REQUESTS} pending enrollments")
            self.requests.append(request)

    def pop_replies(self, verifier: SpeakerVerifier, *, is_final: bool) -> list[CaptureReply]:
        """Reply to every request if there is enough speech or `is_final`; otherwise to none."""
        if not self.requests:
            return []
        speech, speaker_model, call = verifier.speech, verifier.model.speaker, None
        seconds = speaker_model and speaker_model.compute_speech_seconds(
            speech.select_recent_window()
        )
        seconds = seconds or _estimate_speech_seconds(speech.decode_recent_call())
        if seconds >= max(MIN_ENROLLMENT_SECONDS, 0 if is_final else _TARGET_SPEECH_SECONDS):
            call = speech.decode_recent_call().to_bytes()
        elif not is_final:
            return []
        requests, self.requests = self.requests, []
        claim = verifier.claims.current
        return [
            CaptureReply(
                session=self._session_id,
                request=request,
                outcome="captured" if call else "not_enough_speech",
                call=call,
                claim=claim and claim.name,
                session_outcome=verifier.decision.outcome if verifier.is_decided else None,
                alerts=[*verifier.decision.alert_kinds],
            )
            for request in requests
        ]


def _estimate_speech_seconds(call: Call) -> float:
    """Return the seconds of speech in a call that no speaker model can read."""
    inventory = Inventory.from_calls([call])
    durations = (
        [compute_speech_seconds(inventory.encode_call(call), inventory)] if call.streams else []
    )
    for stream in call.embeddings.values():  # windows may overlap
        advances = np.diff(stream.ends, prepend=stream.starts[0])
        durations.append(float(np.minimum(stream.speech_seconds, advances).sum()))
    return max(durations, default=0.0)
