"""A loopback TCP proxy that can blackhole its connections, as a firewall that drops state does."""

import socket
import threading
from contextlib import suppress


class TcpProxy:
    """Forwards connections from its `port` to `target_port`."""

    def __init__(self, target_port):
        self._target_address = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        _, self.port = self._listener.getsockname()
        self._sockets, self._blackholed_sockets = [], set()

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        for open_socket in (self._listener, *self._sockets):
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def blackhole_connections(self):
        """Discard all further data and shutdowns on the open connections, in both directions."""
        self._blackholed_sockets.update(self._sockets)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    upstream = socket.create_connection(self._target_address)
                except OSError:
                    client.close()
                    continue
                self._sockets += [client, upstream]
                for source, destination in ((client, upstream), (upstream, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(
                        target=self._forward_data, args=(source, destination), daemon=True
                    ).start()

    def _forward_data(self, source, destination):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._blackholed_sockets:
                    destination.sendall(data)
        if source not in self._blackholed_sockets:
            with suppress(OSError):
                destination.shutdown(socket.SHUT_RDWR)
