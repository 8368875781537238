"""Executes control requests on the store, for the command line and the control worker."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from typing import get_args

import msgspec

from phonoprint.daemon.control.enrollment import (
    EnrollmentPlanner,
    serialize_recorded_call,
    validate_mode,
)
from phonoprint.daemon.control.live_sessions import validate_session
from phonoprint.daemon.control.watchlist import WatchlistScreen
from phonoprint.daemon.store import AuditRecord, Store
from phonoprint.daemon.store.history import is_locked
from phonoprint.daemon.store.speakers import ConflictError, Speaker, SpeakerChange
from phonoprint.errors import BadInput, EnrolmentRefused
from phonoprint.model import Model
from phonoprint.schemas import control
from phonoprint.schemas.capture import CaptureReply
from phonoprint.schemas.control import Portable, Reply, Request, SpeakerInfo

_MAX_AUDITED_CALL_IDS = 20
_SPEECH_DELETING_OUTCOMES = ("opt_out_recorded", "replaced")
_CAPTURE_FAILURE_MESSAGES = {
    "no_such_session": "no such session is open",
    "not_enough_speech": "the call ended before it had enough speech",
}


class CaptureRequiredError(Exception):
    """A live enrollment must be executed again with the captured speech of `session`."""

    def __init__(self, session: str) -> None:
        self.session = session


class RequestExecutor:
    """Executes requests, and enrolls with `model`, or by default with the store's active model."""

    def __init__(self, store: Store, model: Model | None = None) -> None:
        self._store, self._model, self._is_model_pinned = store, model, model is not None
        self._watchlist_screen = WatchlistScreen(store)

    def execute_request(
        self, request: Request, actor: str | None = None, captured: CaptureReply | None = None
    ) -> Reply:
        """Return the reply to `request`, which may be a refusal. The audit log names `actor`.

        Raises `StoreError`, and `CaptureRequiredError` for a live enrollment without `captured`.
        """
        while True:
            with suppress(ConflictError):
                if isinstance(request, control.Change):
                    attempt = _ChangeAttempt(self._store, self._create_planner, request, actor)
                    return attempt.execute_change(captured)
                return self._execute_query(request, actor)

    def _create_planner(self, override: bool) -> EnrollmentPlanner:
        version = None if self._is_model_pinned else self._store.models.get_active_version()
        if version and (self._model is None or self._model.version != version):
            self._model = self._store.models.load_model(version)
        model = self._model if self._model and self._model.speaker else None
        return EnrollmentPlanner(self._store, model, self._watchlist_screen, override)

    def _execute_query(
        self, request: control.List | control.Inspect | control.Export, actor: str | None
    ) -> Reply:
        speakers, watchlist = self._store.speakers, request.watchlist
        infos, record = [], None
        if isinstance(request, control.List):
            limit = control.SPEAKERS_PER_PAGE
            page = speakers.list_speakers(watchlist=watchlist, after=request.after, limit=limit)
            infos = [_describe_speaker(speaker) for speaker in page]
        elif (speaker := speakers.get_speaker(request.speaker, watchlist=watchlist)) is None:
            return Reply(id=request.id, ok=False, outcome="not_enrolled", message="no such name")
        elif isinstance(request, control.Inspect):
            infos = [_describe_speaker(speaker, call_ids=list(speaker.call_ids))]
        else:
            record = self._export_speaker(speaker, actor)
        return Reply(id=request.id, ok=True, outcome="found", speakers=infos, record=record)

    def _export_speaker(self, speaker: Speaker, actor: str | None) -> Portable:
        record = Portable(
            speaker=speaker.name,
            watchlist=speaker.watchlist,
            opted_out=speaker.opted_out,
            person=speaker.person or None,
            expires=speaker.expires,
            calls={} if speaker.opted_out else self._store.speakers.get_speech(speaker.revision),
        )
        detail = {"actor": actor, "watchlist": speaker.watchlist}
        self._store.audit.write_record(
            AuditRecord(kind="export", speaker=speaker.name, outcome="found", detail=detail)
        )
        return record


class _ChangeAttempt:
    """One optimistic attempt at a change, which `ConflictError` aborts.

    The audit record commits with the change, and supplies the reply if the request is repeated.
    """

    def __init__(
        self,
        store: Store,
        create_planner: Callable[[bool], EnrollmentPlanner],
        request: control.Change,
        actor: str | None,
    ) -> None:
        self._store, self._create_planner, self._request = store, create_planner, request
        subject = request.record if isinstance(request, control.Import) else request
        self._name, self._watchlist = subject.speaker, getattr(subject, "watchlist", False)
        self._record_id = f"request:{request.id}"
        self._detail: dict[str, object] = {
            "actor": actor,
            "watchlist": self._watchlist,
            "digest": hashlib.sha256(msgspec.msgpack.encode(request)).hexdigest()[:16],
        }
        self._override = bool(getattr(request, "override", False))
        if self._override:
            self._detail["override"] = True
        self._existing = store.speakers.get_speaker(self._name, watchlist=self._watchlist)

    def execute_change(self, captured: CaptureReply | None) -> Reply:
        """Apply the change unless its id is in the audit log, and reply from its audit record."""
        request, audit = self._request, self._store.audit
        if (record := audit.get_record(self._record_id)) is None:
            try:
                self._apply_change(captured)
            except (EnrolmentRefused, BadInput) as error:
                self._detail["message"] = str(error)
                self._record_outcome(getattr(error, "outcome", "invalid"))
            record = audit.get_record(self._record_id)
            assert record
        if isinstance(request, control.Delete) or record.outcome in _SPEECH_DELETING_OUTCOMES:
            self._store.database.truncate_wal()
        outcome, message = record.outcome, record.detail.get("message", "")
        if record.detail["digest"] != self._detail["digest"]:
            outcome, message = "id_reused", "a different request had this id"
        is_success = outcome in get_args(control.Success)
        fields = {"id": request.id, "ok": is_success, "outcome": outcome, "message": message}
        return msgspec.convert(fields, Reply)

    def _apply_change(self, captured: CaptureReply | None) -> None:
        request, speakers, existing = self._request, self._store.speakers, self._existing
        is_opted_out = existing is not None and existing.opted_out
        match request:
            case control.Enrol():
                calls = self._get_speech(request, captured)
                record = Portable(
                    speaker=self._name,
                    watchlist=self._watchlist,
                    expires=request.expires,
                    calls=calls,
                )
                self._enroll_speaker(record, request.mode)
            case control.Import(record=record) if not record.opted_out:
                self._enroll_speaker(record, request.mode)
            case control.Import() | control.OptOut() if not is_opted_out:
                speakers.save_opt_out(self._build_change("opt_out_recorded"))
            case control.OptIn() if is_opted_out:
                speakers.delete_speaker(self._build_change("opt_out_lifted"))
            case control.Delete() if existing is None:  # an expired row may remain
                self._detail["message"] = "no such name"
                speakers.delete_speaker(self._build_change("not_enrolled"))
            case control.Delete() if not is_opted_out:
                speakers.delete_speaker(self._build_change("deleted"))
            case control.Expire() | control.Unlock() if existing is None:
                raise EnrolmentRefused("not_enrolled", "no such name")
            case control.Expire():
                self._raise_if_opted_out()
                self._set_expiry(request.expires)
            case control.Unlock():
                self._raise_if_opted_out()
                speakers.unlock_account(self._build_change("unlocked"))
            case _:
                self._record_outcome("unchanged")

    def _get_speech(
        self, request: control.Enrol, captured: CaptureReply | None
    ) -> dict[str, bytes]:
        if request.session is None:
            return {name: serialize_recorded_call(call) for name, call in request.calls.items()}
        if captured is None:
            # Apply the checks that need no speech first, to avoid an unnecessary capture.
            self._raise_if_opted_out()
            validate_mode(request.mode, self._existing)
            raise CaptureRequiredError(request.session)
        if captured.call is None:
            message = _CAPTURE_FAILURE_MESSAGES.get(captured.outcome, "no speech was captured")
            raise EnrolmentRefused(captured.outcome, message)
        if request.mode != "new" and not (request.watchlist or self._override):
            self._raise_if_opted_out()
            validate_session(self._store, captured)
        return {request.session: captured.call}

    def _enroll_speaker(self, record: Portable, mode: control.Mode) -> None:
        self._raise_if_opted_out()
        if record.expires is not None and record.expires <= time.time():
            raise EnrolmentRefused("invalid", f"expires is in the past: {record.expires:.0f}")
        planner = self._create_planner(self._override)
        version = planner.model.version if planner.model else None
        self._detail |= {"model": version, "calls": list(record.calls)[:_MAX_AUDITED_CALL_IDS]}
        if plan := planner.plan_enrollment(self._existing, record, mode):
            change = self._build_change(plan.outcome)
            self._store.speakers.save_enrollment(
                change, plan.enrollment, model_version=version, voiceprint=plan.voiceprint
            )
        elif self._existing and record.expires not in (None, self._existing.expires):
            self._set_expiry(record.expires)
        else:
            self._record_outcome("unchanged")

    def _set_expiry(self, expires: float | None) -> None:
        self._detail["expires"] = expires
        self._store.speakers.set_expiry(self._build_change("expiry_set"), expires)

    def _raise_if_opted_out(self) -> None:
        if self._existing and self._existing.opted_out:
            raise EnrolmentRefused("opted_out", "the speaker has opted out")

    def _record_outcome(self, outcome: str) -> None:
        self._store.audit.write_record(self._build_change(outcome).audit_record)

    def _build_change(self, outcome: str) -> SpeakerChange:
        record = AuditRecord(
            id=self._record_id,
            kind=str(self._request.__struct_config__.tag),
            speaker=self._name,
            session=getattr(self._request, "session", None),
            outcome=outcome,
            detail=self._detail,
        )
        return SpeakerChange(
            name=self._name, watchlist=self._watchlist, expected=self._existing, audit_record=record
        )


def _describe_speaker(speaker: Speaker, call_ids: list[str] | None = None) -> SpeakerInfo:
    return SpeakerInfo(
        speaker=speaker.name,
        status="opted_out" if speaker.opted_out else "enrolled",
        calls=len(speaker.call_ids),
        created=speaker.created,
        updated=speaker.updated,
        expires=speaker.expires,
        call_ids=call_ids,
        locked_until=speaker.locked_until if is_locked(speaker.locked_until) else None,
    )
