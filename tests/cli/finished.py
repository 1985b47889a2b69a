"""Folders of finished runs with untrained weights, and the commands that use them."""

import csv
import io
import json
import re
from contextlib import redirect_stdout

import safetensors.torch
import torch

from dasgd_node.cli.main import _parser
from dasgd_node.models.built_in import named_model
from tests.harness import ROOT

AGE = {"name": "age", "kind": "number", "mean": 50, "deviation": 12, "flags_missing": True}
DOSE = {"name": "dose", "kind": "number", "mean": 2000, "deviation": 400}
WARD = {"name": "ward", "kind": "category", "categories": ["east", "icu", "west"]}
TABLE = {"kind": "table", "columns": [AGE, DOSE, WARD]}
OUTCOMES = ["Home", "Stay", "Transfer"]
PICTURES = {
    "shape": [12, 10, 3],
    "channel": "last",
    "mean": [120, 110, 100],
    "deviation": [58, 57, 56],
    "white": 255,
    "resize": "bicubic",
}


def finished(folder, inputs=TABLE, shape=(6,), classes=OUTCOMES, name="linear", **changes):
    card = {
        "format": 2,
        "name": name,
        "factory": None,
        "shape": list(shape),
        "outputs": len(classes) if classes else 1,
        "loss": "cross_entropy" if classes else "mse",
        "regression": not classes,
        "classes": classes,
        "inputs": inputs,
        "target": "outcome",
    } | changes
    torch.manual_seed(0)
    model = named_model(name, shape, card["outputs"])
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "model.json").write_text(json.dumps(card))
    return folder


def command(*arguments):
    parsed = _parser().parse_args(list(map(str, arguments)))
    with redirect_stdout(printed := io.StringIO()):
        parsed.run(parsed)
    return printed.getvalue()


def predicted(*arguments):
    return list(csv.DictReader(io.StringIO(command("predict", *arguments))))


def from_the_manual(function):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/predicting.md").read_text(), re.S)
    exec(next(block for block in blocks if f"def {function}(" in block), names := {})
    return names[function]
