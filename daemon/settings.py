"""Settings from a TOML file, then the environment, then flags; the later source wins."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from phonoprint.errors import BadFile, BadInput
from phonoprint.formats.text import read_text
from phonoprint.schemas.messages import Route
from phonoprint.schemas.routing import DEFAULT_NAMESPACE, BrokerNames
from phonoprint.workers.bridge.config import BridgeConfig
from phonoprint.workers.policy import Duration, Policy

_ENVIRONMENT_PREFIX = "PHONOPRINT_"
WorkerCount = Annotated[int, Meta(ge=0, le=256)]


class Settings(Policy, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of a deployment and of this host. docs/configuration.md describes each."""

    broker: tuple[str, ...] = ("amqp://localhost",)
    store: str = "sqlite:///phonoprint.db"
    model: str | None = None
    rules: str | None = None
    namespace: Route = DEFAULT_NAMESPACE
    partitions: Annotated[int, Meta(ge=1, le=1024)] = 8
    phone_workers: WorkerCount = 1
    fusion_workers: WorkerCount = 1
    routers: WorkerCount = 1
    control_workers: Annotated[int, Meta(ge=0, le=1)] = 1
    monitor_workers: Annotated[int, Meta(ge=0, le=1)] = 1
    auto_adapt: bool = True
    bridge_workers: WorkerCount = 1  # for each bridge
    bridge: tuple[BridgeConfig, ...] = ()
    result_queues: tuple[Literal["decisions", "confidences", "alerts"], ...] = (
        "decisions",
        "confidences",
        "alerts",
    )
    checkpoint_seconds: Annotated[float, Meta(gt=0, le=600)] = 10.0
    heartbeat_seconds: Annotated[int, Meta(ge=1, le=600)] = 2
    hung_seconds: Duration = 60.0
    audit_days: Annotated[float, Meta(gt=0, le=36_500)] = 365.0
    metrics_host: str = "127.0.0.1"
    metrics_port: Annotated[int, Meta(ge=0, le=65535)] = 9464
    tls_ca_file: str | None = None
    tls_cert_file: str | None = None
    tls_key_file: str | None = None

    def __post_init__(self) -> None:
        bridge_names = [bridge.route for bridge in self.bridge]
        if len(set(bridge_names)) < len(bridge_names):
            raise ValueError(f"each bridge needs a unique name; got {bridge_names}")

    @property
    def names(self) -> BrokerNames:
        """The names of the exchanges and queues in `namespace`."""
        return BrokerNames(self.namespace)

    def __repr__(self) -> str:
        return "Settings(...)"  # the URLs contain passwords


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    """Merge the TOML file `config`, the environment and the `flags` that are not None.

    `PHONOPRINT_X_FILE` names a file that contains setting X. Raise `BadInput` or `BadFile`.
    """
    if config is None and (path := os.environ.get(f"{_ENVIRONMENT_PREFIX}CONFIG")):
        config = Path(path)
    values = _read_config_file(config) if config else {}
    for name in Settings.__struct_fields__:
        variable = _ENVIRONMENT_PREFIX + name.upper()
        if path := os.environ.get(f"{variable}_FILE"):
            values[name] = read_text(Path(path)).strip()
        elif variable in os.environ:
            values[name] = os.environ[variable]
    values.update({name: value for name, value in flags.items() if value is not None})
    try:
        return _convert_values(values)
    except msgspec.ValidationError as error:
        raise BadInput(f"bad setting: {error}") from None


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
        _convert_values(values)
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, RecursionError) as error:
        raise BadFile(path, str(error)) from None
    return values


def _convert_values(values: dict[str, Any]) -> Settings:
    raw_values = {
        name: str(value) if isinstance(value, Path) else value for name, value in values.items()
    }
    for name in ("broker", "result_queues"):
        if isinstance(raw_values.get(name), str):
            raw_values[name] = raw_values[name].replace(",", " ").split()
    return msgspec.convert(raw_values, Settings, strict=False)
