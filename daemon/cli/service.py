"""Commands that run the service or connect to it: serve, replay, tail, demo and repartition."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from phonoprint.daemon.cli.offline import load_model, print_lines
from phonoprint.daemon.cli.options import (
    BrokerOption,
    ConfigOption,
    DataDirectoryArgument,
    FalseAcceptRateOption,
    OptionalModelOption,
    RulesOption,
    SecondsOption,
    StoreOption,
)
lazy from phonoprint.daemon.client import Client
lazy from phonoprint.daemon.local.demo import run_demo
lazy from phonoprint.daemon.runtime.supervisor import Supervisor
lazy from phonoprint.daemon.settings import load_settings
lazy from phonoprint.daemon.startup import prepare_deployment
lazy from phonoprint.daemon.tools.repartition import change_partitions
lazy from phonoprint.daemon.tools.replay import replay_trials, replay_words
lazy from phonoprint.daemon.tools.tail import print_results
lazy from phonoprint.folder import DataFolder
lazy from phonoprint.schemas.codec import JSON, MSGPACK

log = logging.getLogger(__name__)
SpeedOption = Annotated[float, Option(min=0, help="Playback rate: 1 is real time, 0 is unlimited.")]


def serve(
    model: OptionalModelOption = None,
    store: StoreOption = None,
    broker: BrokerOption = None,
    config: ConfigOption = None,
    false_accept_rate: FalseAcceptRateOption = None,
    word_threshold: Annotated[
        float | None, Option(help="Minimum confidence of an accepted word.")
    ] = None,
    rules: RulesOption = None,
    partitions: Annotated[int | None, Option(help="The same on every host.")] = None,
    phone_workers: Annotated[int | None, Option(help="Processes on this host.")] = None,
    fusion_workers: Annotated[int | None, Option(help="Processes on this host.")] = None,
    metrics_host: Annotated[str | None, Option(help="Loopback by default.")] = None,
    metrics_port: Annotated[
        int | None, Option(help="9464 by default; 0 selects a free port.")
    ] = None,
) -> None:
    """Run and supervise the workers until SIGTERM."""
    flags = dict(locals())
    settings = load_settings(**flags)
    prepare_deployment(settings, load_model(settings.model, settings.rules))
    Supervisor(settings).run()


def replay(
    directory: DataDirectoryArgument,
    broker: BrokerOption = None,
    speed: SpeedOption = 1.0,
    seconds: SecondsOption = None,
    words: Annotated[bool, Option(help="Play the words even if there are trials.")] = False,
    json: Annotated[bool, Option(help="Send JSON, not msgpack.")] = False,
    config: ConfigOption = None,
) -> None:
    """Play a data directory as live calls. Prints what score or confidence prints."""
    data_directory = DataFolder(directory)
    settings = load_settings(config, broker=broker)
    words = words or (not data_directory.find_file("trials") and bool(data_directory.utterances))
    with Client(settings, content_type=JSON if json else MSGPACK) as client:
        if words:
            print_lines(replay_words(client, data_directory, speed))
        else:
            print_lines(replay_trials(client, data_directory, speed, seconds))


def tail(
    broker: BrokerOption = None,
    only: Annotated[
        list[str] | None,
        Option(help="decision, update, summary, confidences or alert. Repeatable."),
    ] = None,
    json: Annotated[bool, Option(help="One JSON object a line.")] = False,
    count: Annotated[int | None, Option(min=1, help="Stop after this many results.")] = None,
    config: ConfigOption = None,
) -> None:
    """Print live results without consuming them from the result queues."""
    result_types = only or ["decision", "confidences", "alert"]
    print_results(load_settings(config, broker=broker), result_types, json, count)


def demo(
    corpus: Annotated[
        Path | None, Option(help="Real speech: a directory with calls/ and words/.")
    ] = None,
    speed: SpeedOption = 4.0,
) -> None:
    """Run the whole service on a private broker."""
    run_demo(corpus, speed)


def repartition(
    partitions: Annotated[int, Argument(help="The new number of partitions.")],
    store: StoreOption = None,
    broker: BrokerOption = None,
    config: ConfigOption = None,
) -> None:
    """Change the partition count of a stopped service."""
    change_partitions(load_settings(config, broker=broker, store=store, partitions=partitions))
    log.info("now set partitions = %d on every host, and start serve", partitions)
