"""`phonoprint adapt`: fits a model to a deployment from its own customers."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phonoprint.daemon.cli.options import SilenceOption, StoreOption
from phonoprint.errors import BadInput
from phonoprint.speaker.options import MAX_ADAPTATION_CUSTOMERS
lazy from phonoprint import adaptation
lazy from phonoprint.daemon.cli.offline import validate_model_path
lazy from phonoprint.daemon.control.customers import load_customers
lazy from phonoprint.daemon.store import Store
lazy from phonoprint.data.inventory import DEFAULT_SILENCE_PATTERNS
lazy from phonoprint.folder import DataFolder
lazy from phonoprint.model import Model

log = logging.getLogger(__name__)


def adapt(
    output: Annotated[Path, Option(help="The model file to write.")],
    directories: Annotated[
        list[Path] | None, Argument(metavar="[DIR]...", help="Data directories with utt2spk.")
    ] = None,
    model: Annotated[
        Path | None, Option(help="Keep this model's word confidence, method and rate.")
    ] = None,
    store: StoreOption = None,
    silence: SilenceOption = None,
) -> None:
    """Fit a model to the speakers in data directories, or to the customers in a store."""
    if bool(directories) == bool(store):
        raise BadInput("give either data directories or --store URL")
    validate_model_path(output)
    base = Model.load(model) if model else None
    patterns = (*DEFAULT_SILENCE_PATTERNS, *silence) if silence else DEFAULT_SILENCE_PATTERNS
    if store:
        with Store(store, create=False) as database:
            customers = load_customers(database, None, MAX_ADAPTATION_CUSTOMERS)
        adapted = adaptation.adapt_to_customers(customers, base, silence=patterns)
    else:
        datasets = [DataFolder(directory) for directory in directories or ()]
        adapted = adaptation.adapt(datasets, base, silence=patterns)
    adapted.save(output)
    log.info("wrote model %s to %s", adapted.version, output)
