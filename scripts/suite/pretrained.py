"""Fine-tune pretrained models by `auto` on three peers, and by centralised AdamW at four rates.

    python -m scripts.suite.pretrained --results suite.jsonl [--tasks NAME ...] [--methods NAME ...]

Runs that are already in the file are skipped. It ends with a Markdown table of the file's runs.
"""

import json
import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.launch.simulation import simulate
from dasgd_node.models.devices import has_native_bfloat16
from dasgd_node.node.life import Setup
from dasgd_node.objective.task import Given
from dasgd_node.topology.reading import parse_topology

from . import data, models
from .results import Results, parser_for

PEERS, SAMPLES, EPOCHS = 3, 1008, 2
# What the peers take together by default.
POOLED_BATCH = 24
# The peers score a few test samples as they go. The saved model is scored on all of them.
WATCHED_SAMPLES = 48


@dataclass(frozen=True)
class Task:
    build_model: Callable[[], nn.Module]
    load: Callable[[], data.Split]
    adamw_rates: tuple[float, ...]
    # Scored by perplexity, where lower is better, and not by accuracy in percent.
    language: bool = False


TASKS = {
    "sst2-minilm": Task(
        models.MiniLM,
        partial(data.sst2_tokens, models.MINILM, SAMPLES, 32),
        (3e-5, 1e-4, 3e-4, 1e-3),
    ),
    "text-distilgpt2-lora": Task(
        models.LoraGPT2,
        partial(data.sst2_windows, models.DISTILGPT2, SAMPLES, 600, 8),
        (1e-3, 3e-3, 1e-2, 3e-2),
        language=True,
    ),
    "cifar10-whole-resnet18": Task(
        models.whole_resnet,
        partial(data.cifar10_for_imagenet, SAMPLES, 2000),
        (3e-4, 1e-3, 3e-3, 1e-2),
    ),
    # Held back: no constant may be chosen on it.
    "cifar10-dinov2": Task(
        models.Dinov2,
        partial(data.cifar10_for_imagenet, SAMPLES, 2000),
        (1e-5, 3e-5, 1e-4, 3e-4),
    ),
}


def _logits(model: nn.Module, inputs: Tensor) -> Tensor:
    """A row a prediction, in bfloat16 where `auto` would use that too."""
    with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bfloat16(inputs.device)):
        return model(inputs).flatten(0, -2).float()


@torch.no_grad()
def score(task: Task, model: nn.Module, test: TensorDataset) -> float | None:
    """None if the model has diverged."""
    model.eval()
    loss = right = 0.0
    for rows in torch.arange(len(test)).split(50):
        inputs, targets = test[rows]
        logits = _logits(model, inputs)
        loss += functional.cross_entropy(logits, targets.flatten(), reduction="sum").item()
        right += (logits.argmax(1) == targets.flatten()).sum().item()
    count = test.tensors[1].numel()
    if not loss / count < 100:
        return None
    return math.exp(loss / count) if task.language else 100 * right / count


def run_adamw(task: Task, seed: int, rate: float) -> dict[str, Any]:
    """On the pooled data, with a tenth of the run to warm up and then cosine decay."""
    train, test = task.load()
    torch.manual_seed(seed)
    model = task.build_model().train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, fused=True)
    batches = [b for _ in range(EPOCHS) for b in torch.randperm(len(train)).split(POOLED_BATCH)]
    warm = len(batches) // 10
    for step, rows in enumerate(batches):
        cosine = (1 + math.cos(math.pi * max(step - warm, 0) / (len(batches) - warm))) / 2
        optimiser.param_groups[0]["lr"] = rate * min((step + 1) / warm, cosine)
        inputs, targets = train[rows]
        optimiser.zero_grad()
        functional.cross_entropy(_logits(model, inputs), targets.flatten()).backward()
        optimiser.step()
    return {"score": score(task, model, test)}


def run_auto(task: Task, seed: int) -> dict[str, Any]:
    """Nothing is set but the epochs and the seed."""
    train, test = task.load()
    document = {
        "peers": [f"n{index}" for index in range(PEERS)],
        "graph": "ring",
        "model": {"factory": "given:model"},
        "data": {"factory": "given:data"},
        "training": {"epochs": EPOCHS, "seed": seed},
    }
    topology = parse_topology(document, Path.cwd())
    with tempfile.TemporaryDirectory() as folder:
        out, setups = Path(folder), []
        for index in range(PEERS):
            torch.manual_seed(seed)
            own = TensorDataset(*train[index::PEERS])
            tested = TensorDataset(*test[index:WATCHED_SAMPLES:PEERS])
            given = Given(task.build_model(), given_source((own, tested)))
            setups.append(Setup(topology, f"n{index}", out, given))
        simulate(setups)
        model = task.build_model()
        # Frozen weights need not be in the file.
        assert not model.load_state_dict(load_file(out / "n0" / "model.safetensors"), False)[1]
        summary = json.loads((out / "n0" / "summary.json").read_text())
        rows = map(json.loads, (out / "n0" / "metrics.jsonl").read_text().splitlines())
        found = next(r["stepsize"] for r in rows if r["iteration"] == summary["settled_from"])
    return {"score": score(task, model, test), "stepsize": found, "backoffs": summary["backoffs"]}


def table_row(results: Results, name: str, seeds: list[int]) -> list[str]:
    """Means over the seeds, with their number in brackets."""

    def cell(field: str, form: str, **key: Any) -> str:
        runs = [run for seed in seeds for run in results.matching(task=name, seed=seed, **key)]
        values = [run[field] for run in runs]
        return f"{fmean(values):{form}} ({len(values)})" if values and None not in values else "-"

    rates = TASKS[name].adamw_rates
    adamw = [f"{rate:g}: {cell('score', '.2f', method='adamw', rate=rate)}" for rate in rates]
    auto = [cell("score", ".2f", method="auto"), cell("stepsize", ".1e", method="auto")]
    return [name, ", ".join(adamw), *auto]


def main() -> None:
    parser = parser_for(__doc__, TASKS)
    parser.add_argument(
        "--methods", nargs="*", choices=["auto", "adamw"], default=["auto", "adamw"]
    )
    parser.add_argument("--rates", nargs="+", type=float, help="only these of AdamW's rates")
    args = parser.parse_args()
    results = Results(args.results)
    for seed, name, method in product(args.seeds, args.tasks, args.methods):
        task = TASKS[name]
        rates = [{"rate": rate} for rate in task.adamw_rates if rate in (args.rates or [rate])]
        run, settings = (run_auto, [{}]) if method == "auto" else (run_adamw, rates)
        for setting in settings:
            if (key := {"task": name, "method": method, "seed": seed} | setting) not in results:
                start = time.process_time()
                result = run(task, seed, **setting)
                results.add(key | result | {"seconds": round(time.process_time() - start, 1)})
    headings = ["Task", "AdamW by rate", "`auto`", "Stepsize found"]
    rows = [table_row(results, name, args.seeds) for name in args.tasks]
    for line in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(line) + " |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
