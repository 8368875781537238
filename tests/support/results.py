"""Builds minimal result messages."""

from phonoprint.schemas.results import Confidences, Decision, Summary

_SCORE_FIELDS = {
    "claim": None,
    "score": None,
    "threshold": None,
    "stream_scores": {},
    "speech_seconds": 0.0,
    "at": 0.0,
    "outcome": "no_identity_claimed",
}


def _build_common_fields(session_id, result_type):
    result_id = f"{session_id}/{result_type}"
    return {"id": result_id, "session": session_id, "correlation_id": None, "model": "model"}


def create_decision(session_id):
    return Decision(**_build_common_fields(session_id, "decision"), **_SCORE_FIELDS)


def create_summary(session_id, utterance_count=0):
    return Summary(
        **_build_common_fields(session_id, "summary"),
        **_SCORE_FIELDS,
        ending="hang_up",
        utterances=utterance_count,
        incomplete_streams=[],
        mismatched_streams=[],
    )


def create_confidences(session_id):
    fields = _build_common_fields(session_id, "confidences")
    return Confidences(**fields, utterance=0, start=0.0, end=1.0, words=[])
