"""A node's status as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dasgd_node.deploy.serving import Application
from dasgd_node.transport import node_pb2 as pb

STATES = ("loading", "waiting", "training", "settling", "relaying", "finishing", "finished")


def metrics_page(status: Callable[[], pb.StatusReply]) -> Application:
    registry = CollectorRegistry()
    registry.register(_NodeCollector(status))
    ProcessCollector(registry=registry)
    page: Application = make_wsgi_app(registry)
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
        states = {state: state == status.state for state in STATES}
        yield gauges("state", "1 for the node's state.", "state", states)
        links = {peer: why == "up" for peer, why in status.links.items()}
        yield gauges("link_up", "1 if the link to a neighbour is up.", "neighbour", links)
        yield gauges("score", "The latest network-wide evaluation.", "name", status.scores)
        sent = CounterMetricFamily("dasgd_sent_bytes", "Sent to neighbours.", labels=["peer"])
        sent.add_metric([status.peer], status.bytes_sent)
        yield sent
