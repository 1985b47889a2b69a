"""Run each feature on a CUDA device, and time an iteration beside a plain PyTorch loop.

    scripts/gpu-check [CHECK ...]

It makes up its own data and models, and needs no network. The exit code is 1 if a check fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

import dasgd_node
from dasgd_node.errors import Interrupted
from dasgd_node.launch.simulation import simulate
from dasgd_node.node.life import Setup
from dasgd_node.topology.methods import METHODS
from dasgd_node.topology.reading import parse_topology

ROOT = Path(__file__).parent.parent
DEVICE = "cuda"
TIMED_BATCH, TIMED_ITERATIONS, WARM_UP = 128, 100, 48


def convnet(width: int = 8, dropout: float = 0) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.AvgPool2d(3, 2, 1), nn.Conv2d(width, width, 3, padding=1), nn.ReLU()),
        *(nn.Dropout(dropout), nn.Flatten(), nn.Linear(64 * width, 4)),
    )


def pictures(seed: int, count: int = 600) -> tuple[Tensor, Tensor]:
    """Noise around one of four patterns."""
    patterns = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(1000))
    noise = torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(count) % 4
    return patterns[labels] + 2 * noise, labels


def wide_convnet() -> nn.Module:
    return convnet(64, dropout=0.1)


def own_pictures(index: int, peers: int) -> tuple[Tensor, Tensor]:
    return pictures(index)


def peers(*devices: str) -> list[dict[str, str]]:
    return [{"id": f"n{index}", "device": device} for index, device in enumerate(devices)]


def trained(model: nn.Module, device: str, **settings: Any) -> nn.Module:
    data = [pictures(seed) for seed in range(3)]
    return dasgd_node.simulate(model, data, peers=peers(*[device] * 3), **settings)


@torch.no_grad()
def learnt(model: nn.Module, least: float = 0.9) -> str:
    inputs, labels = pictures(99)
    accuracy = (model.cpu().eval()(inputs).argmax(1) == labels).float().mean().item()
    assert accuracy > least, f"the accuracy is only {accuracy:.1%}"
    return f"accuracy {accuracy:.1%}"


def weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(p.contiguous() for p in model.cpu().parameters()).detach()


def topology(*devices: str, **sections: Any) -> dict[str, Any]:
    return {
        "peers": peers(*devices),
        "graph": "ring",
        "model": {"factory": "scripts.gpu_check:wide_convnet"},
        "data": {"factory": "scripts.gpu_check:own_pictures"},
    } | sections


def launched(document: dict[str, Any]) -> list[tuple[dict[str, Any], list[Any], bytes]]:
    """Each node's summary, rows of metrics and model, from real processes."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "topology.yaml")).write_text(json.dumps(document))
        command = [sys.executable, "-m", "dasgd_node", "launch", str(path), "--out", folder]
        ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=240)
        assert not ended.returncode, ended.stderr
        return [
            (
                json.loads((node / "summary.json").read_text()),
                list(map(json.loads, (node / "metrics.jsonl").read_text().splitlines())),
                (node / "model.safetensors").read_bytes(),
            )
            for node in (Path(folder, peer["id"]) for peer in document["peers"])
        ]


def method(name: str, **settings: Any) -> str:
    """In float64 the GPU must take the steps that the CPU takes."""
    settings |= {"algorithm": name, "iterations": 20, "dtype": "float64"}
    gpu, cpu = (weights(trained(convnet(), device, **settings)) for device in (DEVICE, "cpu"))
    error = ((gpu - cpu).norm() / (cpu - weights(convnet())).norm()).item()
    assert error < 1e-4, f"the GPU's model is {error:.1e} of the way off the CPU's"
    return f"{error:.0e} off the CPU's model"


def defaults() -> str:
    return learnt(trained(convnet(128, 0.1), DEVICE, epochs=3))


def loss_with_weights() -> str:
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 1, 2]))
    return learnt(trained(convnet(), DEVICE, epochs=3, loss=loss))


def privacy() -> str:
    return learnt(trained(convnet(), DEVICE, privacy={"epsilon": 8}), least=0.7)


def lora(**settings: Any) -> str:
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "initializer_range": 0.1}
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    counting = (torch.randint(32, (1800, 1)) + torch.arange(12)) % 32
    data = [[{"input_ids": row, "labels": row} for row in part] for part in counting.chunk(3)]
    tuned = dasgd_node.simulate(model, data, peers=peers(*[DEVICE] * 3), epochs=3, **settings)
    before, after = (m.cpu().eval()(counting, labels=counting).loss.item() for m in (model, tuned))
    assert after < before, f"the loss went from {before:.2f} to {after:.2f}"
    return f"the loss fell from {before:.2f} to {after:.2f}"


def resume() -> str:
    network = parse_topology(topology(*[DEVICE] * 3, training={"iterations": 40}), ROOT)

    def run(out: Path, stop: int | None = None) -> None:
        leaving = threading.Event()

        def watch(row: dict[str, Any]) -> None:
            if row["iteration"] == stop:
                leaving.set()

        with suppress(Interrupted):
            setups = [Setup(network, peer, out, on_metrics=watch) for peer in network.ids]
            simulate(setups, leaving)

    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as two:
        run(Path(one))
        run(Path(two), stop=15)
        assert not Path(two, "n0", "model.safetensors").exists(), "the run was not interrupted"
        run(Path(two))
        models = {Path(out, "n0", "model.safetensors").read_bytes() for out in (one, two)}
    assert len(models) == 1, "the resumed run differs from the unbroken one"
    return "equals the unbroken run bit for bit"


def mixed(**sections: Any) -> str:
    nodes = launched(topology(DEVICE, "cpu", DEVICE, training={"epochs": 2}, **sections))
    assert len({model for *_, model in nodes}) == 1, "the nodes saved different models"
    return "one model on " + ", ".join(summary["device"] for summary, *_ in nodes)


def short_of_memory() -> str:
    """The activations of 512 samples do not fit in what the process may use."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**28) / total)
    try:
        return learnt(trained(convnet(512), DEVICE, iterations=30, batch_size=512))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def resnet50() -> nn.Module:
    return torchvision.models.resnet50()


class Photos(torch.utils.data.Dataset):
    """A few pictures, over and over, so that reading costs both sides equally little."""

    def __init__(self, index: int = 0, peers: int = 1) -> None:
        self._pictures = torch.randn(64, 3, 224, 224).to(DEVICE)

    def __len__(self) -> int:
        return TIMED_BATCH * TIMED_ITERATIONS

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._pictures[index % 64], index % 64


def plain_seconds() -> float:
    """An iteration of fused AdamW in bfloat16 and channels-last, with no wait for the host."""
    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    loader = torch.utils.data.DataLoader(Photos(), TIMED_BATCH, shuffle=True)
    for step, (inputs, labels) in enumerate(loader):
        if step == WARM_UP:
            torch.cuda.synchronize()
            began = time.perf_counter()
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = functional.cross_entropy(model(inputs), labels.to(DEVICE, non_blocking=True))
        loss.backward()
        optimiser.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / (TIMED_ITERATIONS - WARM_UP)


def speed(count: int) -> str:
    """The nodes share one GPU, so each iteration is compared with as many plain ones."""
    document = topology(
        *[DEVICE] * count,
        model={"factory": "scripts.gpu_check:resnet50"},
        data={"factory": "scripts.gpu_check:Photos", "workers": 0},
        training={"iterations": TIMED_ITERATIONS, "batch_size": TIMED_BATCH},
    )
    ends = [row["seconds"] for row in launched(document)[0][1][WARM_UP:]]
    ours, plain = median(b - a for a, b in pairwise(ends)), count * plain_seconds()
    return f"ResNet-50: {1000 * ours:.0f} ms against {1000 * plain:.0f} ms, {ours / plain:.2f}x"


CHECKS: dict[str, Callable[[], str]] = {
    **{name: partial(method, name) for name in METHODS},
    "full-batch": partial(method, "auto", batch_size="full"),
    "defaults": defaults,
    "loss-with-weights": loss_with_weights,
    "privacy": privacy,
    "lora": lora,
    "private-lora": partial(lora, privacy={"epsilon": 8}),
    "resume": resume,
    "mixed": mixed,
    "private-mixed": partial(mixed, privacy={"epsilon": 3}),
    "short-of-memory": short_of_memory,
    "speed-alone": partial(speed, 1),
    "speed-of-two": partial(speed, 2),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := set(names) - set(CHECKS):
        parser.error(f"unknown check '{min(unknown)}'")
    if not torch.cuda.is_available():
        parser.error("this torch sees no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    failed = False
    with tempfile.TemporaryDirectory() as state:
        # Made-up data stays out of the device's privacy tally.
        os.environ["XDG_STATE_HOME"] = state
        for name in names:
            began = time.monotonic()
            try:
                outcome = f"ok      {CHECKS[name]()}"
            except Exception as error:
                traceback.print_exc()
                failed, outcome = True, f"FAILED  {error}"
            print(f"{name:18}{time.monotonic() - began:4.0f} s  {outcome}", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
