"""The projects that `dasgd init` writes."""

from importlib.resources import files
from pathlib import Path

from dasgd_node.api.starter import made_up
from dasgd_node.errors import InputError
from dasgd_node.node.folder import storing

NEW_INPUTS = {"csv": "data/new.csv", "images": "data/new", "python": "data/new.npy"}
_DATA = {"csv": made_up.tables, "images": made_up.pictures, "python": made_up.points}


def write_project(folder: Path, kind: str) -> list[str]:
    """Write the project, unless it would replace a file. Returns its top-level names."""
    templates = files(__name__)
    topology = templates.joinpath(f"{kind}.yaml").read_bytes()
    content = {"topology.yaml": topology + templates.joinpath("common.yaml").read_bytes()}
    if kind == "python":
        content["task.py"] = templates.joinpath("task.py").read_bytes()
    content |= {f"data/{name}": data for name, data in _DATA[kind]().items()}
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
