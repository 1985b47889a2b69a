"""Run gradient tracking on a ring in NVFlare's simulator."""

import argparse

from nvflare.app_opt.p2p.controllers import DistOptController
from nvflare.app_opt.p2p.types import Config, Neighbor, Network, Node
from nvflare.job_config.api import FedJob

from scripts.speed.peers.nvflare_node import Timed

STEPSIZE = 1e-3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("count", "batch_size", "iterations"):
        parser.add_argument(name, type=int)
    parser.add_argument("out")
    options = parser.parse_args()
    sites = [f"site-{index + 1}" for index in range(options.count)]
    nodes = [
        Node(site, [Neighbor(sites[(index + step) % len(sites)], 1 / 3) for step in (-1, 1)])
        for index, site in enumerate(sites)
    ]
    extra = {"iterations": options.iterations, "stepsize": STEPSIZE}
    job = FedJob(name="ring")
    job.to_server(DistOptController(Config(Network(nodes), extra)))
    for index, site in enumerate(sites):
        job.to(Timed(index, **vars(options)), site)
    return job.simulator_run(f"{options.out}/workspace")


if __name__ == "__main__":
    raise SystemExit(main())
