import logging

import numpy as np
import pytest
from support.speaker import (
    accumulate_phones,
    enroll_phones,
    evaluate_final_scores,
    replace_fields,
    score_phones,
)

from phonoprint.data.phone_array import select_ending_between
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import BadInput
from phonoprint.speaker import SpeakerOptions, decision
from phonoprint.speaker.decision import ACCEPT, REJECT, UNDECIDED
from phonoprint.speaker.training import fit_speaker_model, select_background
from phonoprint.speaker.trials import split_into_windows


def run_sequential_test(model, phones, voiceprints, false_accept_rate=None):
    """Return the results as [scoring point, voiceprint], and each voiceprint's first decision."""
    accumulator, batch = model.create_accumulator(), model.stack_voiceprints(voiceprints)
    test, results = model.create_sequential_test(false_accept_rate), []
    windows = list(split_into_windows(SpeechWindow(phones)))
    for count, window in enumerate(windows, 1):
        accumulator.add_window(window)
        scores = accumulator.score_voiceprints(batch, include_recent=count % 4 == 0)
        results.append(test.evaluate_scores(scores, np.full(len(scores), count == len(windows))))
    results = decision.TestResults._make(map(np.array, zip(*results, strict=True)))
    first_points = (results.decision != UNDECIDED).argmax(axis=0)
    return results, results.decision[first_points, range(len(voiceprints))]


def set_constant_durations(phones):
    starts = 10 * (np.arange(len(phones)) - phones["stream"].searchsorted(phones["stream"]))
    return replace_fields(phones, start=starts, end=starts + 10)


DEGRADATIONS = {
    "none": lambda phones: phones,
    "one language": lambda phones: phones[phones["stream"] == 2],
    "streams stop": lambda phones: phones[(phones["stream"] == 0) | (phones["end"] < 1000)],
    "no likelihoods": lambda phones: replace_fields(phones, log_likelihood=np.nan),
    "other likelihoods": lambda phones: replace_fields(phones, log_likelihood=5),
    "constant durations": set_constant_durations,
}


@pytest.mark.parametrize("method", ["best", "paper"])
@pytest.mark.parametrize("degradation", DEGRADATIONS)
@pytest.mark.parametrize("degrades_enrollment", [False, True])
def test_degraded_input_is_scored_and_impostors_are_not_accepted(
    train_model, callers, method, degradation, degrades_enrollment
):
    model, degrade = train_model(method), DEGRADATIONS[degradation]
    degrade_enrollment = degrade if degrades_enrollment else DEGRADATIONS["none"]
    voiceprints = [
        enroll_phones(model, map(degrade_enrollment, calls[:3]), check_voices=False)
        for calls in callers
    ]
    false_accepts = identified = true_accepts = 0
    for index, calls in enumerate(callers):
        for call in calls[3:]:
            results, decisions = run_sequential_test(model, degrade(call), voiceprints)
            assert np.isfinite([results.score, results.threshold]).all()
            true_accepts += decisions[index] == ACCEPT
            false_accepts += (np.delete(decisions, index) == ACCEPT).sum()
            identified += results.score[-1].argmax() == index
    # Of 180 impostor trials, which are correlated in groups of six, and of 36 genuine ones.
    assert false_accepts <= (1 if method == "best" else 3)
    assert identified >= (34 if method == "best" else 27)
    assert true_accepts >= (36 if method == "best" else 27) or degradation != "none"


@pytest.mark.parametrize("method", ["best", "paper", "llr-bigram"])
def test_silence_and_very_short_speech_get_no_decision(train_model, callers, method):
    model, call = train_model(method), callers[0][0]
    voiceprints = [enroll_phones(model, [call])]
    silence, non_speech = replace_fields(call, label=1), replace_fields(call, speech=False)
    for phones in (call[:0], silence, non_speech, call[:20]):
        results = evaluate_final_scores(model, score_phones(model, phones, voiceprints), 0.5)
        assert results.decision == [UNDECIDED]
        assert np.isfinite([results.score, results.threshold]).all()


@pytest.mark.parametrize("method", ["best", "paper"])
def test_a_call_is_accepted_exactly_when_its_score_reaches_the_threshold(
    train_model, callers, method
):
    model = train_model(method)
    voiceprints = [enroll_phones(model, calls[:1]) for calls in callers]
    results, _ = run_sequential_test(model, callers[1][5], voiceprints)
    assert np.array_equal(results.decision[1:] == ACCEPT, (results.score >= results.threshold)[1:])
    fuse = np.sum if method == "best" else np.mean
    assert fuse(results.stream_scores, axis=2) == pytest.approx(results.score)


def test_a_clear_caller_is_decided_early_and_a_lower_rate_raises_the_threshold(
    default_model, callers, voiceprints
):
    results, decisions = run_sequential_test(default_model, callers[3][6], voiceprints)
    assert decisions.tolist() == [REJECT, REJECT, REJECT, ACCEPT, REJECT, REJECT]
    assert results.decision[7].tolist() == decisions.tolist()
    strict, _ = run_sequential_test(default_model, callers[3][6], voiceprints, 1e-9)
    assert (strict.threshold >= results.threshold).all()
    assert (strict.threshold[0] > results.threshold[0]).all()


def test_a_threshold_offset_raises_the_threshold_and_infinity_prevents_an_accept(
    default_model, callers, voiceprints
):
    scores = score_phones(default_model, callers[0][5], voiceprints[:1] * 3)
    test = default_model.create_sequential_test()
    results = test.evaluate_scores(scores, np.ones(3, bool), np.array([0, 50, np.inf]))
    assert results.decision.tolist() == [ACCEPT, UNDECIDED, UNDECIDED]
    assert results.has_enough_speech.all()
    assert results.threshold[1] > results.score[1] > results.threshold[0] == results.threshold[2]


def test_a_change_of_speaker_is_detected(default_model, callers, voiceprints):
    genuine, impostor = callers[0][4], callers[2][4]
    results, _ = run_sequential_test(default_model, genuine, voiceprints[:1])
    assert not results.speaker_changed.any()
    first = select_ending_between(genuine, 0, 2000)
    second = replace_fields(impostor, start=impostor["start"] + 2000, end=impostor["end"] + 2000)
    call = select_ending_between(np.append(first, second), 0, 5000)
    results, decisions = run_sequential_test(default_model, call, voiceprints[:1])
    assert decisions == [ACCEPT]
    assert results.speaker_changed[8:].any() and not results.speaker_changed[:8].any()


def test_a_watchlist_matches_only_its_speakers(default_model, callers, voiceprints):
    watchlist, matches = default_model.stack_voiceprints(voiceprints[:4]), []
    for calls in callers:
        index, scores = accumulate_phones(default_model, calls[7]).find_best_match(watchlist)
        result = default_model.create_sequential_test().evaluate_watchlist_match(scores, 4)
        matches.append(index if result.is_match else None)
    assert matches == [0, 1, 2, 3, None, None]


def test_few_speakers_give_a_warning_and_a_conservative_threshold(
    training_calls, inventory, caplog
):
    with caplog.at_level(logging.WARNING):
        model = fit_speaker_model(training_calls[:36], inventory, SpeakerOptions())
    assert "threshold is extrapolated" in caplog.text
    assert model.calibration.compute_threshold(0.01) > 2.33  # the normal distribution's 99% point


def test_too_few_speakers_or_calls_are_refused(training_calls, inventory):
    with pytest.raises(BadInput, match="at least 6"):
        fit_speaker_model(training_calls[:30], inventory, SpeakerOptions())
    with pytest.raises(BadInput, match="two or more calls"):
        fit_speaker_model(training_calls[::6], inventory, SpeakerOptions())


def test_a_large_directory_gives_a_bounded_background_of_many_speakers(training_calls):
    calls = [
        training_calls[0]._replace(speaker=f"{speaker:03}", recording=f"{speaker:03}-{call // 10}")
        for speaker in range(500)
        for call in range(20)
    ]
    background = select_background(calls)
    assert (len(background), len({call.recording for call in background})) == (1200, 600)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "x"},
        {"weighting": "tfidf"},
        {"false_accept_rate": 1},
        {"false_accept_rate": np.nan},
    ],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(BadInput):
        SpeakerOptions(**options)


@pytest.mark.parametrize("method", ["best", "paper"])
def test_a_model_can_be_trained_on_degraded_input(training_calls, inventory, callers, method):
    def degrade(phones):
        english = phones[phones["stream"] == 1]
        return set_constant_durations(replace_fields(english, log_likelihood=np.nan))

    calls = [
        call._replace(window=SpeechWindow(degrade(call.window.phones))) for call in training_calls
    ]
    model = fit_speaker_model(calls, inventory, SpeakerOptions(method))
    voiceprints = [enroll_phones(model, map(degrade, calls[:3])) for calls in callers]
    for call in (degrade(callers[2][6]), callers[2][6]):
        results, _ = run_sequential_test(model, call, voiceprints)
        assert results.score[-1].argmax() == 2
        assert (np.delete(results.margin, 2, axis=1) < 0).all()
