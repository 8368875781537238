"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DataDirectoryArgument = Annotated[Path, Argument(metavar="DIR", help="A data directory.")]
ModelOption = Annotated[Path, Option("--model", help="A model file.")]
OptionalModelOption = Annotated[Path | None, Option("--model", help="A model file.")]
ConfigOption = Annotated[Path | None, Option("--config", help="A TOML file of settings.")]
BrokerOption = Annotated[
    str | None,
    Option("--broker", metavar="URL", help="amqp:// or amqps://; separate several with commas."),
]
StoreOption = Annotated[
    str | None, Option("--store", metavar="URL", help="sqlite:///path or postgresql://...")
]
SecondsOption = Annotated[
    float | None, Option(min=0, help="Truncate each test call to this many seconds.")
]
FalseAcceptRateOption = Annotated[
    float | None, Option(help="Fraction of impostor calls that may be accepted, such as 0.01.")
]
SilenceOption = Annotated[
    list[str] | None, Option(help="An additional silence label or shell pattern. Repeatable.")
]
RulesOption = Annotated[
    Path | None, Option(help="Word-confidence rules to use instead of the model's.")
]
