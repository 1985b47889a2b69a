"""Large networks training 650 parameters: a node's traffic and time beside the graph's shape.

All nodes share this machine, so the time an iteration is also given divided by their number.
"""

from dasgd_node.topology.reading import load_topology
from scripts.speed.bench import Bench
from scripts.speed.cases.iteration import trivial_network
from scripts.speed.markdown import Cells, megabytes, percent, seconds
from scripts.speed.network import Network, per_iteration
from scripts.speed.processes import Row

GRAPHS = ("ring", "exponential")
ITERATIONS = 20


def run(bench: Bench) -> None:
    sizes = {"launch": bench.options.launched, "simulate": bench.options.simulated}
    for graph in GRAPHS:
        for command, counts in sizes.items():
            for count in counts:
                labels = {"graph": graph, "command": command, "nodes": count}
                bench.measure(labels, _train, graph, command, count)


def _train(bench: Bench, graph: str, command: str, count: int) -> Row:
    topology = trivial_network(count, graph, "narrow", bench.options.iterations or ITERATIONS)
    with bench.crew(f"{graph}-{count}") as crew:
        network = Network(crew, topology)
        network.start(command)
        trained = network.finish() | per_iteration(network.rows.values())
    weights = load_topology(network.file).weights
    return trained | {"degree": max(map(len, weights.rows.values())), "diameter": weights.diameter}


def table(rows: list[Row]) -> list[Cells]:
    lines = []
    for row in rows:
        kilobytes, ms = row["iteration_bytes"] / 1000, 1000 * row["iteration_seconds"]
        lines.append(
            {
                "Graph": row["graph"],
                "Nodes": f"{row['nodes']} ({row['command']})",
                "Degree": row["degree"],
                "Diameter": row["diameter"],
                "kB a node and iteration": f"{kilobytes:,.1f}",
                "kB / (degree x diameter)": f"{kilobytes / row['degree'] / row['diameter']:.1f}",
                "ms an iteration": f"{ms:,.1f}",
                "ms / nodes": f"{ms / row['nodes']:.2f}",
                "Whole command, s": seconds(row["seconds"]),
                "MB sent": megabytes(row["bytes"]),
                "Score": percent(row["accuracy"]),
            }
        )
    return lines
