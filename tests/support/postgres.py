"""A private PostgreSQL server for tests and benchmarks."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from phonoprint.daemon.local.child_process import ChildProcessGroup, allocate_port
from phonoprint.daemon.polling import poll_until


def find_postgres():
    """Return the directory of PostgreSQL's server programs, or None."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    return Path(initdb).parent if initdb else None


class PrivatePostgres:
    """A server that listens on loopback only, and restarts with the same port and data."""

    def __init__(self, directory, options=()):
        self.directory = Path(directory).absolute()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = allocate_port()
        self._password = secrets.token_hex(16)
        self._server_url = f"postgresql://phonoprint:{self._password}@127.0.0.1:{self.port}"
        self.url = f"{self._server_url}/postgres"
        self._bin_directory, self._options = find_postgres(), options
        self._log_path = self.directory / "postgres.log"
        self._home_directory = self._server = None
        self._command_prefix = []

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        if self._home_directory not in (None, self.directory):
            shutil.rmtree(self._home_directory)

    @property
    def data_directory(self):
        return self._home_directory / "data"

    def start(self):
        """Start the server, and wait until it accepts connections."""
        if self._home_directory is None:
            self._initialize_cluster()
        if not poll_until(self._try_start, timeout_seconds=60, interval_seconds=0.1):
            raise RuntimeError(f"PostgreSQL did not start:\n{self._log_path.read_text()[-2000:]}")

    def stop(self):
        """Shut the server down cleanly."""
        if self._server:
            self._server.stop(signal.SIGINT)

    def kill(self):
        """Crash the server. Its children exit immediately, and the next start replays the WAL."""
        if self._server:
            self._server.stop(signal.SIGQUIT)

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self._server_url}/{name}"

    def _initialize_cluster(self):
        self._home_directory = self.directory
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root, and no other user can enter root's directories.
            owner = pwd.getpwnam("nobody")
            self._home_directory = Path(tempfile.mkdtemp(prefix="phonoprint-postgres-"))
            os.chown(self._home_directory, owner.pw_uid, owner.pw_gid)
            ids = [f"--reuid={owner.pw_uid}", f"--regid={owner.pw_gid}", "--clear-groups"]
            self._command_prefix = ["setpriv", *ids]
        password_path = self._home_directory / "password"
        password_path.write_text(self._password)
        command = [*self._build_command("initdb"), f"--pwfile={password_path}", "-U", "phonoprint"]
        command += ["-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(command, check=True, capture_output=True, cwd="/")
        password_path.unlink()

    def _build_command(self, program):
        return [*self._command_prefix, self._bin_directory / program, "-D", self.data_directory]

    def _try_start(self):
        # After a kill, a new server exits while children of the old one are still running.
        if not (self._server and self._server.is_running):
            self.kill()
            command = [*self._build_command("postgres"), *self._options]
            command += ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
            self._server = ChildProcessGroup(command, self._log_path)
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True
