"""`phonoprint doctor`: check a deployment and suggest remedies."""

from typing import Annotated

from typer import Exit, Option

from phonoprint.daemon.cli.options import (
    BrokerOption,
    ConfigOption,
    OptionalModelOption,
    StoreOption,
)
lazy from phonoprint.daemon.amqp.pika_internals import enable_lazy_decoding
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.daemon.tools.doctor.checks import run_checks
lazy from phonoprint.daemon.tools.doctor.report import Report


def run_doctor(
    config: ConfigOption = None,
    broker: BrokerOption = None,
    store: StoreOption = None,
    model: OptionalModelOption = None,
    exchange: Annotated[
        str | None, Option(help="Also summarize this exchange's messages, to configure a bridge.")
    ] = None,
    seconds: Annotated[
        float, Option(min=0, max=3600, help="Sample each exchange for at most this many seconds.")
    ] = 5.0,
) -> None:
    """Check broker, permissions, topology, store, model and bridges. Status 1 if any fails."""
    settings = load_settings(config, broker=broker, store=store, model=model)
    enable_lazy_decoding()
    report = Report(lambda line: print(line, flush=True))
    run_checks(settings, report, seconds, exchange)
    print(f"{report.failure_count} failed, {report.warning_count} warnings")
    if report.failure_count:
        raise Exit(1)
