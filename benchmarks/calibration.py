"""Measures the false-accept rate on input that differs from the training data, with phones only.

    python -m benchmarks.calibration [--shared DIR] [--work DIR] [unadapted|adapted|CASE...]

Each row runs `phonoprint score` and the corpus's `grade.py`. Rates are percentages for the small
and the large enrollments.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from phonoprint.daemon.local.service import CLI_COMMAND
from phonoprint.data.call import Call, Phones
from phonoprint.folder import DataFolder
from phonoprint.formats.writing import format_mlf

DISTORTIONS = {
    "plain": [],
    "bank": [],
    "late": ["--delay-streams", "en"],
    "grid": ["--grid-seconds", "0.03"],
    "likelihoods": ["--likelihood-scale", "1.1"],
    "greeting": ["--greeting-seconds", "3"],
    "agent": [],
}
AGENT_SECONDS, CALLER_SECONDS, TURN_COUNT = 3, 12, 4


def run_command(*arguments: object) -> str:
    """Return a command's output. Its progress and warnings are not shown."""
    return subprocess.check_output(list(map(str, arguments)), text=True, stderr=subprocess.DEVNULL)


def derive_directory(shared: Path, work: Path, case: str, split: str) -> Path:
    """Return a phones-only copy of a corpus directory with the distortion of `case`."""
    output, train = work / f"{case}-{split}", shared / "corpus/calls/train"
    if not output.exists():
        source = shared / "corpus" / ("bank" if case == "bank" else "calls") / split
        options: list[object] = [*DISTORTIONS[case], "--evidence", "phones"]
        if case == "greeting":
            options += ["--greeting", train, "--greeting-call", min(DataFolder(train).utt2spk)]
        run_command(sys.executable, shared / "tools/derive_directory.py", source, output, *options)
        if case == "agent":
            insert_agent(DataFolder(output), DataFolder(train))
    return output


def insert_agent(directory: DataFolder, train: DataFolder) -> None:
    """Rewrite the calls so that the training speaker with the most calls says a fifth of each."""
    ((agent, _),) = Counter(train.utt2spk.values()).most_common(1)
    agent_calls = [train.calls[name] for name, speaker in train.utt2spk.items() if speaker == agent]
    rng, calls = np.random.default_rng(0), {}
    for name, call in directory.calls.items():
        turns = []
        for turn in range(TURN_COUNT):
            turns.append((rng.choice(agent_calls), rng.integers(45), AGENT_SECONDS))
            turns.append((call, turn * CALLER_SECONDS, CALLER_SECONDS))
        calls[name] = {stream: join_turns(turns, stream) for stream in call.streams}
    (directory.path / "speech.rttm.gz").unlink()
    for stream in directory.streams:
        (directory.path / f"phones.{stream}.mlf.gz").unlink()
        text = "".join(format_mlf({name: streams[stream] for name, streams in calls.items()}))
        (directory.path / f"phones.{stream}.mlf").write_text(text)


def join_turns(turns: list[tuple[Call, float, float]], stream: str) -> Phones:
    """Concatenate one stream of intervals, each given by its call, start and duration."""
    labels, starts, ends, log_likelihoods, time = [], [], [], [], 0.0
    for call, start, duration in turns:
        phones = call.streams[stream]
        mask = (phones.starts >= start) & (phones.ends <= start + duration)
        labels += np.array(phones.labels)[mask].tolist()
        starts += list(phones.starts[mask] + time - start)
        ends += list(phones.ends[mask] + time - start)
        log_likelihoods += list(phones.log_likelihoods[mask])
        time += duration
    return Phones.from_labels(labels, starts, ends, log_likelihoods)


def select_voiceprints(directory: Path, count: int) -> Path:
    """Return a view of `directory` with `count` voiceprints, spread over its `enroll` file."""
    output = directory.with_name(f"{directory.name}-{count}")
    if not output.exists():
        output.mkdir()
        for path in [*directory.glob("phones.*"), *directory.glob("speech.*")]:
            (output / path.name).symlink_to(path)
        lines = (directory / "enroll").read_text().splitlines(keepends=True)
        lines = lines[:: len(lines) // count][:count]
        names = {line.split()[0] for line in lines}
        trials = (directory / "trials").read_text().splitlines(keepends=True)
        (output / "enroll").write_text("".join(lines))
        (output / "trials").write_text("".join(t for t in trials if t.split()[0] in names))
    return output


def print_row(shared: Path, title: str, directory: Path, model: Path) -> None:
    """Score and grade `directory`."""
    scores = directory / "scores"
    scores.write_text(run_command(*CLI_COMMAND, "score", directory, "--model", model))
    grader = sys.executable, shared / "tools/grade.py", "speaker"
    grades = json.loads(run_command(*grader, directory / "trials", scores)).values()
    keys = "impostors_accepted", "targets_accepted", "eer"
    cells = [" / ".join(str(grade[key]) for grade in grades) for key in keys]
    outcomes = Counter(line.split()[-1] for line in scores.read_text().splitlines())
    print("|", " | ".join([title, *cells, str(dict(outcomes))]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selection", nargs="*")
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--work", type=Path, help="keeps derived directories and models")
    arguments = parser.parse_args()
    cases = [case for case in DISTORTIONS if case in arguments.selection] or DISTORTIONS
    modes = {"unadapted", "adapted"}.intersection(arguments.selection) or {"unadapted", "adapted"}
    print("| Input | Impostors accepted | Genuine accepted | EER | Outcomes |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        shared, work = arguments.shared.resolve(), (arguments.work or Path(temporary)).resolve()
        if not (trained := work / "trained.npz").exists():
            train = derive_directory(shared, work, "plain", "train")
            run_command(*CLI_COMMAND, "train", train, "--model", trained)
        for case in cases:
            dev = derive_directory(shared, work, case, "dev")
            if "unadapted" in modes:
                print_row(shared, f"{case}, unadapted", dev, trained)
                print_row(shared, f"{case}, four voiceprints", select_voiceprints(dev, 4), trained)
            if "adapted" in modes and case != "plain":
                train, adapted = derive_directory(shared, work, case, "train"), work / f"{case}.npz"
                run_command(*CLI_COMMAND, "adapt", train, "--output", adapted)
                print_row(shared, f"{case}, adapted", dev, adapted)


if __name__ == "__main__":
    main()
