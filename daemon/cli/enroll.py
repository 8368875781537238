"""`phonoprint enroll`: creates voiceprints from a data directory."""

from typing import Annotated

from typer import Option

from phonoprint.daemon.cli.options import ConfigOption, DataDirectoryArgument, StoreOption
from phonoprint.daemon.cli.speakers import (
    AddOption,
    EnrollmentModelOption,
    ExpiresInOption,
    OverrideOption,
    ReplaceOption,
    ViaBrokerOption,
)
lazy from phonoprint.daemon.cli.control_requests import (
    compute_expiry,
    open_requester,
    select_mode,
    select_override,
)
lazy from phonoprint.folder import DataFolder
lazy from phonoprint.progress import track
lazy from phonoprint.schemas.control import Import, Portable


def enroll(
    directory: DataDirectoryArgument,
    model: EnrollmentModelOption = None,
    store: StoreOption = None,
    add: AddOption = False,
    replace: ReplaceOption = False,
    override: OverrideOption = False,
    watchlist: Annotated[
        bool, Option("--watchlist", help="These are fraudsters to screen calls for.")
    ] = False,
    expires_in: ExpiresInOption = None,
    broker: ViaBrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """Enroll each line of DIR/enroll, in order, and print each outcome. No model is required."""
    data, mode = DataFolder(directory), select_mode(add=add, replace=replace)
    enrollments = data.enroll.items()  # an invalid file must fail before a store is created
    with open_requester(config, store, broker, model, creates_store=True) as requester:
        for name, call_ids in track(enrollments, "Enrolling"):
            record = Portable(
                speaker=name,
                watchlist=watchlist,
                person=data.get_speaker(name),
                expires=compute_expiry(expires_in),
                calls={call_id: data.calls[call_id].to_bytes() for call_id in call_ids},
            )
            requester.send_change(
                name, Import, record=record, mode=mode, **select_override(override)
            )
