"""A node's health and Prometheus metrics, served over plain HTTP beside it."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dasgd_node.errors import InputError
from dasgd_node.topology.peers import split_address
from dasgd_node.transport import node_pb2 as pb

if TYPE_CHECKING:
    from _typeshed.wsgi import StartResponse, WSGIApplication, WSGIEnvironment

ALIVE, READY = "/healthz", "/readyz"
STATES = ("loading", "waiting", "training", "settling", "relaying", "finishing", "finished")


def health_page(status: Callable[[], pb.StatusReply]) -> WSGIApplication:
    """For probes that hold no certificate. It tells nothing but yes or no."""

    def page(request: WSGIEnvironment, start: StartResponse) -> list[bytes]:
        now = status()
        # A node that waits for its peers is alive: restarting it would not bring them.
        verdicts = {
            ALIVE: not now.hung,
            READY: not now.hung and now.state not in ("loading", "waiting"),
        }
        verdict = verdicts.get(request["PATH_INFO"])
        answer = {True: "200 OK", False: "503 Service Unavailable", None: "404 Not Found"}[verdict]
        start(answer, [("Content-Type", "text/plain")])
        return [f"{answer}\n".encode()]

    return page


def metrics_page(status: Callable[[], pb.StatusReply]) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(status))
    ProcessCollector(registry=registry)
    page: WSGIApplication = make_wsgi_app(registry)
    return page


class _NodeCollector(Collector):
    """Reads the status at each scrape, so that training pays nothing between scrapes."""

    def __init__(self, status: Callable[[], pb.StatusReply]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()

        def gauge(name: str, about: str, value: float) -> Metric:
            family = GaugeMetricFamily(f"dasgd_{name}", about, labels=["peer"])
            family.add_metric([status.peer], value)
            return family

        def gauges(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
            family = GaugeMetricFamily(f"dasgd_{name}", about, labels=["peer", label])
            for key, value in values.items():
                family.add_metric([status.peer, key], value)
            return family

        yield gauge("iteration", "Iterations so far.", status.iteration)
        yield gauge("epoch", "Passes over the data so far.", status.epoch)
        yield gauge("members", "Peers that this node reaches, with itself.", len(status.members))
        yield gauge("hung", "1 if one computation has outlasted busy_timeout.", status.hung)
        if status.HasField("last_iteration"):
            yield gauge("last_iteration", "Where the run will end.", status.last_iteration)
        if status.HasField("stepsize"):
            yield gauge("stepsize", "The latest stepsize.", status.stepsize)
        if status.HasField("loss"):
            yield gauge("loss", "The loss on this node's latest batch.", status.loss)
        if status.HasField("epsilon"):
            yield gauge("epsilon", "A bound on what this run has spent so far.", status.epsilon)
        states = {state: state == status.state for state in STATES}
        yield gauges("state", "1 for the node's state.", "state", states)
        links = {peer: why == "up" for peer, why in status.links.items()}
        yield gauges("link_up", "1 if the link to a neighbour is up.", "neighbour", links)
        yield gauges("score", "The latest network-wide evaluation.", "name", status.scores)
        sent = CounterMetricFamily("dasgd_sent_bytes", "Sent to neighbours.", labels=["peer"])
        sent.add_metric([status.peer], status.bytes_sent)
        yield sent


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
def serving(page: WSGIApplication, address: str, what: str) -> Iterator[None]:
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
