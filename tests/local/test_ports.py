"""Concurrent processes, such as xdist workers, never allocate the same port."""

import socket
import subprocess
import sys

from phonoprint.daemon.local.child_process import allocate_port

# Its first random draw is the port in argv[1].
ALLOCATION_SCRIPT = """
import secrets, sys
from phonoprint.daemon.local import child_process
draws, randbelow = [int(sys.argv[1]) - child_process._MIN_PORT], secrets.randbelow
secrets.randbelow = lambda limit: draws.pop() if draws else randbelow(limit)
print(child_process.allocate_port())
"""


def test_an_allocated_port_is_reserved_although_no_server_listens_on_it():
    port = allocate_port()
    output = subprocess.check_output([sys.executable, "-c", ALLOCATION_SCRIPT, str(port)])
    assert int(output) != port
    socket.create_server(("127.0.0.1", port)).close()
