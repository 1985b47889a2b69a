"""Nodes in threads of the test's process, over real sockets. This spares importing torch again."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.node.life import Setup
from dasgd_node.node.networked import run_networked
from dasgd_node.objective.task import Given
from dasgd_node.topology.reading import load_topology
from tests.harness import eventually, with_addresses, write_topology

ENDLESS = {"training": {"iterations": 10**6}, "algorithm": {"settle": False}}


def prepared(folder, document):
    """The path of a topology file with loopback addresses, and certificates beside it."""
    path = write_topology(folder, with_addresses(document))
    make_certificates(folder / "certs", load_topology(path).ids)
    return path


class Threads:
    """Nodes pause at iteration 3 until `release`, so that they cost no CPU and cannot finish."""

    def __init__(self, path, pool, given):
        self.topology, self.out = load_topology(path), path.parent / "out"
        self.nodes, self.leaving = {}, threading.Event()
        self._pool, self._given, self._futures = pool, given, []
        self._released, self._paused = threading.Event(), set()

    def start(self, *ids):
        for peer in ids:
            setup = Setup(self.topology, peer, self.out, self._given(), self._pace)

            def watch(node, peer=peer):
                self.nodes[peer] = node

            self._futures.append(
                self._pool.submit(run_networked, setup, self.leaving.is_set, watch)
            )

    def until(self, condition, what):
        def met():
            for future in self._futures:
                if future.done():
                    future.result()
            return condition()

        return eventually(met, what)

    def until_paused(self):
        self.until(lambda: len(self._paused) == len(self._futures), "the nodes to train")

    def release(self):
        self._released.set()

    def finish(self):
        self.release()
        for future in self._futures:
            future.result(timeout=240)

    def _pace(self, row):
        while row["iteration"] >= 3 and not (self._released.is_set() or self.leaving.is_set()):
            self._paused.add(row["peer"])
            time.sleep(0.05)


@contextmanager
def running(path, *ids, given=Given):
    with ThreadPoolExecutor(16) as pool:
        network = Threads(path, pool, given)
        try:
            network.start(*ids or network.topology.ids)
            yield network
        finally:
            network.leaving.set()
