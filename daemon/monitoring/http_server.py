"""Serves `/metrics`, `/healthz` (liveness of the supervisor) and `/readyz` (worker readiness)."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from phonoprint.errors import BadInput


def start_http_server(
    host: str,
    port: int,
    registry: CollectorRegistry,
    *,
    check_liveness: Callable[[], list[str]],
    check_readiness: Callable[[], list[str]],
) -> ThreadingHTTPServer:
    """Serve on a daemon thread. Each check returns its errors, which cause status 503.

    Raise `BadInput` if the address cannot be bound.
    """
    checks = {"/healthz": check_liveness, "/readyz": check_readiness}

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            content_type = "text/plain; charset=utf-8"
            status, body = HTTPStatus.NOT_FOUND, b"not found\n"
            if path == "/metrics":
                content_type = CONTENT_TYPE_LATEST
                status, body = HTTPStatus.OK, generate_latest(registry)
            elif path in checks:
                errors = checks[path]()
                status = HTTPStatus.SERVICE_UNAVAILABLE if errors else HTTPStatus.OK
                body = "".join(f"{line}\n" for line in errors or ["ok"]).encode()
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise BadInput(
            f"cannot serve metrics on {host}:{port}: {error.strerror}; set metrics_port"
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
