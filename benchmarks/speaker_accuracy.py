"""Measures the default speaker method in conditions that `phonoprint evaluate` does not cover.

    python -m benchmarks.speaker_accuracy CALLS [--model MODEL] [EXPERIMENT...]

CALLS contains the data directories `train` and `dev`. The experiments are degraded, long, sizes,
watchlist, change, refusal and swapped; the default is all of them.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import numpy as np

from benchmarks.speaker_trials import (
    ERROR_COLUMNS,
    SCREENING_PERIOD,
    TestCall,
    Transform,
    TrialSet,
    enroll_phones,
    format_percent,
    trace_call,
)
from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FRAMES_PER_SECOND, PhoneArray, select_ending_between
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.evaluation.report import Table
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerModel, SpeakerOptions, VoiceprintBatch
from phonoprint.speaker.evidence import TrainingCall
from phonoprint.speaker.training import collect_training_calls, fit_speaker_model
from phonoprint.speaker.trials import split_into_windows

_FIRST_KNOWN_LABEL_ID = 2  # after the ids of unknown labels


def group_calls(calls: Iterable[TrainingCall], field_name: str) -> list[list[TrainingCall]]:
    """Group consecutive calls that have the same value of `field_name`."""
    return [list(group) for _, group in groupby(calls, attrgetter(field_name))]


def concatenate_calls(*calls: PhoneArray) -> PhoneArray:
    """Return one call in which each of `calls` starts where the previous one ends."""
    shifted_calls, end_frame = [], 0
    for call in calls:
        shifted_calls.append(phones := call.copy())
        phones["start"] += end_frame
        phones["end"] += end_frame
        end_frame = phones["end"].max()
    return select_ending_between(np.concatenate(shifted_calls), 0, end_frame)


def truncate_call(phones: PhoneArray, end_frame: int) -> PhoneArray:
    """Return the phones that end by `end_frame`."""
    return select_ending_between(phones, 0, end_frame)


def remove_likelihoods(phones: PhoneArray) -> PhoneArray:
    """Simulate recognizers that report no likelihoods."""
    phones = phones.copy()
    phones["log_likelihood"] = np.nan
    return phones


def set_constant_durations(phones: PhoneArray) -> PhoneArray:
    """Simulate recognizers that report no times: each phone lasts 100 ms."""
    phones = phones.copy()
    index_in_stream = np.arange(len(phones)) - phones["stream"].searchsorted(phones["stream"])
    phones["start"] = 10 * index_in_stream
    phones["end"] = phones["start"] + 10
    return phones


def measure_degraded_input(trials: TrialSet, inventory: Inventory) -> Table:
    """Measure errors with missing streams, wrong labels, and no likelihoods or times."""

    def permute_labels(phones: PhoneArray) -> PhoneArray:
        phones, mask = phones.copy(), phones["stream"] == 0
        permutation = np.roll(np.arange(_FIRST_KNOWN_LABEL_ID, len(inventory.labels[0])), 7)
        label_indices = phones["label"][mask].astype(int) - _FIRST_KNOWN_LABEL_ID
        phones["label"][mask] = permutation[label_indices]
        return phones

    first_stream, second_stream, *_ = inventory.streams
    transforms: dict[str, Transform] = {
        "Unmodified": lambda phones: phones,
        **{
            f"Only {stream}": lambda phones, index=index: phones[phones["stream"] == index]
            for stream, index in inventory.stream_indices.items()
        },
        f"{first_stream} is down": lambda phones: phones[phones["stream"] > 0],
        f"All but {first_stream} stop at 10 s": lambda phones: phones[
            (phones["stream"] == 0) | (phones["end"] <= 10 * FRAMES_PER_SECOND)
        ],
        f"{first_stream} has permuted labels": permute_labels,
        "No likelihoods": remove_likelihoods,
        "Constant durations": set_constant_durations,
    }
    rows = [
        [name, *trials.compute_error_rates(trials.iter_test_calls(transform)).to_cells()]
        for name, transform in transforms.items()
    ]
    for name in (f"Only {second_stream}", "No likelihoods", "Constant durations"):
        voiceprints = trials.enroll_speakers(transforms[name])
        rates = trials.compute_error_rates(trials.iter_test_calls(transforms[name]), voiceprints)
        rows.append([f"{name}, at enrollment too", *rates.to_cells()])
    return Table(["Test calls (%)", *ERROR_COLUMNS], rows)


def measure_long_calls(trials: TrialSet) -> Table:
    """Measure false accepts on concatenated calls, which give an impostor more scoring points."""
    rows = []
    for field_name in ("recording", "speaker"):
        test_calls = [
            TestCall(
                phones=concatenate_calls(*(call.window.phones for call in calls)),
                claims={
                    name: is_target
                    for call in calls
                    for name, is_target in trials.claims[call.name].items()
                },
            )
            for calls in group_calls(trials.calls.values(), field_name)
            if len(calls) > 2
        ]
        frames = np.median([call.phones["end"].max() for call in test_calls])
        name = f"A {field_name}'s calls, {frames / FRAMES_PER_SECOND / 60:.0f} minutes"
        rows.append([name, *trials.compute_error_rates(test_calls).impostors_accepted])
    return Table(["Joined calls (%)", "impostors e1", "impostors e4"], rows)


def measure_enrollment_sizes(trials: TrialSet) -> Table:
    """Measure false accepts with enrollments smaller and larger than any in the calibration."""
    model, speaker_calls = trials.model, group_calls(trials.calls.values(), "speaker")
    first_calls = [calls[0] for calls in speaker_calls]
    conditions = {
        "Half a call": [
            [truncate_call(call.window.phones, 30 * FRAMES_PER_SECOND)] for call in first_calls
        ],
        "All of a speaker's calls": [
            [call.window.phones for call in calls] for calls in speaker_calls
        ],
    }
    rows = []
    for name, enrollments in conditions.items():
        voiceprints = [enroll_phones(model, calls, "caller") for calls in enrollments]
        batch = model.stack_voiceprints(voiceprints)
        false_accepts = [
            is_accepted
            for call in trials.calls.values()
            for enrolled, is_accepted in zip(
                first_calls, trace_call(model, call.window.phones, batch).is_accepted, strict=True
            )
            if enrolled.gender == call.gender and enrolled.speaker != call.speaker
        ]
        rows.append([name, format_percent(false_accepts, 2)])
    return Table(["Enrolled on (%)", "impostors"], rows)


def screen_call(
    model: SpeakerModel, call: SpeechWindow, batches: Sequence[VoiceprintBatch], list_size: int
) -> list[set[int]]:
    """Return, for each watchlist of `batches`, the indices of the entries that raise an alert."""
    accumulator, test = model.create_accumulator(), model.create_sequential_test()
    windows, matches_by_list = list(split_into_windows(call)), [set() for _ in batches]
    for number, window in enumerate(windows, 1):
        accumulator.add_window(window)
        if number % SCREENING_PERIOD == 0 or number == len(windows):
            for batch, matches in zip(batches, matches_by_list, strict=True):
                entry_index, scores = accumulator.find_best_match(batch)
                if test.evaluate_watchlist_match(scores, list_size).is_match:
                    matches.add(entry_index)
    return matches_by_list


def measure_watchlist(trials: TrialSet) -> Table:
    """Measure random watchlists. A listed caller is tested on another recording than the entry."""
    model, rng, rows = trials.model, np.random.default_rng(0), []
    for call_count, list_size in ((1, 5), (1, 20), (4, 5), (4, 20)):
        names_by_speaker = defaultdict(list)
        for name, call_ids in trials.enrollments.items():
            if len(call_ids) == call_count:
                names_by_speaker[trials.calls[call_ids[0]].speaker].append(name)
        watchlists = [
            {
                speaker: rng.choice(names_by_speaker[speaker])
                for speaker in rng.choice(list(names_by_speaker), list_size, replace=False)
            }
            for _ in range(400 // list_size if list_size < 10 else 30)
        ]
        batches = [
            model.stack_voiceprints([trials.voiceprints[name] for name in watchlist.values()])
            for watchlist in watchlists
        ]
        detections, false_alerts = [], []
        for call in trials.calls.values():
            matches_by_list = screen_call(model, call.window, batches, list_size)
            for watchlist, matches in zip(watchlists, matches_by_list, strict=True):
                if call.speaker not in watchlist:
                    false_alerts.append(bool(matches))
                elif watchlist[call.speaker] in trials.claims[call.name]:
                    detections.append(list(watchlist).index(call.speaker) in matches)
        name = f"{list_size} entries of {call_count} calls"
        rows.append([name, format_percent(detections), format_percent(false_alerts, 2)])
    return Table(["Watchlist (%)", "detected", "false alerts"], rows)


def measure_speaker_change(trials: TrialSet) -> Table:
    """Splice a same-sex impostor in, 25 to 45 s into each genuine call that is accepted by then."""
    model, rng = trials.model, np.random.default_rng(0)
    detections, false_alerts = defaultdict(list), defaultdict(list)

    def find_alert_time(phones: PhoneArray, name: str, accept_deadline: float) -> float | None:
        """Return the seconds of the first alert or infinity; None if it is not accepted in time."""
        trace = trace_call(model, phones, model.stack_voiceprints([trials.voiceprints[name]]))
        index = trace.decision_index.item()
        if not trace.is_accepted.item() or trace.times[index] > accept_deadline:
            return None
        has_changed = trace.speaker_changed[index + 1 :].ravel()
        return float(trace.times[index + 1 :][has_changed].min(initial=np.inf))

    for name, call in trials.iter_genuine_trials():
        size, phones = len(trials.enrollments[name]), call.window.phones
        if (alert_time := find_alert_time(phones, name, np.inf)) is not None:
            false_alerts[size].append(alert_time < np.inf)
        impostor_calls = [
            other.window.phones
            for other in trials.calls.values()
            if other.gender == call.gender and other.speaker != call.speaker
        ]
        for index in rng.choice(len(impostor_calls), 3, replace=False):
            splice_frame = int(rng.integers(25 * FRAMES_PER_SECOND, 45 * FRAMES_PER_SECOND))
            splice_time = splice_frame / FRAMES_PER_SECOND
            spliced = concatenate_calls(truncate_call(phones, splice_frame), impostor_calls[index])
            if (alert_time := find_alert_time(spliced, name, splice_time)) is not None:
                detections[size].append(0 < alert_time - splice_time <= 30)
    rows = [
        [f"{size} calls", format_percent(detections[size]), format_percent(false_alerts[size])]
        for size in (1, 4)
    ]
    return Table(["Change of speaker (%)", "detected in 30 s", "false alerts"], rows)


def measure_refusal(trials: TrialSet, data: DataFolder) -> Table:
    """Measure how often a call that would extend a voiceprint is refused as another speaker's."""
    refusals = defaultdict(list)
    for call_id, claims in trials.claims.items():
        for index, (name, is_target) in enumerate(claims.items()):
            if is_target or index % 7 == 0:
                voiceprint = trials.voiceprints[name]
                is_refused = trials.model.is_other_speaker(voiceprint, data.calls[call_id])
                refusals[len(trials.enrollments[name]), is_target].append(is_refused)
    rows = [
        [
            f"{size} calls",
            *(format_percent(refusals[size, is_target]) for is_target in (False, True)),
        ]
        for size in (1, 4)
    ]
    return Table(["Extension refused (%)", "impostor", "genuine"], rows)


def measure_swapped_split(
    train_calls: Sequence[TrainingCall], dev_calls: Sequence[TrainingCall], inventory: Inventory
) -> Table:
    """Test on the `train` speakers who have several recordings, and train on all the others."""
    test_speakers = [
        calls
        for calls in group_calls(train_calls, "speaker")
        if calls[0].recording != calls[-1].recording
    ]
    test_calls = [call for calls in test_speakers for call in calls]
    test_ids = {call.name for call in test_calls}
    training_calls = [call for call in (*train_calls, *dev_calls) if call.name not in test_ids]
    enrollments = [[call] for call in test_calls]
    for calls in test_speakers:
        for recording in sorted({call.recording for call in calls}):
            if len(other_calls := [call for call in calls if call.recording != recording]) >= 4:
                enrollments.append(other_calls[:4])
    trial_list = [
        (str(index), call.name, call.speaker == enrolled_calls[0].speaker)
        for index, enrolled_calls in enumerate(enrollments)
        for call in test_calls
        if call.gender == enrolled_calls[0].gender
        and all(call.recording != enrolled.recording for enrolled in enrolled_calls)
    ]
    call_ids = {
        str(index): [call.name for call in calls] for index, calls in enumerate(enrollments)
    }
    model = fit_speaker_model(training_calls, inventory, SpeakerOptions())
    trials, rows = TrialSet(model, test_calls, call_ids, trial_list), []
    for name, end_frame in (("10 s", 1000), ("30 s", 3000), ("whole", 2**30)):
        truncated_calls = trials.iter_test_calls(partial(truncate_call, end_frame=end_frame))
        rows.append([name, *trials.compute_error_rates(truncated_calls).to_cells()])
    return Table([f"{len(test_speakers)} other speakers (%)", *ERROR_COLUMNS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", type=Path)
    parser.add_argument("experiments", nargs="*")
    parser.add_argument("--model", type=Path, help="a model of CALLS/train, to skip training")
    arguments = parser.parse_intermixed_args()
    train, dev = DataFolder(arguments.calls / "train"), DataFolder(arguments.calls / "dev")
    if arguments.model:
        stored_model = Model.load(arguments.model)
        inventory, model = stored_model.inventory, stored_model.require_speaker()
    else:
        inventory = Inventory.from_calls(train.calls.values())
        train_calls = collect_training_calls([train], inventory)
        model = fit_speaker_model(train_calls, inventory, SpeakerOptions())
    dev_calls = collect_training_calls([dev], inventory)
    trials = TrialSet(model, dev_calls, dev.enroll, dev.trials)
    experiments = {
        "degraded": lambda: measure_degraded_input(trials, inventory),
        "long": lambda: measure_long_calls(trials),
        "sizes": lambda: measure_enrollment_sizes(trials),
        "watchlist": lambda: measure_watchlist(trials),
        "change": lambda: measure_speaker_change(trials),
        "refusal": lambda: measure_refusal(trials, dev),
        "swapped": lambda: measure_swapped_split(
            collect_training_calls([train], inventory), dev_calls, inventory
        ),
    }
    for name in arguments.experiments or experiments:
        print(*experiments[name]().format_lines(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
