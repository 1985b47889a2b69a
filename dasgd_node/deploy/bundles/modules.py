"""The user's Python files that a node needs, found by reading them and never by running them."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from dasgd_node.errors import blaming


def module_of(reference: str) -> str:
    """The module in `module:function`."""
    return reference.partition(":")[0].removesuffix(".py")


def local_modules(names: Iterable[str], folder: Path) -> set[Path]:
    """The files in `folder` that importing `names` loads, with those that they import in turn."""
    found: set[Path] = set()
    pending = list(names)
    while pending:
        parts = [part for part in pending.pop().split(".") if part]
        for depth in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:depth])
            for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if file not in found and file.is_file() and file.is_relative_to(folder):
                    found.add(file)
                    pending += _imports(file, file.parent.relative_to(folder).parts)
    return found


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    with blaming(f"cannot read {file}"):
        tree = ast.parse(file.read_bytes(), file.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join([*above, node.module or "", item.name]) for item in node.names)
