import numpy as np
import pytest

from phonoprint.data.inventory import Inventory
from phonoprint.errors import BadInput
from phonoprint.evaluation.experiments import generate_splits, generate_trials
from phonoprint.evaluation.metrics import compute_equal_error_rate
from phonoprint.evaluation.speaker import (
    ScoredTrials,
    compute_cllr,
    compute_eer_interval,
    compute_min_dcf,
)
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerOptions, train_speaker_model
from phonoprint.workers.offline.evaluation import evaluate_speakers


def get_metric(output, name):
    return next(line for line in output.splitlines() if line.startswith(name)).split()[-1]


def test_costs_have_their_known_values():
    is_target = np.array([True, True, False, False])
    assert compute_cllr(is_target, np.zeros(4)) == pytest.approx(1)
    assert compute_cllr(is_target, np.log([3, 3, 1 / 3, 1 / 3])) == pytest.approx(np.log2(4 / 3))
    assert compute_min_dcf(is_target, np.array([3, 1, 2, 0])) == pytest.approx(0.5)


def test_the_eer_interval_is_wider_when_errors_cluster_in_a_few_speakers():
    rng = np.random.default_rng(0)
    claimed, actual = np.indices((20, 20)).reshape(2, -1).repeat(10, axis=1)
    is_target, widths = claimed == actual, []
    for is_error in (claimed < 2, np.arange(len(is_target)) % 10 == 0):
        scores = rng.normal(size=len(is_target)) + 9 * (is_target & ~is_error)
        trials = ScoredTrials(
            is_target,
            scores,
            decision=None,
            decision_seconds=None,
            claimed_speaker=claimed,
            actual_speaker=actual,
        )
        low, high = compute_eer_interval(trials)
        assert low <= compute_equal_error_rate(is_target, scores) <= high
        widths.append(high - low)
    clustered_width, uniform_width = widths
    assert clustered_width > 3 * uniform_width


def test_the_jackknife_separates_speakers_and_recordings(training_calls):
    tested_names = []
    for test_calls, background_calls in generate_splits(training_calls, 5):
        assert not {call.speaker for call in test_calls} & {
            call.speaker for call in background_calls
        }
        tested_names += [call.name for call in test_calls]
        for trial_set in generate_trials(test_calls):
            enrolled = [test_calls[i] for i in trial_set.enrollment_indices]
            tests = [test_calls[i] for i in trial_set.test_indices]
            assert not {call.recording for call in enrolled} & {call.recording for call in tests}
            assert {call.gender for call in tests} == {enrolled[0].gender}
    assert sorted(tested_names) == sorted(call.name for call in training_calls)
    with pytest.raises(BadInput, match="too few"):
        list(generate_splits(training_calls, 16))


def test_evaluate_prints_metrics_and_writes_a_report(
    run_cli, simulated_directory, model_file, tmp_path
):
    report_path = tmp_path / "report.html"
    output = run_cli(
        "evaluate", simulated_directory / "dev", "--model", model_file, "--report", report_path
    ).stdout
    assert (get_metric(output, "Genuine trials"), get_metric(output, "Impostor trials")) == (
        "36",
        "60",
    )
    assert get_metric(output, "Genuine accepted") == "100.00%"
    assert get_metric(output, "Impostors accepted") == get_metric(output, "EER") == "0.00%"
    for caption in ("DET curves", "Scores at the end of the call", "truncated to this duration"):
        assert caption in report_path.read_text()


def test_evaluate_names_the_missing_files(run_cli, model_file, tmp_path):
    process = run_cli("evaluate", tmp_path, "--model", model_file, status=2)
    assert "needs enroll and trials" in process.stderr


def test_experiments_compare_the_systems_of_the_paper(run_cli, simulated_directory):
    output = run_cli("experiments", simulated_directory / "train", "--splits", "2").stdout
    assert get_metric(output, "Genuine") == "60"  # four calls enroll, and two remain
    for system in ("SVM, TFIDF", "SVM, TFLLR", "Fused", "zh", "Trigram", "Bigram", "Default"):
        assert float(get_metric(output, system)) < 25


def test_real_speakers_are_verified_within_the_documented_error_rates(shared_directory):
    train, dev = (DataFolder(shared_directory / "corpus/calls" / name) for name in ("train", "dev"))
    inventory = Inventory.from_calls(train.calls.values())
    model = Model.from_components(
        inventory, train_speaker_model([train], inventory, SpeakerOptions())
    )
    conditions = evaluate_speakers(model, dev).conditions
    for name, max_eer, max_cllr in (("1 call", 0.056, 0.28), ("4 calls", 0.036, 0.17)):
        trials = conditions[name]
        is_target, score, decision = trials.is_target, trials.score, trials.decision
        assert compute_equal_error_rate(is_target, score) <= max_eer
        assert compute_cllr(is_target, score) <= max_cllr
        assert (decision[~is_target] == "accept").mean() <= 0.01
    assert (decision[is_target] == "accept").mean() >= 0.9
    assert ((decision == "accept") & (trials.decision_seconds <= 15))[is_target].mean() >= 0.5
