"""Flower's time to a target accuracy, through its gRPC API."""

import os
from contextlib import suppress

from scripts.speed.bench import PEER_PROGRAMS, SEED, Bench
from scripts.speed.processes import HOST, Failed, Overdue, Row, Tail, free_ports
from scripts.speed.relay import Link, relaying
from scripts.speed.works import Work


def flower_to_target(bench: Bench, work: Work, rate: float, link: Link | None = None) -> Row:
    shards, rounds = bench.shards(work.data), bench.options.rounds
    target = bench.options.target or work.target
    threads = max(1, len(os.sched_getaffinity(0)) // len(shards))
    server, client = (
        (bench.options.peers, "-m", f"{PEER_PROGRAMS}.flower_{role}")
        for role in ("server", "client")
    )
    rows: list[Row] = []
    with relaying(link) as relay, bench.crew(f"flower-{work.data}", weighs=True) as crew:
        (port,) = free_ports(1)
        tail = Tail(file := crew.folder / "rounds.jsonl")
        crew.start("server", *server, f"{HOST}:{port}", len(shards), rounds, file)
        for index, shard in enumerate(shards):
            address = f"{HOST}:{relay.port(shard.stem, 'server', port) if relay else port}"
            arguments = address, work.model, shard, rate, threads, SEED + index
            crew.start(shard.stem, *client, *arguments)

        def done() -> bool:
            rows.extend(tail.new())
            return bool(rows) and (rows[-1]["accuracy"] >= target or len(rows) == rounds)

        with suppress(Overdue):
            crew.until(done)
        crew.take_census()
    if not rows:
        raise Failed(f"no round ended (see {crew.folder})")
    last = next((row for row in rows if row["accuracy"] >= target), rows[-1])
    return {
        "target": target,
        "rate": rate,
        "reached": last["accuracy"] >= target,
        "seconds": last["time"] - crew.started,
        "epochs": last["round"],
        "accuracy": last["accuracy"],
        "accuracies": [row["accuracy"] for row in rows],
        "bytes": last["bytes"],
        "first_step": rows[0]["first_step"] - crew.started,
        "peak_pss": crew.peak_pss,
    }
