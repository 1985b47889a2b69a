"""distilgpt2 with LoRA on three nodes: the checkpoint and the peak RSS, beside plain PEFT's."""

import json
import random
import sys
from pathlib import Path

from scripts.speed.bench import PROGRAMS, SEED, Bench
from scripts.speed.markdown import Cells, mebibytes
from scripts.speed.network import Network
from scripts.speed.processes import Row

MODEL, RANK, PEERS = "distilbert/distilgpt2", 8, ("a", "b", "c")
TEXTS, LENGTH, BATCH_SIZE, ITERATIONS = 200, 64, 8, 8
# Shorter than the run, so that the peak covers a checkpoint of a state in full use.
CHECKPOINT_SECONDS = 2
WORDS = ("the", "a", "river", "town", "old", "runs", "past", "sees", "small", "bridge", "and")


def run(bench: Bench) -> None:
    bench.measure({"model": MODEL}, _compare)


def _made_up(file: Path) -> Path:
    """Every text fills the length, so that all batches on both sides have one shape."""
    draw = random.Random(f"{SEED} {file.name}")
    texts = (" ".join(draw.choices(WORDS, k=LENGTH)) for _ in range(TEXTS))
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return file


def _compare(bench: Bench) -> Row:
    iterations = bench.options.iterations or ITERATIONS
    with bench.crew("dasgd") as crew:
        files = {peer: _made_up(crew.folder / f"{peer}.jsonl") for peer in PEERS}
        topology = {
            "peers": [{"id": p, "device": "cpu", "data": {"path": str(files[p])}} for p in PEERS],
            "graph": "ring",
            "model": {"name": MODEL, "lora": RANK},
            "data": {"name": "text", "max_length": LENGTH},
            "privacy": "trusted",
            "training": {"iterations": iterations, "batch_size": BATCH_SIZE},
            "network": {"checkpoint_every": CHECKPOINT_SECONDS},
        }
        network = Network(crew, topology)
        network.start_nodes(variables={peer: {"OMP_NUM_THREADS": "1"} for peer in PEERS})
        peaks, trained = crew.wait_for_peaks(), network.finish()
    with bench.crew("peft") as crew:
        sizes = RANK, LENGTH, BATCH_SIZE, iterations
        program = sys.executable, "-m", f"{PROGRAMS}.peft_lora", MODEL, files[PEERS[0]]
        crew.start("peft", *program, *sizes, crew.folder / "adapter", OMP_NUM_THREADS="1")
        plain = crew.wait_for_peaks()["peft"]
    checkpoints = network.out.glob("*/checkpoint.safetensors")
    return trained | {
        "node_rss": peaks,
        "peft_rss": plain,
        "checkpoint_bytes": max(file.stat().st_size for file in checkpoints),
        "adapter_bytes": (crew.folder / "adapter" / "adapter_model.safetensors").stat().st_size,
    }


def table(rows: list[Row]) -> list[Cells]:
    lines = []
    for row in rows:
        peak, adapter = max(row["node_rss"].values()), row["adapter_bytes"]
        lines.append(
            {
                "Work": f"{row['model']}, {row['iterations']} iterations",
                "Adapter, MB": f"{adapter / 1e6:.2f}",
                "Checkpoint, MB": f"{row['checkpoint_bytes'] / 1e6:.2f}",
                "Times the adapter": f"{row['checkpoint_bytes'] / adapter:.1f}",
                "Node, MiB": mebibytes(peak),
                "Plain PEFT, MiB": mebibytes(row["peft_rss"]),
                "Times PEFT": f"{peak / row['peft_rss']:.2f}",
            }
        )
    return lines
