"""Measures the detection of replays, shared audio, duplicated calls and several voices.

    python -m benchmarks.repetition CORPUS [--models DIRECTORY] [EXPERIMENT...]

CORPUS contains `bank` and `calls`. The experiments are replays, shared, duplicates and voices; the
default is all of them.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import starmap
from pathlib import Path

import numpy as np

from phonoprint.data.inventory import Inventory
from phonoprint.data.phone_array import FRAMES_PER_SECOND, select_ending_between
from phonoprint.data.speech_window import SpeechWindow
from phonoprint.errors import EnrolmentRefused
from phonoprint.folder import DataFolder
from phonoprint.model import Model
from phonoprint.speaker.repetition.duplicates import remove_duplicate_audio
from phonoprint.speaker.repetition.fingerprint import (
    compute_fingerprint,
    is_replay,
    merge_fingerprints,
)
from phonoprint.speaker.repetition.shared_audio import SharedAudio
from phonoprint.speaker.repetition.tokens import extract_tokens
from phonoprint.speaker.trials import split_into_windows
from phonoprint.training import train

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.windows import cut_window, join_windows, round_times, select_stream, shift_window

_SPEECH_SECONDS = (3, 6, np.inf)
_REFERENCE_CALL_COUNT = 7  # four enrolled and three recent
_MIXTURE_COUNT = 100

type Transform = Callable[[SpeechWindow], SpeechWindow]


class EncodedDirectory:
    """The calls of a data directory as phone windows, by call id and by speaker."""

    def __init__(self, path: Path, inventory: Inventory | None = None) -> None:
        self.directory = directory = read_directory(path)
        self.inventory = inventory or Inventory.from_calls(directory.calls.values())
        self.calls = {
            call_id: SpeechWindow(self.inventory.encode_call(call))
            for call_id, call in directory.calls.items()
        }
        self.calls_by_speaker: dict[str, list[SpeechWindow]] = {}
        for call_id, speaker in directory.utt2spk.items():
            self.calls_by_speaker.setdefault(speaker, []).append(self.calls[call_id])

    def get_enrollment(self, model: str) -> dict[str, SpeechWindow]:
        return {call_id: self.calls[call_id] for call_id in self.directory.enroll[model]}

    def iter_replays(self, kind: str) -> Iterator[tuple[str, SpeechWindow, SpeechWindow]]:
        """Yield the model, the original call and the replay for each trial of `kind`."""
        for model, call_id, _ in self.directory.trials:
            if call_id.endswith(kind):
                yield model, self.calls[call_id.removesuffix(f"-{kind}")], self.calls[call_id]

    def count_tokens(self, windows: Iterable[SpeechWindow]) -> int:
        return sum(len(extract_tokens(window, self.inventory)) for window in windows)


read_directory = cache(DataFolder)


def format_rate(flags: Sequence[bool]) -> str:
    return f"{np.mean(flags):.1%} ({sum(flags)} of {len(flags)})"


def time_calls[T](function: Callable[..., T], arguments: Sequence[tuple]) -> tuple[list[T], str]:
    """Return the results of `function`, and its mean CPU time after one warm-up call."""
    function(*arguments[0])
    start = time.process_time()
    results = list(starmap(function, arguments))
    return results, f"{1e3 * (time.process_time() - start) / len(arguments):.3g} ms"


def truncate_speech(call: SpeechWindow, seconds: float, inventory: Inventory) -> SpeechWindow:
    """Return the call up to `seconds` of speech in its mean stream."""
    tokens = extract_tokens(call, inventory)
    frames = np.cumsum(tokens["duration"]) / max(len(np.unique(tokens["stream"])), 1)
    end_frame = tokens["end"][frames <= seconds * FRAMES_PER_SECOND].max(initial=0)
    return SpeechWindow(select_ending_between(call.phones, 0, end_frame))


def delay_stream(call: SpeechWindow, stream_index: int) -> SpeechWindow:
    others = SpeechWindow(call.phones[call.phones["stream"] != stream_index])
    return SpeechWindow.concatenate([others, shift_window(select_stream(call, stream_index), 5)])


def flag_calls(
    pairs: Iterable[tuple[SpeechWindow, Iterable[SpeechWindow]]],
    inventory: Inventory,
    transform: Transform,
) -> list[tuple[list[bool], str]]:
    """Check each call against its earlier calls. Return the flags and time for each length."""
    trials = [
        (transform(call), [compute_fingerprint(transform(other), inventory) for other in earlier])
        for call, earlier in pairs
    ]
    return [
        time_calls(
            is_replay,
            [
                (truncate_speech(call, seconds, inventory), inventory, [merge_fingerprints(stored)])
                for call, stored in trials
            ],
        )
        for seconds in _SPEECH_SECONDS
    ]


def iter_genuine_pairs(data: EncodedDirectory) -> Iterator[tuple[SpeechWindow, list[SpeechWindow]]]:
    """Yield each call with its speaker's nearest other calls, which are of the same day."""
    for calls in data.calls_by_speaker.values():
        for index, call in enumerate(calls):
            nearest = np.argsort(np.abs(np.arange(len(calls)) - index), kind="stable")
            yield call, [calls[i] for i in nearest[1 : 1 + _REFERENCE_CALL_COUNT]]


def measure_replays(corpus: Path) -> Iterator[str]:
    replays = EncodedDirectory(corpus / "bank/replays")
    english = replays.inventory.stream_indices["en"]
    transforms: dict[str, Transform] = {
        "five streams": lambda call: call,
        "en alone": partial(select_stream, stream_index=english),
        "en 50 ms late": partial(delay_stream, stream_index=english),
        "30 ms grid": partial(round_times, grid_frames=3),
    }
    for name, transform in transforms.items():
        for kind in ("line", "room"):
            pairs = [
                (replay, replays.get_enrollment(model).values())
                for model, _, replay in replays.iter_replays(kind)
            ]
            results = flag_calls(pairs, replays.inventory, transform)
            rates = " / ".join(format_rate(flags) for flags, _ in results)
            yield f"{name}, {kind} flagged at 3 s / 6 s / all: {rates}"
        for path in ("bank/dev", "bank/train", "calls/dev"):
            data = EncodedDirectory(corpus / path)
            flags, times = zip(
                *flag_calls(iter_genuine_pairs(data), data.inventory, transform), strict=True
            )
            rate = format_rate(np.any(flags, axis=0).tolist())
            yield f"{name}, {path} genuine flagged at any length: {rate}; {' / '.join(times)}"


def measure_shared_audio(corpus: Path) -> Iterator[str]:
    for path in ("bank/train", "bank/dev", "calls/dev", "calls/train"):
        data = EncodedDirectory(corpus / path)
        (shared,), cost = time_calls(SharedAudio.find, [(data.calls_by_speaker, data.inventory)])
        yield f"{path}: {'clips' if shared else 'no clip'} in {len(data.calls)} calls; {cost}"

    greeting = cut_window(data.calls_by_speaker.popitem()[1][0], 0, 300)
    greeted = {
        speaker: [join_windows(greeting, call) for call in calls]
        for speaker, calls in data.calls_by_speaker.items()
    }
    shared = SharedAudio.find(greeted, data.inventory)
    dev = EncodedDirectory(corpus / "calls/dev", data.inventory)
    calls = [join_windows(greeting, call) for call in dev.calls.values()]
    windows = [(window,) for call in calls for window in split_into_windows(call)]
    remainders, cost = time_calls(shared.remove_from, windows)
    ends = np.concatenate([extract_tokens(w, dev.inventory)["end"] for w in remainders])
    is_greeting = ends <= greeting.phones["end"].max()
    retained = is_greeting.sum() / (len(calls) * dev.count_tokens([greeting]))
    lost = 1 - (~is_greeting).sum() / dev.count_tokens(dev.calls.values())
    yield f"3 s greeting: {1 - retained:.1%} removed, with {lost:.1%} of speech; {cost} a window"

    replays = EncodedDirectory(corpus / "bank/replays")
    for kind in ("line", "room"):
        remainders, decodings = [], []
        for _, original, replay in replays.iter_replays(kind):
            shared = SharedAudio.find(dict.fromkeys("abc", (original,)), replays.inventory)
            remainders += map(shared.remove_from, split_into_windows(replay))
            decodings.append(replay)
        retained = replays.count_tokens(remainders) / replays.count_tokens(decodings)
        yield f"a clip decoded again through a {kind}: {1 - retained:.1%} removed"


def measure_duplicates(corpus: Path) -> Iterator[str]:
    for path in ("bank/dev", "calls/dev"):
        data = EncodedDirectory(corpus / path)
        enrollments = [data.get_enrollment(model) for model in data.directory.enroll]
        results, cost = time_calls(
            remove_duplicate_audio, [(e, data.inventory) for e in enrollments if len(e) == 4]
        )
        is_changed = [any(w is not data.calls[key] for key, w in r.items()) for r in results]
        yield f"{path}: four-call enrollments changed: {format_rate(is_changed)}; {cost}"
    replays = EncodedDirectory(corpus / "bank/replays")
    for kind in ("line", "room"):
        pairs = [{"original": a, "replay": b} for _, a, b in replays.iter_replays(kind)]
        remainders = [remove_duplicate_audio(pair, replays.inventory)["replay"] for pair in pairs]
        retained = replays.count_tokens(remainders) / replays.count_tokens(
            p["replay"] for p in pairs
        )
        yield f"a call decoded again through a {kind}: {1 - retained:.1%} removed"


def draw_enrollments(data: EncodedDirectory) -> dict[str, list[list[SpeechWindow]]]:
    """Return enrollments by description: those that are listed, and seeded random ones."""
    rng = np.random.default_rng(0)
    speakers = [calls for calls in data.calls_by_speaker.values() if len(calls) >= 4]
    enrollments = {"listed": [[*data.get_enrollment(m).values()] for m in data.directory.enroll]}
    for _ in range(_MIXTURE_COUNT):
        first, second = (
            [speakers[speaker][i] for i in rng.permutation(len(speakers[speaker]))]
            for speaker in rng.choice(len(speakers), 2, replace=False)
        )
        mixed_call = join_windows(first[3], second[0])
        for name, calls in {
            "one voice, any 4 calls": first[:4],
            "two voices, 3 + 1 calls": [*first[:3], second[0]],
            "two voices, 2 + 2 calls": [*first[:2], *second[:2]],
            "two voices in one call": [mixed_call],
            "two voices in one of 4 calls": [*first[:3], mixed_call],
        }.items():
            enrollments.setdefault(name, []).append(calls)
    return enrollments


def measure_voices(corpus: Path, models_directory: Path | None) -> Iterator[str]:
    for name in ("calls", "bank"):
        if models_directory:
            model = Model.load(models_directory / f"{name}.npz")
        else:
            model = train([read_directory(corpus / name / "train")])
        data = EncodedDirectory(corpus / name / "dev", model.inventory)
        for description, enrollments in draw_enrollments(data).items():
            flags, cost = time_calls(is_refused, [(model, calls) for calls in enrollments])
            yield f"{name}/dev, {description}: refused {format_rate(flags)}; {cost} to enroll"


def is_refused(model: Model, calls: Sequence[SpeechWindow]) -> bool:
    """Return whether enrolling `calls` is refused as several voices."""
    try:
        model.require_speaker().enroll_windows({str(i): c for i, c in enumerate(calls)}, "caller")
    except EnrolmentRefused as refusal:
        return refusal.outcome == "several_voices"
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("experiments", nargs="*")
    parser.add_argument("--models", type=Path, help="has calls.npz and bank.npz, to skip training")
    arguments = parser.parse_intermixed_args()
    experiments = {
        "replays": measure_replays,
        "shared": measure_shared_audio,
        "duplicates": measure_duplicates,
        "voices": partial(measure_voices, models_directory=arguments.models),
    }
    if unknown_names := set(arguments.experiments) - experiments.keys():
        parser.error(f"unknown experiment {min(unknown_names)}")
    for name in arguments.experiments or experiments:
        for line in experiments[name](arguments.corpus):
            print(line, flush=True)


if __name__ == "__main__":
    main()
