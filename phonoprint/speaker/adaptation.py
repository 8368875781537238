"""Fits a speaker model to a deployment's customers, and validates it on held-out ones."""

from collections.abc import Sequence
from contextlib import suppress

from phonoprint.data.inventory import Inventory
from phonoprint.errors import AdaptationError, EnrolmentRefused
from phonoprint.speaker.calibration_check import check_calibration
from phonoprint.speaker.customers import Customer, group_accounts, list_distinct_calls
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.model import SpeakerModel
from phonoprint.speaker.options import (
    MAX_ADAPTATION_CUSTOMERS,
    MIN_ADAPTATION_CUSTOMERS,
    SpeakerOptions,
)
from phonoprint.speaker.training import fit_speaker_model, has_enough_speech

_VALIDATION_STRIDE = 4  # every fourth customer is held out


def adapt_speaker_model(
    customers: Sequence[Customer], inventory: Inventory, options: SpeakerOptions
) -> SpeakerModel:
    """Fit and calibrate a model on the last `MAX_ADAPTATION_CUSTOMERS` of `customers`.

    Raises `AdaptationError` if they are too few, or if a model of three quarters of them fails
    the calibration check on the rest.
    """
    groups = group_accounts(customers[-MAX_ADAPTATION_CUSTOMERS:])
    encoded = ((group, _encode_calls(group, inventory, options)) for group in groups)
    usable = [(group, calls) for group, calls in encoded if calls]
    if len(usable) < MIN_ADAPTATION_CUSTOMERS:
        raise AdaptationError(
            f"adaptation needs {MIN_ADAPTATION_CUSTOMERS} customers with usable speech; there are "
            f"{len(usable)}, so enroll {MIN_ADAPTATION_CUSTOMERS - len(usable)} more"
        )

    def fit_model(indices: Sequence[int], *, is_trial_run: bool) -> SpeakerModel:
        selected = [usable[index] for index in indices]
        return fit_speaker_model(
            [call for _, calls in selected for call in calls],
            inventory,
            options,
            customer_names=[account.name for accounts, _ in selected for account in accounts],
            max_repeat_count=1 if is_trial_run else None,
        )

    indices = range(len(usable))
    candidate = fit_model([i for i in indices if i % _VALIDATION_STRIDE], is_trial_run=True)
    held_out = []
    for (account, *_), _ in usable[::_VALIDATION_STRIDE]:
        with suppress(EnrolmentRefused):
            voiceprint = candidate.enroll_speaker(account.calls, account.person, check_voices=False)
            held_out.append(account._replace(voiceprint=voiceprint))
    check = check_calibration(candidate, held_out, compares_features=False)
    if check.threshold_offset is None:
        raise AdaptationError(f"the adapted model fails on held-out customers: {check.reason}")
    return fit_model(indices, is_trial_run=False)


def _encode_calls(
    accounts: Sequence[Customer], inventory: Inventory, options: SpeakerOptions
) -> list[TrainingCall]:
    """Return one customer's usable calls. Enrollment calls count as one recording."""
    name = accounts[0].name
    windows = [inventory.encode_window(call) for call in list_distinct_calls(accounts)]
    if not options.uses_embeddings:
        windows = [window._replace(embeddings={}) for window in windows]
    return [
        TrainingCall(f"\0{name}\0{index:04}", name, name, "", window)
        for index, window in enumerate(windows)
        if has_enough_speech(window, inventory)
    ]
