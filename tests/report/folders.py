"""Run folders written without training, for sizes and accidents that are slow to bring about."""

import json
import math

from dasgd_node.launch.comparison.listing import Listing


def rows(iterations, shift=0.0, every=10):
    for i in iterations:
        row = {
            "iteration": i,
            "epoch": i / 10,
            "stepsize": 0.01,
            "loss": (2 + math.sin(i + 50 * shift)) / (1 + i / 10) + shift,
            "members": 3,
            "seconds": i / 4,
            "bytes_sent": 1000 * i,
            "gradient_seconds": i / 8,
            "waiting_seconds": i / 16,
        }
        if i % every == 0:
            accuracy = 0.9 - 0.8 / (1 + i / 10) + shift
            row |= {"test_accuracy": accuracy, "local_test_accuracy": accuracy}
            row |= {"test_loss": 1 - accuracy, "train_loss": row["loss"], "disagreement": 1e-3}
        yield row


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_node(folder, peer, peers, metrics, events=(), seed=42, **summary):
    """With no `summary` keys, the node is still running."""
    folder.mkdir(parents=True)
    metrics = list(metrics)
    write_lines(folder / "metrics.jsonl", metrics)
    if events:
        write_lines(folder / "events.jsonl", events)
    weights = {
        name: {other: 0.3 for other in (peers[i - 1], peers[(i + 1) % len(peers)]) if other != name}
        for i, name in enumerate(peers)
    }
    settings = {"algorithm.name": "auto", "training.seed": seed}
    (folder / "run.json").write_text(
        json.dumps({"id": peer, "weights": weights, "settings": settings})
    )
    if summary:
        last = metrics[-1]
        totals = {key: last[key] for key in ("seconds", "bytes_sent")}
        totals |= {"iterations": last["iteration"], "epochs": last["epoch"]}
        usual = {"id": peer, "run": "r1", "finished": True, "stop_reason": "budget"}
        (folder / "summary.json").write_text(json.dumps(usual | totals | summary))


def write_run(folder, peers=("a", "b", "c"), iterations=40, shift=0.0, **node):
    for peer in peers:
        write_node(folder / peer, peer, peers, rows(range(iterations + 1), shift), **node)
    return folder


def write_listing(folder, cases):
    """`cases` maps each label to the folders of its seeds."""
    listed = [
        {
            "label": label,
            "settings": {"algorithm.name": label},
            "runs": [{"seed": seed, "folder": name} for seed, name in enumerate(names)],
        }
        for label, names in cases.items()
    ]
    Listing(cases=listed).write(folder)
