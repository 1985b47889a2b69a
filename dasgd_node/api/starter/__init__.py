"""The projects that `dasgd init` writes. Their made-up sites differ, as real ones do."""

import csv
import io
import json
import random
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dasgd_node.errors import InputError
from dasgd_node.node.folder import storing

NEW_INPUTS = {"csv": "data/new.csv", "images": "data/new", "python": "data/new.npy"}
_SOILS = {"clay": -0.6, "loam": 0.5, "sand": 0.0, "peat": 1.0}
_POOR, _GOOD = -0.8, 0.5
_SHAPES = ("circle", "square", "triangle")


def write_project(folder: Path, kind: str, relays: Sequence[str] = ()) -> list[str]:
    """Write the project, unless it would replace a file. Returns its top-level names.

    With the addresses of `relays`, the sites only dial out and meet there.
    """
    templates = files(__name__)
    parts = (templates.joinpath(f"{name}.yaml").read_text() for name in (kind, "common"))
    content = {"topology.yaml": _through(relays, "".join(parts)).encode()}
    if kind == "python":
        content["task.py"] = templates.joinpath("task.py").read_bytes()
    content |= {
        f"data/{name}": data
        for name, data in {"csv": _tables, "images": _pictures, "python": _points}[kind]().items()
    }
    # Made-up images must not be mixed into a folder of real ones either.
    for name in dict.fromkeys(Path(*Path(name).parts[:2]) for name in content):
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists already; choose another folder")
    if not (folder / ".gitignore").exists():
        content[".gitignore"] = b"runs/\ncerts/\nbundles/\n__pycache__/\n"
    for path, data in content.items():
        with storing(folder / path):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    return list(dict.fromkeys(Path(path).parts[0] for path in content))


def _through(relays: Sequence[str], topology: str) -> str:
    if not relays:
        return topology
    names = ["hub"] if len(relays) == 1 else [f"hub{n + 1}" for n in range(len(relays))]
    entries = "".join(
        f"  - {{id: {name}, address: {json.dumps(address)}, data: none}}   # only passes sums on\n"
        for name, address in zip(names, relays, strict=True)
    )
    topology = re.sub(r"(?m)^(  - \{id: \w+)", r"\1, listen: false", topology)
    topology = topology.replace("peers:\n", f"peers:\n{entries}", 1)
    topology = re.sub(
        r"graph: ring .*", f"{'graph: star':<30}# each site dials each relay", topology
    )
    return topology.partition("# To run on real devices")[0] + (
        "# To run on real devices, make keys with `dasgd certs topology.yaml` and a bundle for\n"
        "# each with `dasgd deploy systemd topology.yaml`. Only a relay needs an open port.\n"
    )


def _tables() -> dict[str, bytes]:
    """Fields and their harvests. Each site has its own column order and soils."""
    draw = random.Random(0)
    sites = {
        "north": (4000, ["clay", "loam"]),
        "south": (2400, ["sand", "loam"]),
        "east": (1600, ["peat", "clay", "sand"]),
        "new": (5, list(_SOILS)),
    }
    made = {}
    for site, (count, soils) in sites.items():
        rows = [_field(draw, soils) for _ in range(count)]
        names = [name for name in rows[0] if site != "new" or name != "harvest"]
        writer = csv.DictWriter(
            text := io.StringIO(),
            names[::-1] if site == "south" else names,
            extrasaction="ignore",
            lineterminator="\n",
        )
        writer.writeheader()
        writer.writerows(rows)
        made[f"{site}.csv"] = text.getvalue().encode()
    return made


def _field(draw: random.Random, soils: list[str]) -> dict[str, object]:
    rain, warmth, soil = draw.gauss(0, 1), draw.gauss(0, 1), draw.choice(soils)
    growth = rain - 0.5 * warmth**2 + _SOILS[soil]
    if min(abs(growth - _POOR), abs(growth - _GOOD)) < 0.15:
        # A private run needs far more rows to learn the close calls.
        return _field(draw, soils)
    return {
        "rain_mm": round(600 + 150 * rain, 3),
        "temperature": round(16 + 3 * warmth, 3) if draw.random() > 0.01 else "",
        "soil": soil,
        "harvest": "poor" if growth < _POOR else "fair" if growth < _GOOD else "good",
    }


def _pictures() -> dict[str, bytes]:
    """Drawn shapes. Two of the three sites lack one."""
    draw = random.Random(0)
    sites = {"north": _SHAPES, "south": _SHAPES[:2], "east": _SHAPES[1:]}
    made = {f"new/{shape}.png": _drawing(draw, shape) for shape in _SHAPES}
    for site, shapes in sites.items():
        made |= {f"{site}/{s}/{n}.png": _drawing(draw, s) for s in shapes for n in range(200)}
    return made


def _drawing(draw: random.Random, shape: str) -> bytes:
    ground, ink = (tuple(draw.randint(low, low + 100) for _ in "rgb") for low in (0, 155))
    image = Image.new("RGB", (24, 24), ground)
    circle = draw.randint(9, 15), draw.randint(9, 15), draw.randint(6, 9)
    corners = {"circle": 24, "square": 4, "triangle": 3}[shape]
    ImageDraw.Draw(image).regular_polygon(circle, corners, draw.randint(-15, 15), fill=ink)
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _points() -> dict[str, bytes]:
    """Points to classify with the model of task.py."""
    np.save(content := io.BytesIO(), np.array([[0, 0], [0.2, -0.3], [2, 1]], np.float32))
    return {"new.npy": content.getvalue()}
