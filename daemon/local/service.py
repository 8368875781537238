"""`phonoprint serve` as a child process, for the demo, tests and benchmarks."""

import os
import subprocess
import sys
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple, Self

from phonoprint.daemon.local.child_process import allocate_port
from phonoprint.daemon.polling import poll_until
from phonoprint.errors import PhonoprintError

CLI_COMMAND = (sys.executable, "-P", "-m", "phonoprint.daemon.cli")
_STOP_TIMEOUT_SECONDS = 30


def build_environment(settings: Mapping[str, object]) -> dict[str, str]:
    """Return this process's environment with `settings` as its only PHONOPRINT_* variables."""
    return {
        name: value for name, value in os.environ.items() if not name.startswith("PHONOPRINT_")
    } | {f"PHONOPRINT_{name.upper()}": str(value) for name, value in settings.items()}


class HttpResponse(NamedTuple):
    """An HTTP status and body, or status 0 and the error message if the request failed."""

    status: int
    text: str


class LocalService:
    """Runs `serve` with `settings` and a free metrics port. Output is appended to `log_path`."""

    def __init__(self, log_path: Path, **settings: object) -> None:
        self.log_path = log_path
        self.settings = {"metrics_port": allocate_port(), **settings}
        self.process: subprocess.Popen[bytes]

    def __enter__(self) -> Self:
        self.start()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the process without waiting for readiness."""
        environment = build_environment(self.settings)
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                [*CLI_COMMAND, "serve"], env=environment, stdout=log_file, stderr=log_file
            )

    def stop(self) -> int:
        """Send SIGTERM, then SIGKILL after 30 s, and return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(_STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def wait_until_ready(self, timeout_seconds: float = 300) -> None:
        """Wait until /readyz returns 200; raise PhonoprintError if `serve` exits or times out."""
        has_finished = poll_until(
            lambda: self.process.poll() is not None or self.get_endpoint("/readyz").status == 200,
            timeout_seconds,
        )
        if not has_finished or self.process.poll() is not None:
            reason = self.get_endpoint("/readyz").text
            raise PhonoprintError(f"serve is not ready: {reason}\n{self.log_path.read_text()}")

    def get_endpoint(self, path: str) -> HttpResponse:
        """Send a GET request for `path` to the metrics port."""
        connection = HTTPConnection("127.0.0.1", int(str(self.settings["metrics_port"])), timeout=5)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return HttpResponse(status=response.status, text=response.read().decode())
        except (OSError, HTTPException) as error:
            return HttpResponse(status=0, text=str(error))
        finally:
            connection.close()
