"""The rules by which submitted speech creates, extends or replaces a voiceprint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phonoprint.daemon.control.voiceprints import decode_speech, load_voiceprints
from phonoprint.daemon.control.watchlist import WatchlistScreen
from phonoprint.daemon.store import Store
from phonoprint.daemon.store.speakers import Enrollment, Speaker
from phonoprint.data.call import Call, Phones
from phonoprint.data.embeddings import Embeddings
from phonoprint.errors import EnrolmentRefused
from phonoprint.model import Model
from phonoprint.schemas import control
from phonoprint.schemas.control import Mode, Portable, RecordedCall, Success
lazy from phonoprint.speaker import Voiceprint
lazy from phonoprint.speaker.enrollment import validate_speech_without_model


class EnrollmentPlan(NamedTuple):
    """The enrollment and voiceprint to save, and the outcome to report."""

    outcome: Success
    enrollment: Enrollment
    voiceprint: bytes | None  # None without a speaker model


def serialize_recorded_call(call: RecordedCall) -> bytes:
    """Convert a call from a request to its stored form, `Call.to_bytes()`."""
    streams = {
        name: Phones.from_labels(stream.labels, stream.starts, stream.ends, stream.log_likelihoods)
        for name, stream in call.streams.items()
    }
    segments = None if call.speech is None else np.array(call.speech, float).reshape(-1, 2)
    embeddings = {
        name: Embeddings.from_columns(
            stream.vectors, stream.starts, stream.ends, stream.speech_seconds
        )
        for name, stream in (call.embeddings or {}).items()
    }
    return Call(streams, segments, embeddings).to_bytes()


def validate_mode(mode: Mode, existing: Speaker | None) -> None:
    """Raise `EnrolmentRefused` if `mode` cannot apply new speech to the `existing` speaker."""
    if mode == "add" and existing is None:
        raise EnrolmentRefused("not_enrolled", "there is no voiceprint to add to")
    if mode == "new" and existing is not None:
        message = "there is a voiceprint from other calls; add to it or replace it"
        raise EnrolmentRefused("already_enrolled", message)


@dataclass(frozen=True)
class EnrollmentPlanner:
    """Applies the enrollment rules. With no `model`, only the amount of speech is checked.

    `override` skips the refusals that an operator can overrule.
    """

    store: Store
    model: Model | None
    watchlist_screen: WatchlistScreen
    override: bool

    def plan_enrollment(
        self, existing: Speaker | None, record: Portable, mode: Mode
    ) -> EnrollmentPlan | None:
        """Return what to save for `record`, or None if the store already contains its speech.

        Raises `EnrolmentRefused`, `BadInput` for corrupt speech, or `ConflictError`.
        """
        if not record.calls:
            raise EnrolmentRefused("not_enough_speech", "there are no calls")
        _validate_size(record.calls)
        stored = self.store.speakers.get_speech(existing.revision) if existing else {}
        person, speech = record.person or record.speaker, record.calls
        # Replacing the same speech with an override clears a model's refusal of it.
        is_forced = mode == "replace" and existing and (self.override or existing.person != person)
        if stored == speech and not is_forced:
            return None
        validate_mode(mode, existing)
        outcome: Success = "replaced" if existing else "enrolled"
        new_speech = speech
        if existing and mode == "add":
            new_speech = {name: data for name, data in speech.items() if stored.get(name) != data}
            if not new_speech:
                return None
            outcome, person, speech = "extended", existing.person, stored | new_speech
            _validate_size(speech)
            _validate_no_duplicates(stored, new_speech)
            self._validate_added_calls(existing, decode_speech(new_speech))
        calls = decode_speech(speech)
        check_voices = not self.override and outcome != "extended"  # added calls are checked above
        voiceprint = self._create_voiceprint(calls, person, check_voices=check_voices)
        if self.model and not (self.override or record.watchlist):
            new_calls = {call_id: calls[call_id] for call_id in new_speech}
            self.watchlist_screen.validate_calls(self.model, new_calls)
        enrollment = Enrollment(
            person=person,
            speech=speech,
            expires=existing.expires if existing and record.expires is None else record.expires,
            voices_checked=self.override or voiceprint is not None,
            keeps_history=outcome == "extended",
        )
        return EnrollmentPlan(outcome, enrollment, voiceprint)

    def _create_voiceprint(
        self, calls: Mapping[str, Call], person: str, *, check_voices: bool
    ) -> bytes | None:
        if self.model is None:
            validate_speech_without_model(calls)
            return None
        speaker_model = self.model.require_speaker()
        return speaker_model.enroll_speaker(calls, person, check_voices=check_voices).to_bytes()

    def _validate_added_calls(self, speaker: Speaker, calls: Mapping[str, Call]) -> None:
        """Check each added call separately, so that a genuine call cannot mask an impostor's."""
        voiceprint = self._load_voiceprint(speaker)
        for call_id, call in calls.items():
            # Enrolling the call alone refuses too little speech or an unknown phone set.
            self._create_voiceprint({call_id: call}, speaker.person, check_voices=not self.override)
            if self.model is None or voiceprint is None:
                continue
            if self.model.require_speaker().is_other_speaker(voiceprint, call):
                message = f"call {call_id} does not match the voiceprint"
                raise EnrolmentRefused("voice_mismatch", message)

    def _load_voiceprint(self, speaker: Speaker) -> Voiceprint | None:
        """Return the voiceprint that added calls must match. Only an override can do without."""
        cause = "there is no speaker model"
        if self.model:
            name, cause = speaker.name, "this model cannot use the stored speech"
            results = load_voiceprints(self.store, self.model, [name], watchlist=speaker.watchlist)
            if not isinstance(result := results[name], str):
                return result
            if result == "phone_set_mismatch":
                raise EnrolmentRefused(result, cause)
        if self.override:
            return None
        message = f"{cause}, so the voices cannot be compared; replace the voiceprint instead"
        raise EnrolmentRefused("voice_unverifiable", message)


def _validate_no_duplicates(stored: Mapping[str, bytes], added: Mapping[str, bytes]) -> None:
    for call_id, data in added.items():
        if call_id in stored or data in stored.values():
            raise EnrolmentRefused("duplicate_call", f"call {call_id} is already in the voiceprint")


def _validate_size(speech: Mapping[str, bytes]) -> None:
    error = EnrolmentRefused(
        "too_much_speech",
        f"a speaker may have {control.MAX_CALLS_PER_SPEAKER} calls, with "
        f"{control.MAX_PHONES_PER_SPEAKER} phones and {control.MAX_EMBEDDING_VALUES_PER_SPEAKER} "
        f"embedding values in {control.MAX_SPEECH_BYTES >> 20} MiB",
    )
    byte_count, phone_count, value_count = sum(map(len, speech.values())), 0, 0
    if len(speech) > control.MAX_CALLS_PER_SPEAKER or byte_count > control.MAX_SPEECH_BYTES:
        raise error
    for call in map(Call.from_bytes, speech.values()):
        phone_count += sum(map(len, call.streams.values()))
        value_count += sum(stream.vectors.size for stream in call.embeddings.values())
        if (
            phone_count > control.MAX_PHONES_PER_SPEAKER
            or value_count > control.MAX_EMBEDDING_VALUES_PER_SPEAKER
        ):
            raise error
