"""CPU time of the speaker library: enrollment, a scoring point, and watchlist screening."""

import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

from benchmarks.environment import Row, get_environment
from benchmarks.speaker_trials import SCREENING_PERIOD
from phonoprint.data.inventory import Inventory
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker import SpeakerAccumulator, SpeakerModel, Voiceprint
from phonoprint.speaker.phonetic.model import PhoneticModel
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.training import collect_training_calls, select_background
from phonoprint.speaker.trials import split_into_windows

_OPEN_CALL_COUNT, _SCORING_POINT_COUNT = 500, 20

Enrollment = dict[str, SpeechWindow]  # by call id


def measure_speaker(shared_directory: Path) -> Iterator[Row]:
    """Yield the measurements for the default model on the corpus."""
    model = Model.load(get_environment(shared_directory).model_file)  # with no enrollment yet
    return measure_model(model, shared_directory / "corpus/calls")


def measure_model(stored_model: Model, calls_directory: Path) -> Iterator[Row]:
    """Yield the measurements for a model trained on `calls_directory`/train."""
    model, inventory = stored_model.require_speaker(), stored_model.inventory
    dev, train = DataFolder(calls_directory / "dev"), DataFolder(calls_directory / "train")
    calls = {call.name: call.window for call in collect_training_calls([dev], inventory)}
    enrollments = [
        {call_id: calls[call_id] for call_id in call_ids}
        for call_ids in dev.enroll.values()
        if len(call_ids) == 4
    ]
    yield from _measure_enrollment(model, inventory, train, enrollments)
    voiceprints = [model.enroll_windows(enrollment, "caller") for enrollment in enrollments]
    yield from _measure_scoring(model, list(calls.values()), voiceprints)


def _measure_enrollment(
    model: SpeakerModel, inventory: Inventory, train: DataFolder, enrollments: list[Enrollment]
) -> Iterator[Row]:
    def measure_milliseconds(model: SpeakerModel, enrollments: list[Enrollment]) -> float:
        return 1e3 * _measure_mean(lambda calls: model.enroll_windows(calls, "caller"), enrollments)

    first_cost = measure_milliseconds(model, enrollments[:1])
    default_cost = measure_milliseconds(model, enrollments)
    measurement = f"{default_cost:.0f} ms; a process's first {first_cost / 1e3:.1f} s"
    yield "Enrollment, 4 calls", measurement, "under 100 ms"

    training_calls = collect_training_calls([train], inventory)
    cost = 1e3 * _measure_mean(
        lambda call: model.enroll_windows(enrollments[0], call.speaker), training_calls[::40]
    )
    yield "The same for a speaker who is in the background", f"{cost:.0f} ms", "under 100 ms"

    background = select_background(
        [
            call._replace(speaker=f"{copy_index}/{call.speaker}")
            for copy_index in range(10)
            for call in training_calls
        ]
    )
    evidence_model = PhoneticModel.fit(background, inventory, model.options)
    large_model = SpeakerModel(
        inventory, model.options, evidence_model, model.calibration, SharedAudio(inventory), ()
    )
    cost = measure_milliseconds(large_model, enrollments)
    measurement = (
        f"{cost:.0f} ms: {cost / default_cost:.1f}x, with {len(background):,} background calls"
    )
    yield "Enrollment with 10x the training calls", measurement, "10x or less"


def _measure_scoring(
    model: SpeakerModel, calls: list[SpeechWindow], voiceprints: list[Voiceprint]
) -> Iterator[Row]:
    long_calls = [
        windows
        for call in calls
        if len(windows := list(split_into_windows(call))) >= _SCORING_POINT_COUNT
    ]
    open_calls = list(islice(cycle(long_calls), _OPEN_CALL_COUNT))
    warm_up = model.create_accumulator()
    warm_up.score_voiceprints(model.stack_voiceprints(voiceprints[:1]), include_recent=False)
    warm_up.to_bytes()
    tracemalloc.start()
    accumulators = [model.create_accumulator() for _ in open_calls]
    batches = [
        model.stack_voiceprints([model.load_voiceprint(voiceprints[0].to_bytes())])
        for _ in open_calls
    ]
    traced_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    start_time = time.process_time()
    for index in range(_SCORING_POINT_COUNT):
        include_recent = (index + 1) % SCREENING_PERIOD == 0
        for accumulator, windows, batch in zip(accumulators, open_calls, batches, strict=True):
            accumulator.add_window(windows[index])
            accumulator.score_voiceprints(batch, include_recent=include_recent)
    cost = 1e6 * (time.process_time() - start_time) / _SCORING_POINT_COUNT / _OPEN_CALL_COUNT
    yield f"A scoring point of one of {_OPEN_CALL_COUNT} calls", f"{cost:.0f} µs", ""

    cost = 1e6 * _measure_mean(SpeakerAccumulator.to_bytes, accumulators)
    measurement = (
        f"{traced_bytes / _OPEN_CALL_COUNT / 1e3:.0f} KB; "
        f"serialized as {len(accumulators[0].to_bytes()) / 1e3:.0f} KB in {cost:.0f} µs"
    )
    yield "A call's counts and voiceprint", measurement, ""
    for size in (20, 1000):
        watchlists = [model.stack_voiceprints(list(islice(cycle(voiceprints), size)))]
        cost = 1e3 * _measure_mean(
            SpeakerAccumulator.find_best_match, accumulators, watchlists * len(accumulators)
        )
        yield f"Screening against {size:,} entries, each 10 s of a call", f"{cost:.2f} ms", ""


def _measure_mean(action: Callable[..., object], *columns: Sequence[object]) -> float:
    """Return the mean CPU seconds of `action`, called with each row of `columns`."""
    start_time = time.process_time()
    for arguments in zip(*columns, strict=True):
        action(*arguments)
    return (time.process_time() - start_time) / len(columns[0])
