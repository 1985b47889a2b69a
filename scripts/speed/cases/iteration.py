"""An iteration at 37,500 parameters with a trivial gradient, on a ring of five.

dasgd uses TLS, and NVFlare's simulator does not. Neither side evaluates in the timed span.
"""

from scripts.speed.bench import PEER_PROGRAMS, PEERS, PROGRAMS, Bench
from scripts.speed.markdown import Cells, times
from scripts.speed.network import Network, per_iteration
from scripts.speed.processes import ROOT, Failed, Row, Tail

METHODS = ("auto", "paper", "gradient-tracking")
NVFLARE = "NVFlare gradient tracking"
BATCH_SIZE = 8
# Some seconds of each side's time.
ITERATIONS, NVFLARE_ITERATIONS = 1000, 150


def trivial_network(count: int, graph: str, data: str, iterations: int) -> Row:
    return {
        "peers": [{"id": f"n{index}", "device": "cpu"} for index in range(count)],
        "graph": graph,
        "model": {"factory": f"{PROGRAMS}.trivial:model"},
        "data": {"factory": f"{PROGRAMS}.trivial:{data}"},
        "training": {
            "iterations": iterations,
            "batch_size": BATCH_SIZE,
            "evaluate_every": iterations + 1,
        },
    }


def run(bench: Bench) -> None:
    for method in METHODS:
        bench.measure({"system": f"dasgd {method}"}, _dasgd, method)
    bench.measure({"system": NVFLARE}, _nvflare)


def _dasgd(bench: Bench, method: str) -> Row:
    topology = trivial_network(PEERS, "ring", "wide", bench.options.iterations or ITERATIONS)
    # On data this easy the paper's beta raises the stepsize until the run diverges.
    algorithm = {"name": method, "beta": 1.001} if method == "paper" else method
    with bench.crew(method) as crew:
        network = Network(crew, topology | {"algorithm": algorithm})
        network.start()
        return network.finish() | per_iteration(network.rows.values())


def _nvflare(bench: Bench) -> Row:
    iterations = bench.options.iterations or NVFLARE_ITERATIONS
    with bench.crew("nvflare") as crew:
        job = bench.options.peers, "-m", f"{PEER_PROGRAMS}.nvflare_job"
        arguments = PEERS, BATCH_SIZE, iterations, crew.folder
        crew.start("job", *job, *arguments, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
        seconds = crew.wait()
    nodes = [list(Tail(crew.folder / f"n{index}.jsonl").new()) for index in range(PEERS)]
    if any(len(rows) != iterations for rows in nodes):
        raise Failed(f"not all sites ran {iterations} iterations (see {crew.folder})")
    return {"seconds": seconds, "iterations": iterations, **per_iteration(nodes)}


def table(rows: list[Row]) -> list[Cells]:
    theirs = next((row["iteration_seconds"] for row in rows if row["system"] == NVFLARE), None)
    return [
        {
            "System": row["system"],
            "ms an iteration": f"{1000 * row['iteration_seconds']:.2f}",
            "kB a node and iteration": f"{row['iteration_bytes'] / 1000:,.0f}",
            "NVFlare's time / this": times(theirs / row["iteration_seconds"]) if theirs else "",
        }
        for row in rows
    ]
