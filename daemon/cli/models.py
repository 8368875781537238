"""`phonoprint model`: rolls a model out and back without interrupting calls."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from phonoprint.daemon.cli.options import ConfigOption, StoreOption
from phonoprint.errors import BadInput
lazy from phonoprint.daemon.cli.control_requests import (
    format_time,
    get_actor,
    open_store,
    quote_name,
)
lazy from phonoprint.daemon.control.voiceprints import precompute_voiceprints
lazy from phonoprint.daemon.store import Store
lazy from phonoprint.model import Model
lazy from phonoprint.workers.warm_up import warm_up_model

app = typer.Typer(help="Roll models out and back.", rich_markup_mode=None)
ForceOption = Annotated[
    bool, Option("--force", help="Proceed even if the model cannot use some enrollments.")
]


@app.command("activate")
def activate_model(
    source: Annotated[str, Argument(metavar="MODEL", help="A model file, or a stored version.")],
    force: ForceOption = False,
    store_url: StoreOption = None,
    config: ConfigOption = None,
) -> None:
    """Compute every voiceprint under this model, then use it for new calls."""
    with open_store(config, store_url) as store:
        versions = [entry.version for entry in store.models.list_models()]
        is_stored = source in versions and not Path(source).exists()
        model = store.models.load_model(source) if is_stored else Model.load(source)
        _prepare_model(store, model, force=force)
        store.models.register_model(model)
        store.models.activate_model(model.version, actor=get_actor())
    print(model.version, "active")


@app.command("rollback")
def roll_back_model(
    force: ForceOption = False, store_url: StoreOption = None, config: ConfigOption = None
) -> None:
    """Use the previously active model for new calls."""
    with open_store(config, store_url) as store:
        version = store.models.get_previous_version()
        model = store.models.load_model(version)
        # A deployment that adapted from nothing returns to no speaker model, and accepts nobody.
        is_adapted = store.models.get_active_version() in store.models.get_adapted_models()
        _prepare_model(store, model, force=force or (is_adapted and model.speaker is None))
        store.models.roll_back_model(version, actor=get_actor())
    print(version, "active")


@app.command("list")
def list_models(store_url: StoreOption = None, config: ConfigOption = None) -> None:
    """Print version, status, registration time, size in bytes and number of voiceprints."""
    with open_store(config, store_url) as store:
        for entry in store.models.list_models():
            registered = format_time(entry.registered)
            print(entry.version, entry.status, registered, entry.byte_count, entry.voiceprint_count)


@app.command("remove")
def remove_model(
    version: Annotated[str, Argument(metavar="VERSION")],
    store_url: StoreOption = None,
    config: ConfigOption = None,
) -> None:
    """Delete a model that no call can still be using, and its voiceprints."""
    with open_store(config, store_url) as store:
        store.models.remove_model(version, actor=get_actor())
        store.database.truncate_wal()
    print(version, "removed")


def _prepare_model(store: Store, model: Model, *, force: bool) -> None:
    warm_up_model(model)  # a corrupt model must fail here, and not in the workers
    if (unusable_names := precompute_voiceprints(store, model)) and not force:
        raise BadInput(
            f"model {model.version} cannot use the speech of {len(unusable_names)} enrolled "
            f"speakers, such as {quote_name(unusable_names[0])}; --force activates it anyway"
        )
