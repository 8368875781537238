"""Commands that measure accuracy: evaluate and experiments."""

from pathlib import Path
from typing import Annotated, Protocol

from typer import Argument, Option

from phonoprint.daemon.cli.offline import load_model, print_lines
from phonoprint.daemon.cli.options import (
    ConfigOption,
    DataDirectoryArgument,
    FalseAcceptRateOption,
    OptionalModelOption,
    RulesOption,
    SecondsOption,
    SilenceOption,
)
from phonoprint.errors import BadFile
lazy from phonoprint.confidence.evaluation import evaluate_words
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.data.inventory import DEFAULT_SILENCE_PATTERNS, Inventory
lazy from phonoprint.evaluation.experiments import run_experiments
lazy from phonoprint.evaluation.report import Section, write_report
lazy from phonoprint.folder import DataFolder
lazy from phonoprint.speaker.training import collect_training_calls
lazy from phonoprint.workers.offline.evaluation import evaluate_speakers

ReportOption = Annotated[
    Path | None, Option(help="Also write a self-contained HTML report to this file.")
]


class _Evaluation(Protocol):
    def format_lines(self) -> list[str]: ...

    def build_sections(self) -> list[Section]: ...


def evaluate(
    directory: DataDirectoryArgument,
    model: OptionalModelOption = None,
    report: ReportOption = None,
    seconds: SecondsOption = None,
    false_accept_rate: FalseAcceptRateOption = None,
    rules: RulesOption = None,
    config: ConfigOption = None,
) -> None:
    """Measure speaker verification, word confidence or both."""
    _validate_report_path(report)
    dataset, loaded_model = DataFolder(directory), load_model(model, rules)
    results: list[_Evaluation] = []
    has_words = dataset.has_words and dataset.find_file("reference.stm")
    if dataset.find_file("trials") and (loaded_model.speaker or not has_words):
        rate = load_settings(config, false_accept_rate=false_accept_rate).false_accept_rate
        results.append(evaluate_speakers(loaded_model, dataset, seconds, rate))
    if has_words:
        results.append(evaluate_words(loaded_model, dataset))
    if not results:
        raise BadFile(
            directory,
            "needs enroll and trials, or words (words.jsonl or words.ctm) and reference.stm",
        )
    _output_results(results, report, f"Model {loaded_model.version} on {directory}")


def experiments(
    directories: Annotated[
        list[Path], Argument(metavar="DIR...", help="Data directories with utt2spk.")
    ],
    splits: Annotated[int, Option(min=2, help="Number of jackknife splits.")] = 10,
    silence: SilenceOption = None,
    report: ReportOption = None,
) -> None:
    """Rerun the speaker paper's experiments."""
    _validate_report_path(report)
    datasets = [DataFolder(directory) for directory in directories]
    for dataset in datasets:
        if not dataset.utt2spk or not dataset.streams:
            raise BadFile(dataset.path, "needs utt2spk and phone files")
    calls = (call for dataset in datasets for call in dataset.calls.values())
    inventory = Inventory.from_calls(calls, [*DEFAULT_SILENCE_PATTERNS, *(silence or ())])
    result = run_experiments(collect_training_calls(datasets, inventory), inventory, splits)
    _output_results([result], report, f"Speaker experiments on {', '.join(map(str, directories))}")


def _validate_report_path(report: Path | None) -> None:
    if report and (report.is_dir() or not report.parent.is_dir()):
        raise BadFile(report, "cannot write the report there")


def _output_results(results: list[_Evaluation], report: Path | None, title: str) -> None:
    print_lines(["\n\n".join("\n".join(result.format_lines()) for result in results)])
    if report:
        sections = [section for result in results for section in result.build_sections()]
        write_report(report, title, sections)
