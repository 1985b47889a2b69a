"""Time from `dasgd node` starting to its first step, on large files and on a tenth of them.

    python scripts/loading.py [--images FOLDER]

FOLDER has one subfolder a class, such as CIFAR-10's 50,000 training images. Without it, only CSV
files are measured. The node is alone in its network, so it reads all the data itself.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from dasgd_node.deploy.certificates import make_certificates

ROWS = (100_000, 1_000_000)


def write_table(path: Path, rows: int, european: bool) -> None:
    """An identifier, eight numbers (one with gaps), three categories and a class."""
    random = np.random.default_rng(0)
    columns = {"id": np.arange(rows)}
    for number in range(8):
        values = (random.normal(size=rows) * 10**number / 100).round(4)
        columns[f"x{number}"] = pa.array(values, mask=(random.random(rows) < 0.05) & (number == 0))
    for name, count in (("colour", 5), ("region", 12), ("product", 60), ("outcome", 3)):
        columns[name] = np.array([f"{name}-{n}" for n in range(count)])[
            random.integers(count, size=rows)
        ]
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    if european:
        path.write_bytes(path.read_bytes().translate(bytes.maketrans(b",.", b";,")))


def link_a_tenth(images: Path, target: Path) -> Path:
    for folder in filter(Path.is_dir, images.iterdir()):
        (target / folder.name).mkdir(parents=True)
        for file in sorted(folder.iterdir())[::10]:
            (target / folder.name / file.name).symlink_to(file)
    return target


def first_step(folder: Path, model: str, data: dict[str, str]) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB when the first step's metrics are on disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        peer = {"id": "n0", "address": f"127.0.0.1:{free.getsockname()[1]}"}
    topology = folder / "topology.yaml"
    topology.write_text(
        json.dumps({"peers": [peer], "graph": "ring", "model": model, "data": data})
    )
    out = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "dasgd_node", "node", topology, "--id", "n0", "--out", out]
    metrics, began = out / "n0" / "metrics.jsonl", time.monotonic()
    node = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    while not metrics.exists() or metrics.read_bytes().count(b"\n") < 2:
        if node.poll() is not None:
            sys.exit(f"the node failed with exit code {node.returncode}")
        time.sleep(0.02)
    wall, cpu = time.monotonic() - began, sum(psutil.Process(node.pid).cpu_times()[:2])
    node.kill()
    peak = os.wait4(node.pid, 0)[2].ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return wall, cpu, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cases = Path(scratch), {}
        make_certificates(folder / "certs", ["n0"])
        for rows, european in ((ROWS[0], False), (ROWS[1], False), (ROWS[1], True)):
            path = folder / f"{rows}-{european}.csv"
            write_table(path, rows, european)
            name = f"CSV, {rows:,} rows, {path.stat().st_size / 1e6:.0f} MB"
            data = {"name": "csv", "path": str(path), "target": "outcome"}
            cases[name + ", decimal commas" * european] = "mlp", data
        if arguments.images:
            images = arguments.images.absolute()
            for path in (link_a_tenth(images, folder / "tenth"), images):
                count = sum(1 for _ in path.glob("*/*"))
                cases[f"{count:,} images"] = "cnn", {"name": "image-folder", "path": str(path)}
        print("| Data | Wall, s | CPU, s | Peak memory, MiB |\n|---|---|---|---|")
        for name, (model, data) in cases.items():
            runs = [first_step(folder, model, data) for _ in range(arguments.repeats)]
            wall, cpu, peak = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {wall:.1f} | {cpu:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
