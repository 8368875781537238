"""Ports and process groups for servers that run as child processes on loopback."""

import os
import secrets
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_MIN_PORT, _PORT_COUNT = 10_000, 22_000
_STOP_TIMEOUT_SECONDS = 30
# The pipe on stdin closes however the parent exits, and the subshell then kills its process group.
_WATCHDOG_SCRIPT = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) & exec "$@" 3<&-'


def allocate_port() -> int:
    """Return an unused loopback port that remains free while its server restarts.

    The port is below the ephemeral range. An abstract Unix socket, bound until this process exits,
    prevents any process from allocating it again.
    """
    while True:
        port = _MIN_PORT + secrets.randbelow(_PORT_COUNT)
        with socket.socket() as probe, socket.socket(socket.AF_UNIX) as lock, suppress(OSError):
            lock.bind(f"\0phonoprint-port-{port}")
            probe.bind(("127.0.0.1", port))
            lock.detach()
            return port


class ChildProcessGroup:
    """Runs `command` in a new process group that is killed when this process exits.

    Output is appended to `log_path`, whose directory is the working directory.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        log_path: Path,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        with log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "watchdog", *command],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                env=environment,
                cwd=log_path.parent,
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        """Send `stop_signal` to the group leader, wait up to 30 s, then kill the group."""
        self.process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the group and reap its leader. Repeated calls have no effect."""
        if self.process.stdin and not self.process.stdin.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.stdin.close()
        self.process.wait()
