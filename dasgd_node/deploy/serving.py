"""A small HTTP server beside a node."""

import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIApplication

from dasgd_node.errors import InputError
from dasgd_node.topology.peers import split_address

Application = WSGIApplication


class _Handler(WSGIRequestHandler):
    # A client that says nothing must not keep its thread.
    timeout = 10

    def log_message(self, *_: object) -> None:
        """Probes come every few seconds, and would bury the node's log."""


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        """Leaves out the base class's reverse lookup, which stalls where DNS is down."""
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = "dasgd", self.socket.getsockname()[1]
        self.setup_environ()

    def handle_error(self, *_: object) -> None:
        """A client that hangs up or times out is not the node's trouble."""


@contextmanager
def serving(page: Application, address: str, what: str) -> Iterator[None]:
    try:
        server = _Server(*split_address(address))
    except OSError as error:
        raise InputError(f"cannot serve {what} on {address}: {error.strerror}") from None
    with server:
        server.set_app(page)
        threading.Thread(target=server.serve_forever, name=f"dasgd-{what}", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
