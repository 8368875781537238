"""`phonoprint speakers`, `watchlist` and `audit`."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option
lazy import msgspec

from phonoprint.daemon.cli.options import BrokerOption, ConfigOption, StoreOption
from phonoprint.errors import BadInput
lazy from phonoprint.daemon.cli.control_requests import (
    compute_expiry,
    format_time,
    open_requester,
    open_store,
    quote_name,
    select_mode,
    select_override,
)
lazy from phonoprint.daemon.control.export_file import read_records, write_records
lazy from phonoprint.progress import track
lazy from phonoprint.schemas import control

log = logging.getLogger(__name__)
NameArgument = Annotated[str, Argument(metavar="NAME")]
NamesArgument = Annotated[list[str], Argument(metavar="NAME...")]
AddOption = Annotated[bool, Option("--add", help="Add the speech to an existing voiceprint.")]
ReplaceOption = Annotated[bool, Option("--replace", help="Replace any existing voiceprint.")]
OverrideOption = Annotated[
    bool,
    Option(
        "--override",
        help="Enroll despite several voices, a watchlist match or an untrusted session. Audited.",
    ),
]
ExpiresInOption = Annotated[
    float | None, Option(min=0, metavar="DAYS", help="Delete the voiceprint after DAYS days.")
]
ViaBrokerOption = Annotated[
    str | None,
    Option("--broker", metavar="URL", help="Use the running service instead of opening the store."),
]
EnrollmentModelOption = Annotated[
    Path | None, Option("--model", help="A model file. Default: the store's active model.")
]


def _build_command_group(help_text: str, *, watchlist: bool) -> typer.Typer:
    """Return the commands that speakers and watchlist entries share."""
    app = typer.Typer(help=help_text, rich_markup_mode=None)

    @app.command("enroll")
    def enroll_from_session(
        name: NameArgument,
        session: Annotated[str, Option(metavar="ID", help="An open session.")],
        add: AddOption = False,
        replace: ReplaceOption = False,
        override: OverrideOption = False,
        expires_in: ExpiresInOption = None,
        broker: BrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Enroll from a live call, once it has enough speech."""
        mode, expires = select_mode(add=add, replace=replace), compute_expiry(expires_in)
        fields = {"watchlist": watchlist, "session": session, "mode": mode, "expires": expires}
        with open_requester(config, None, broker, requires_broker=True) as requester:
            requester.send_changes([name], control.Enrol, **fields, **select_override(override))

    @app.command("list")
    def list_speakers(
        store: StoreOption = None, broker: ViaBrokerOption = None, config: ConfigOption = None
    ) -> None:
        """Print name, status, number of calls, last change and expiry."""
        with open_requester(config, store, broker) as requester:
            for info in requester.iter_speakers(watchlist=watchlist):
                updated, expires = format_time(info.updated), format_time(info.expires) or "never"
                print(quote_name(info.speaker), info.status, info.calls, updated, expires)

    @app.command("show")
    def show_speaker(
        name: NameArgument,
        store: StoreOption = None,
        broker: ViaBrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Print one record as JSON, with its call ids and any lockout."""
        with open_requester(config, store, broker) as requester:
            (info,) = requester.query_speaker(name, control.Inspect, watchlist=watchlist).speakers
        fields = msgspec.to_builtins(info)
        time_keys = "created", "updated", "expires", "locked_until"
        times = {key: format_time(fields[key]) for key in time_keys}
        print(json.dumps(fields | times, indent=2))

    @app.command("export")
    def export_speakers(
        file: Annotated[Path, Argument(metavar="FILE", help="A new file. It will contain speech.")],
        names: Annotated[list[str] | None, Argument(metavar="[NAME]...")] = None,
        store: StoreOption = None,
        broker: ViaBrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Write these names, or all, to a file for import."""
        with open_requester(config, store, broker) as requester:
            names = names or [info.speaker for info in requester.iter_speakers(watchlist=watchlist)]
            replies = (
                requester.query_speaker(name, control.Export, watchlist=watchlist)
                for name in track(names, "Exporting")
            )
            record_count = write_records(file, (reply.record for reply in replies if reply.record))
        log.info("wrote %d records to %s", record_count, file)

    @app.command("import")
    def import_speakers(
        file: Annotated[Path, Argument(metavar="FILE", help="A file from export.")],
        add: AddOption = False,
        replace: ReplaceOption = False,
        override: OverrideOption = False,
        model: EnrollmentModelOption = None,
        store: StoreOption = None,
        broker: ViaBrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Enroll from an export file. A file with an invalid line changes nothing."""
        mode = select_mode(add=add, replace=replace)
        record_count = sum(1 for _ in read_records(file, watchlist=watchlist))  # validates the file
        with open_requester(config, store, broker, model, creates_store=True) as requester:
            progress = track(range(record_count), "Importing")
            for _, record in zip(progress, read_records(file, watchlist=watchlist), strict=False):
                requester.send_change(
                    record.speaker,
                    control.Import,
                    record=record,
                    mode=mode,
                    **select_override(override),
                )

    @app.command("expire")
    def set_expiry(
        names: NamesArgument,
        days: Annotated[
            float | None, Option("--in", min=0, metavar="DAYS", help="From now; 0 is immediately.")
        ] = None,
        never: Annotated[bool, Option("--never", help="Remove the expiry.")] = False,
        store: StoreOption = None,
        broker: ViaBrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Set when voiceprints are deleted."""
        if never == (days is not None):
            raise BadInput("give either --in DAYS or --never")
        expires = compute_expiry(days)
        with open_requester(config, store, broker) as requester:
            requester.send_changes(names, control.Expire, watchlist=watchlist, expires=expires)

    @app.command("delete")
    def delete_speakers(
        names: NamesArgument,
        store: StoreOption = None,
        broker: ViaBrokerOption = None,
        config: ConfigOption = None,
    ) -> None:
        """Delete voiceprints, and the speech and history stored with them."""
        with open_requester(config, store, broker) as requester:
            requester.send_changes(names, control.Delete, watchlist=watchlist)

    return app


speakers_app = _build_command_group(
    "Enroll, list, export, unlock, opt out and delete speakers.", watchlist=False
)
watchlist_app = _build_command_group(
    "Manage the known fraudsters that every call is screened for.", watchlist=True
)


@speakers_app.command("opt-out")
def opt_out_speakers(
    names: NamesArgument,
    store: StoreOption = None,
    broker: ViaBrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """Delete any voiceprint, and refuse later enrollments."""
    with open_requester(config, store, broker) as requester:
        requester.send_changes(names, control.OptOut)


@speakers_app.command("opt-in")
def opt_in_speakers(
    names: NamesArgument,
    store: StoreOption = None,
    broker: ViaBrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """Allow enrollment again. The old voiceprint is not restored."""
    with open_requester(config, store, broker) as requester:
        requester.send_changes(names, control.OptIn)


@speakers_app.command("unlock")
def unlock_speakers(
    names: NamesArgument,
    store: StoreOption = None,
    broker: ViaBrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """End any lockout, and stop counting earlier failed attempts."""
    with open_requester(config, store, broker) as requester:
        requester.send_changes(names, control.Unlock)


def print_audit_log(
    speaker: Annotated[str | None, Option(metavar="NAME", help="Only this speaker's.")] = None,
    session: Annotated[str | None, Option(metavar="ID", help="Only this session's.")] = None,
    kind: Annotated[str | None, Option(help="Such as decision, enrol or delete.")] = None,
    since: Annotated[
        datetime | None, Option(metavar="DATE", help="From this time, in UTC.")
    ] = None,
    store_url: StoreOption = None,
    config: ConfigOption = None,
) -> None:
    """Print the audit log of changes and decisions as JSON lines, oldest first."""
    start_time = since.replace(tzinfo=UTC).timestamp() if since else 0
    filters = {"speaker": speaker, "session": session, "kind": kind}
    with open_store(config, store_url) as store:
        for record in store.audit.iter_records(since=start_time, **filters):
            print(json.dumps(msgspec.structs.asdict(record) | {"time": format_time(record.time)}))
