"""A private RabbitMQ node on loopback, which uses one directory and exits with its parent."""

import asyncio
import fcntl
import logging
import os
import secrets
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

lazy import rattler

from phonoprint.daemon.local.child_process import ChildProcessGroup, allocate_port
from phonoprint.daemon.polling import poll_until
from phonoprint.errors import BrokerError

log = logging.getLogger(__name__)

DEBIAN_SERVER_PATH = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
_USERNAME = "phonoprint"
_START_TIMEOUT_SECONDS = 120
_AMQP_PROTOCOL_HEADER = b"AMQP\0\0\x09\x01"
_EPMD_NAMES_REQUEST = b"\0\1n"
_ERLANG_FLAGS = (
    "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
    "-kernel inet_dist_use_interface {127,0,0,1}"
)


def find_server() -> Path | None:
    """Return the path of the system's rabbitmq-server, or None if it is not installed."""
    path = shutil.which("rabbitmq-server")
    # Debian's wrapper in /usr/sbin runs only for root and the rabbitmq user.
    if (path is None or path.startswith(("/usr/sbin/", "/sbin/"))) and DEBIAN_SERVER_PATH.exists():
        return DEBIAN_SERVER_PATH
    return Path(path) if path else None


def install_server() -> Path:
    """Return the path of conda-forge's rabbitmq-server 4, or raise BrokerError.

    The first call installs it in the user's cache. A file lock serializes concurrent calls.
    """
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache_directory / "phonoprint" / "rabbitmq-4"
    completion_marker = prefix / ".complete"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not completion_marker.exists():
            log.info("installing RabbitMQ from conda-forge into %s", prefix)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                asyncio.run(_install_packages(prefix))
            except Exception as error:  # rattler's errors share no base class
                raise BrokerError(
                    f"cannot install RabbitMQ from conda-forge: {error}. "
                    "Put rabbitmq-server on PATH instead."
                ) from None
            completion_marker.touch()
    return prefix / "bin" / "rabbitmq-server"


async def _install_packages(prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        ["rabbitmq-server >=4,<5"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, show_progress=False)


class ClusterEnvironment:
    """The executables, secrets and Erlang port mapper (epmd) that a cluster's nodes share."""

    def __init__(self, directory: Path, server_path: Path | None) -> None:
        self._directory = directory.absolute()
        self._directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.server_path = (server_path or find_server() or install_server()).absolute()
        self._load_or_create_secret(".erlang.cookie")
        self.password = self._load_or_create_secret("password")
        self._epmd_port = allocate_port()
        self._epmd: ChildProcessGroup | None = None
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RABBITMQ_", "ERL_"))
        } | {
            "PATH": f"{self.server_path.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "HOME": str(self._directory),
            "LC_ALL": "C.UTF-8",
            "ERL_AFLAGS": _ERLANG_FLAGS,
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_CRASH_DUMP_SECONDS": "0",
        }

    def start_port_mapper(self) -> None:
        """Start epmd unless it is running, and wait until it responds."""
        if not (self._epmd and self._epmd.is_running):
            log_path = self._directory / "epmd.log"
            self._epmd = ChildProcessGroup(["epmd"], log_path, self.variables)
            _wait_for_response(self._epmd, self._epmd_port, _EPMD_NAMES_REQUEST, log_path)

    def stop_port_mapper(self) -> None:
        """Kill epmd if it was started."""
        if self._epmd:
            self._epmd.kill()

    def _load_or_create_secret(self, file_name: str) -> str:
        path = self._directory / file_name
        if not path.exists():
            path.touch(0o600)
            path.write_text(secrets.token_hex(16))
        return path.read_text()


class PrivateBroker:
    """One RabbitMQ node, which restarts with the same ports and data.

    `config` is appended to its rabbitmq.conf. `server_path` defaults to the system's server, then
    to conda-forge's. The nodes of a cluster share a `cluster` and differ in `name`.
    `environment` contains the variables with which rabbitmqctl connects to the node.
    """

    def __init__(
        self,
        directory: Path,
        *,
        server_path: Path | None = None,
        config: str = "",
        name: str = "rabbit",
        cluster: ClusterEnvironment | None = None,
    ) -> None:
        self._cluster = cluster or ClusterEnvironment(directory, server_path)
        self._is_standalone = cluster is None
        self._config = config
        self._server: ChildProcessGroup | None = None
        self.directory = directory.absolute()
        self.server_path = self._cluster.server_path
        self.log_path = self.directory / "rabbitmq.log"
        self.node_name = f"{name}@localhost"
        self.port = allocate_port()
        self.url = f"amqp://{_USERNAME}:{self._cluster.password}@127.0.0.1:{self.port}/%2F"
        self.environment = self._cluster.variables | {
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(allocate_port()),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            # Makes the start script exec the Erlang VM instead of running it as a child.
            "RABBITMQ_ALLOW_INPUT": "1",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-noinput",
        }

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._server is not None and self._server.is_running

    def start(self) -> None:
        """Start the node and wait until it accepts connections, or raise BrokerError."""
        try:
            if not (self._server and self._server.is_running):
                self._cluster.start_port_mapper()
                self._write_config()
                self._server = ChildProcessGroup(
                    [self.server_path], self.log_path, self.environment
                )
            _wait_for_response(self._server, self.port, _AMQP_PROTOCOL_HEADER, self.log_path)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Shut the node down gracefully."""
        try:
            if self._server:
                self._server.stop()
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the node, which simulates a crash."""
        if self._server:
            self._server.kill()
        if self._is_standalone:
            self._cluster.stop_port_mapper()

    def _write_config(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        path = self.directory / "rabbitmq.conf"
        path.touch(0o600)
        path.write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"default_user = {_USERNAME}\n"
            f"default_pass = {self._cluster.password}\n"
            f"{self._config}\n"
        )


def _wait_for_response(
    server: ChildProcessGroup, port: int, request: bytes, log_path: Path
) -> None:
    """Wait until `server` responds to `request`; raise BrokerError if it exits or times out."""

    def is_responding() -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as connection:
            connection.sendall(request)
            return bool(connection.recv(4096))
        return False

    has_finished = poll_until(
        lambda: not server.is_running or is_responding(), _START_TIMEOUT_SECONDS
    )
    if not (has_finished and server.is_running):
        lines = log_path.read_text(errors="replace").splitlines()
        causes = "\n".join([line for line in lines if "[error]" in line][:10] or lines[-10:])
        raise BrokerError(f"the private RabbitMQ did not start. From {log_path}:\n{causes}")
