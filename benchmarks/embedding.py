"""Measures verification on speaker embeddings, alone and fused with phones.

    python -m benchmarks.embedding MODEL DIRECTORY [SECTION...]

DIRECTORY needs `enroll`, keyed `trials` and `utt2spk`. Model names end in their condition, as in
`alice-e4`. Rates are percentages. `--scores FILE` also writes the lines that `score` prints.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_curve

from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import EnrolmentRefused
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker.evidence import EvidenceScores
from phonoprint.speaker.trials import split_into_windows
from phonoprint.workers.offline.scoring import enroll_models, score_trials

WATCHLIST_SIZE = 15
CHANGE_SECONDS = 12.0
type WindowFilter = Callable[[SpeechWindow, float], SpeechWindow]  # given the speech so far


def drop_embeddings(window: SpeechWindow) -> SpeechWindow:
    return SpeechWindow(window.phones)


SUBSETS: dict[str, WindowFilter] = {
    "both": lambda window, _: window,
    "embeddings": lambda window, _: window._replace(phones=window.phones[:0]),
    "phones": lambda window, _: drop_embeddings(window),
    "embeddings start at 6 s": lambda window, s: window if s >= 6 else drop_embeddings(window),
    "embeddings stop at 6 s": lambda window, s: window if s < 6 else drop_embeddings(window),
}


def compute_eer(scores: np.ndarray, is_target: np.ndarray) -> float:
    false_accepts, hits, _ = roc_curve(is_target, scores)
    return 100 * float(np.interp(0, false_accepts + hits - 1, false_accepts))


class Benchmark:
    """The voiceprints of a directory, and the experiments on them."""

    def __init__(self, model: Model, directory: DataFolder) -> None:
        self.model, self.directory, self.speaker = model, directory, model.require_speaker()
        self.enrolled = enroll_models(model, directory)
        self.voiceprints, self.test = (
            self.enrolled.voiceprints,
            self.speaker.create_sequential_test(),
        )
        self.offset = (
            np.inf if self.enrolled.threshold_offset is None else self.enrolled.threshold_offset
        )
        self.rng = np.random.default_rng(0)
        self.trials = [trial for trial in directory.trials if trial.model in self.voiceprints]
        self.targets = [trial for trial in self.trials if trial.target]

    @cached_property
    def windows(self) -> dict[str, list[SpeechWindow]]:
        calls = self.directory.calls.items()
        return {name: list(split_into_windows(self.speaker.encode_call(c))) for name, c in calls}

    def run_call(self, windows, names, select=SUBSETS["both"], *, include_recent=False):
        """Return the test's results as [point, voiceprint], and the speech at each point."""
        batch = self.speaker.stack_voiceprints([self.voiceprints[name] for name in names])
        accumulator, tables, seconds = self.speaker.create_accumulator(), [], []
        for window in windows:
            accumulator.add_window(select(window, accumulator.speech_seconds))
            tables.append(accumulator.score_voiceprints(batch, include_recent=include_recent).table)
            seconds.append(accumulator.speech_seconds)
        scores = EvidenceScores(np.vstack(tables))
        is_final = np.arange(len(scores)) >= len(scores) - len(names)
        results = self.test.evaluate_scores(scores, is_final, np.full(len(scores), self.offset))
        results = results._make(
            each.reshape(len(tables), len(names), -1).squeeze(-1) if each.ndim == 1 else each
            for each in results
        )
        return results, np.array(seconds), scores.test_seconds.reshape(len(tables), -1)

    def measure_subsets(self) -> Iterator[str]:
        """Run the sequential test alone on each subset. Acceptance is by scored speech."""
        trials_by_call = {}
        for trial in self.trials:
            trials_by_call.setdefault(trial.call, []).append(trial)
        trials = [trial for group in trials_by_call.values() for trial in group]
        is_target = np.array([trial.target for trial in trials])
        conditions = np.array([trial.model.rpartition("-")[2] for trial in trials])
        for label, select in SUBSETS.items():
            columns = []
            for call, group in trials_by_call.items():
                results, _, seconds = self.run_call(
                    self.windows[call], [t.model for t in group], select
                )
                first = (results.decision != 0).argmax(axis=0), np.arange(len(group))
                accepted_at = np.where(results.decision[first] > 0, seconds[first], np.inf)
                columns.append([results.score[-1], (results.decision > 0).any(axis=0), accepted_at])
            scores, ever_accepted, accepted_at = np.hstack(columns)
            for condition in np.unique(conditions):
                rows = conditions == condition
                genuine = accepted_at[rows & is_target]
                yield (
                    f"{label}, {condition}: EER {compute_eer(scores[rows], is_target[rows]):.2f}, "
                    f"impostors at any point {100 * ever_accepted[rows & ~is_target].mean():.2f}, "
                    f"genuine {100 * np.isfinite(genuine).mean():.1f}, by 3 s "
                    f"{100 * (genuine <= 3).mean():.1f}, by 6 s {100 * (genuine <= 6).mean():.1f}"
                )

    def measure_speaker_change(self) -> Iterator[str]:
        """Append a same-sex impostor's calls, or the customer's own, to accepted calls."""
        impostor_calls, genuine_calls = {}, {}
        for trial in self.trials:
            calls = genuine_calls if trial.target else impostor_calls
            calls.setdefault(trial.model, []).append(trial.call)
        caught, false_alerts = [], []
        for index in self.rng.permutation(len(self.targets))[:600]:
            name, call = self.targets[index].model, self.targets[index].call
            windows = self.windows[call]
            results, seconds, _ = self.run_call(windows, [name], include_recent=True)
            if not (results.decision > 0).any() or name not in impostor_calls:
                continue
            start = (results.decision > 0).argmax()
            false_alerts.append(results.speaker_changed[start:].any())
            impostor = self.rng.choice(impostor_calls[name])
            joined = windows + shift_windows(self.windows[impostor], windows)
            results, joined_seconds, _ = self.run_call(joined, [name], include_recent=True)
            elapsed = joined_seconds - seconds[-1]
            if elapsed[-1] >= CHANGE_SECONDS - 1:
                caught.append(
                    results.speaker_changed[(elapsed > 0) & (elapsed <= CHANGE_SECONDS)].any()
                )
        yield (
            f"change of speaker: caught within {CHANGE_SECONDS:.0f} s {100 * np.mean(caught):.1f} "
            f"of {len(caught)}, "
            f"false alerts {100 * np.mean(false_alerts):.2f} of {len(false_alerts)}"
        )

    def measure_watchlist(self) -> Iterator[str]:
        """Screen each target call against its own voiceprint with 14 others, and against 15."""
        names_by_speaker = {}
        for name in self.voiceprints:
            if name.endswith("e4"):
                names_by_speaker.setdefault(self.directory.get_speaker(name), []).append(name)
        named, false_alerts = [], []
        targets = [trial for trial in self.targets if trial.model.endswith("e4")]
        for trial in {trial.call: trial for trial in targets}.values():
            speakers = sorted(names_by_speaker.keys() - {self.directory.get_speaker(trial.model)})
            others = [self.rng.choice(names_by_speaker[s]) for s in self.rng.permutation(speakers)]
            for names in (others[:WATCHLIST_SIZE], [trial.model, *others[: WATCHLIST_SIZE - 1]]):
                batch = self.speaker.stack_voiceprints([self.voiceprints[name] for name in names])
                accumulator, match = self.speaker.create_accumulator(), None
                for window in self.windows[trial.call]:
                    accumulator.add_window(window)
                    index, scores = accumulator.find_best_match(batch)
                    if self.test.evaluate_watchlist_match(scores, len(names)).is_match:
                        match = names[index]
                        break
                if trial.model in names:
                    named.append(match == trial.model)
                else:
                    false_alerts.append(match is not None)
        yield (
            f"watchlist of {WATCHLIST_SIZE}: named {100 * np.mean(named):.1f}, "
            f"false alerts {100 * np.mean(false_alerts):.2f}, of {len(named)} calls"
        )

    def measure_enrollment(self) -> Iterator[str]:
        """Enroll each model's calls, and again with half of them from a same-sex speaker."""
        directory, good, mixed = self.directory, [], []
        speakers = {name: directory.get_speaker(name) for name in directory.enroll}
        for name, calls in directory.enroll.items():
            sex = directory.spk2gender.get(speakers[name])
            candidates = [
                other
                for other, speaker in speakers.items()
                if speaker != speakers[name]
                and directory.spk2gender.get(speaker) == sex
                and len(directory.enroll[other]) == len(calls)
            ]
            good.append(self.has_several_voices(calls))
            if len(calls) > 1:
                other_calls = directory.enroll[str(self.rng.choice(candidates))]
                mixed.append(self.has_several_voices([*calls[::2], *other_calls[1::2]]))
        yield (
            f"enrollments refused: two voices {100 * np.mean(mixed):.1f} of {len(mixed)}, "
            f"good {100 * np.mean(good):.1f} of {len(good)}"
        )

    def has_several_voices(self, call_ids) -> bool:
        try:
            self.speaker.enroll_speaker({key: self.directory.calls[key] for key in call_ids}, "")
        except EnrolmentRefused as error:
            return error.outcome == "several_voices"
        return False


def shift_windows(windows: list[SpeechWindow], earlier: list[SpeechWindow]) -> list[SpeechWindow]:
    """Return `windows` with times that follow those of `earlier`."""
    frames = 1000 + int(earlier[-1].phones["end"].max(initial=0)) + 100_000
    shifted = []
    for window in windows:
        phones = window.phones.copy()
        phones["start"] += frames
        phones["end"] += frames
        embeddings = {name: e.subtract_origin(-frames) for name, e in window.embeddings.items()}
        shifted.append(SpeechWindow(phones, embeddings))
    return shifted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "sections", nargs="*", choices=["subsets", "speaker_change", "watchlist", "enrollment"]
    )
    parser.add_argument("--scores", type=Path)
    parser.add_argument("--seconds", type=float, help="hang up at this time, for --scores")
    options = parser.parse_args()
    benchmark = Benchmark(Model.load(options.model), DataFolder(options.directory))
    print(
        f"threshold offset {benchmark.offset}; {len(benchmark.voiceprints)} voiceprints", flush=True
    )
    for section in options.sections:
        for line in getattr(benchmark, f"measure_{section}")():
            print(line, flush=True)
    if options.scores:
        results = score_trials(
            benchmark.model, benchmark.directory, options.seconds, enrolled=benchmark.enrolled
        )
        options.scores.write_text("".join(f"{result.format_line()}\n" for result in results))


if __name__ == "__main__":
    main()
