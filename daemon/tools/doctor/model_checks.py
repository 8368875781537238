"""Checks the store, and the model that new calls would use."""

from phonoprint.daemon.calibration.status import load_status
from phonoprint.daemon.calibration.thresholds import run_enrollment_check
from phonoprint.daemon.settings import Settings
from phonoprint.daemon.store import Store
from phonoprint.daemon.tools.doctor.report import Report
from phonoprint.model import Model
from phonoprint.speaker.options import MIN_ADAPTATION_CUSTOMERS

_SPEAKER_MODEL_REMEDY = (
    f"to verify speakers, enroll {MIN_ADAPTATION_CUSTOMERS} or more customers, or train a model"
)


def check_store_and_model(settings: Settings, report: Report) -> Model | None:
    """Return the store's active model, or else the configured one, or None."""
    configured = active = None
    is_adapted = False
    has_speakers = True  # an unreachable store is reported only once
    if settings.model:
        with report.catch_errors("model", "give the file that phonoprint train wrote"):
            configured = Model.load(settings.model)
    remedy = "correct --store or PHONOPRINT_STORE; phonoprint enroll or serve creates a new store"
    with report.catch_errors("store", remedy), Store(settings.store, create=False) as store:
        version = store.models.get_active_version()
        has_speakers = bool(store.speakers.list_speakers(limit=1))
        is_adapted = version in store.models.get_adapted_models()
        active = store.models.load_model(version) if version else None
        report.add_success("store", f"reachable; the active model is {version or 'not set'}")
        if active and has_speakers:
            with report.catch_errors("calibration", "see docs/calibration.md"):
                _check_calibration(store, active, settings, report)
    may_differ = settings.rules or is_adapted
    if configured and active and configured.version != active.version and not may_differ:
        text = f"{settings.model} is {configured.version}, but calls use {active.version}"
        report.add_warning("model", text, "see phonoprint model list, and activate the correct one")
    if model := active or configured:
        with report.catch_errors("model", "train the model again, or raise false_accept_rate"):
            _check_model(model, settings, report, has_speakers)
    elif not settings.model:
        text = "there is none, so only words are scored, by built-in rules"
        report.add_warning("model", text, _SPEAKER_MODEL_REMEDY)
    return model


def _check_model(model: Model, settings: Settings, report: Report, has_speakers: bool) -> None:
    if model.speaker is None:
        text = f"{model.version} scores words but cannot verify speakers"
        report.add_warning("model", text, _SPEAKER_MODEL_REMEDY)
        return
    model.speaker.create_sequential_test(settings.false_accept_rate)  # validates the rate
    streams = ", ".join(model.inventory.streams)
    features = ", ".join(model.confidence.feature_names)
    text = f"{model.version} verifies speakers on {streams}, and words by {features}"
    report.add_success("model", text)
    if not has_speakers:
        remedy = "run phonoprint enroll with this store"
        report.add_warning("store", "no speaker is enrolled", remedy)


def _check_calibration(store: Store, model: Model, settings: Settings, report: Report) -> None:
    rate = settings.false_accept_rate
    status = load_status(store, model.version, rate, store.speakers.count_accounts())
    status = status._replace(enrollment=run_enrollment_check(store, model, rate))
    if status.threshold_offset is None:
        text = f"not calibrated, so nobody is accepted: {status.reason}"
        remedy = status.describe_remedy(auto_adapt=settings.auto_adapt)
        report.add_failure("calibration", text, remedy)
    else:
        text = f"calibrated on {status.enrollment.customer_count} customers: {status.reason}"
        report.add_success("calibration", text)
