"""Commands that need only data directories: train, score and confidence."""

import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, cast

from typer import Argument, Option

from phonoprint.daemon.cli.options import (
    ConfigOption,
    DataDirectoryArgument,
    FalseAcceptRateOption,
    ModelOption,
    OptionalModelOption,
    RulesOption,
    SecondsOption,
    SilenceOption,
)
from phonoprint.errors import BadFile, BadInput
lazy from phonoprint import training
lazy from phonoprint.confidence import ConfidenceOptions
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.data.inventory import DEFAULT_SILENCE_PATTERNS
lazy from phonoprint.folder import DataFolder
lazy from phonoprint.model import Model
lazy from phonoprint.speaker import SpeakerOptions
lazy from phonoprint.speaker.options import Method, Weighting
lazy from phonoprint.workers.offline.scoring import format_ctm_lines, score_trials, score_words

log = logging.getLogger(__name__)


def train(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="Data directories.")],
    model: Annotated[Path, Option(help="The model file to write.")],
    method: Annotated[str, Option(help="best, or paper for the two papers as published.")] = "best",
    speaker_method: Annotated[
        str | None, Option(help="best, paper, llr-bigram or llr-trigram.")
    ] = None,
    word_method: Annotated[
        str | None, Option(help="best, paper, paper3, lsr, sas, rsr, bayes or mlp.")
    ] = None,
    weighting: Annotated[
        str, Option(help="The paper method's term weighting: tfllr or tfidf.")
    ] = "tfllr",
    trigrams: Annotated[bool, Option(help="Add trigrams to the paper's terms.")] = False,
    false_accept_rate: Annotated[
        float, Option(help="Fraction of impostor calls that may be accepted.")
    ] = 0.01,
    lexicon: Annotated[
        Path | None, Option(help="Pronunciations to use instead of CMUdict.")
    ] = None,
    lsr_stream: Annotated[str, Option(help="The phone loop that LSR subtracts.")] = "en",
    silence: SilenceOption = None,
    usual_silence: Annotated[
        bool, Option(help="Treat SIL, pau, +NOISE+ and similar labels as silence.")
    ] = True,
    rules: RulesOption = None,
) -> None:
    """Fit speaker models, word confidence or both."""
    if method not in ("best", "paper"):
        raise BadInput(
            f"--method is best or paper, not {method!r}; see --speaker-method and --word-method"
        )
    validate_model_path(model)
    speaker_options = SpeakerOptions(
        method=cast("Method", speaker_method or method),  # the options validate these names
        weighting=cast("Weighting", weighting),
        trigrams=trigrams,
        false_accept_rate=false_accept_rate,
    )
    confidence_options = ConfidenceOptions(
        method=word_method or method, lexicon=lexicon, lsr_stream=lsr_stream
    )
    silence_labels = [*(DEFAULT_SILENCE_PATTERNS if usual_silence else ()), *(silence or ())]
    datasets = [DataFolder(directory) for directory in directories]
    trained_model = training.train(datasets, speaker_options, confidence_options, silence_labels)
    trained_model = trained_model.with_rules(rules) if rules else trained_model
    trained_model.save(model)
    log.info("wrote model %s to %s", trained_model.version, model)


def score(
    directory: DataDirectoryArgument,
    model: ModelOption,
    seconds: SecondsOption = None,
    false_accept_rate: FalseAcceptRateOption = None,
    config: ConfigOption = None,
) -> None:
    """Print `model call score decision` for each trial."""
    rate = load_settings(config, false_accept_rate=false_accept_rate).false_accept_rate
    results = score_trials(load_model(model), DataFolder(directory), seconds, rate)
    print_lines(result.format_line() for result in results)


def confidence(
    directory: DataDirectoryArgument, model: OptionalModelOption = None, rules: RulesOption = None
) -> None:
    """Print a CTM with a confidence for each word."""
    dataset = DataFolder(directory)
    if not dataset.utterances:
        raise BadFile(directory, "no words: words.jsonl or words.ctm is missing or empty")
    scored_words = score_words(load_model(model, rules), dataset)
    print_lines(format_ctm_lines(dataset.utterances, scored_words))


def load_model(path: Path | str | None, rules: Path | str | None = None) -> Model:
    """Load the model at `path`, or the default model, and apply the `rules` file if given."""
    model = Model.load(path) if path else Model.default()
    return model.with_rules(Path(rules)) if rules else model


def validate_model_path(path: Path) -> None:
    """Raise `BadFile` if `path` cannot be a new model file, before any time is spent on fitting."""
    if not path.parent.is_dir() or path.is_dir():
        raise BadFile(path, "cannot write the model there")


def print_lines(lines: Iterable[str]) -> None:
    """Write each of `lines` to stdout, followed by a newline."""
    sys.stdout.writelines(f"{line}\n" for line in lines)
