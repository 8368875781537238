"""Commands that inspect word confidence: explain, rules and compare."""

from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phonoprint.daemon.cli.offline import load_model, print_lines
from phonoprint.daemon.cli.options import DataDirectoryArgument, OptionalModelOption, RulesOption
lazy from phonoprint.confidence import ConfidenceOptions, comparison, explanation
lazy from phonoprint.folder import DataFolder


def explain_words(
    directory: DataDirectoryArgument,
    model: OptionalModelOption = None,
    rules: RulesOption = None,
    call: Annotated[str | None, Option(help="Only words of this call.")] = None,
    word: Annotated[str | None, Option(help="Only words with this text.")] = None,
    at: Annotated[float | None, Option(help="Only words spoken at this second.")] = None,
    limit: Annotated[int, Option(min=1, help="Explain at most this many words.")] = 1,
) -> None:
    """Show a word's features, the rules that fired and their weights."""
    confidence_model = load_model(model, rules).confidence
    explanations = explanation.explain_words(
        confidence_model, DataFolder(directory), call_name=call, text=word, seconds=at
    )
    print_lines(line for lines in islice(explanations, limit) for line in [*lines, ""])


def print_rules(model: OptionalModelOption = None) -> None:
    """Print word-confidence rules, to read or to edit and load with --rules."""
    print_lines(str(load_model(model).confidence.require_rules()).splitlines())


def compare_methods(
    train: Annotated[list[Path], Argument(metavar="TRAIN...", help="Training data directories.")],
    test: Annotated[Path, Argument(metavar="TEST", help="A data directory to evaluate on.")],
    lexicon: Annotated[Path | None, Option(help="Pronunciations to use, not CMUdict's.")] = None,
    lsr_stream: Annotated[str, Option(help="The phone loop that LSR subtracts.")] = "en",
) -> None:
    """Train every word-confidence method, and print one table of their errors."""
    options = ConfidenceOptions(lexicon=lexicon, lsr_stream=lsr_stream)
    table = comparison.compare_methods(list(map(DataFolder, train)), DataFolder(test), options)
    print_lines(table.format_lines())
