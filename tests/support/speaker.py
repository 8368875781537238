"""Runs a speaker model directly on phone arrays, without a session."""

import numpy as np

from phonoprint.data.speech_window import SpeechWindow


def enroll_phones(model, calls, person="someone", *, check_voices=True):
    """Return the voiceprint of a list of phone arrays."""
    windows = {f"call-{index}": SpeechWindow(phones) for index, phones in enumerate(calls)}
    return model.enroll_windows(windows, person, check_voices=check_voices)


def accumulate_phones(model, phones):
    """Return a new accumulator that contains `phones`."""
    accumulator = model.create_accumulator()
    accumulator.add_window(SpeechWindow(phones))
    return accumulator


def score_phones(model, phones, voiceprints):
    """Return the evidence scores of a whole call."""
    batch = model.stack_voiceprints(voiceprints)
    return accumulate_phones(model, phones).score_voiceprints(batch, include_recent=False)


def evaluate_final_scores(model, scores, false_accept_rate=None):
    """Return the test's results for scores at the end of a call."""
    test = model.create_sequential_test(false_accept_rate)
    return test.evaluate_scores(scores, np.ones(len(scores), bool))


def replace_fields(phones, **fields):
    """Return a copy of `phones` with new values in some fields."""
    phones = phones.copy()
    for name, values in fields.items():
        phones[name] = values
    return phones
