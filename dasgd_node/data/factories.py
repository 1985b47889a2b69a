"""The user's own functions, named as `module:function`."""

import importlib
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from dasgd_node.errors import InputError, blaming

# The folder from which each of the user's top-level modules was imported.
_origins: dict[str, Path] = {}


def load_function(reference: str, folder: Path) -> Callable[..., Any]:
    """Import a function, looking first in the topology's folder."""
    module, _, name = reference.partition(":")
    if not module or not name:
        raise InputError(f"'{reference}' must be written module:function, such as task:load")
    _prefer(folder)
    before = set(sys.modules)
    with blaming(f"cannot load '{reference}' from {folder}"):
        function: Callable[..., Any] = getattr(
            importlib.import_module(module.removesuffix(".py")), name
        )
    _origins.update(dict.fromkeys(_modules_in(folder).keys() - before, folder))
    return function


def sources_of(reference: str, folder: Path) -> dict[str, bytes]:
    """The loaded modules of `folder` that a function needs, by their paths from there."""
    local = _modules_in(folder)
    pending, found = [reference.partition(":")[0].removesuffix(".py")], {}
    while pending:
        name = pending.pop()
        if name in local and (path := local[name].relative_to(folder).as_posix()) not in found:
            found[path] = local[name].read_bytes()
            words = set(re.findall(r"\w+", found[path].decode(errors="replace")))
            pending += [other for other in local if other.rpartition(".")[2] in words]
            pending.append(name.rpartition(".")[0])
    return found


@contextmanager
def borrowing(folder: Path) -> Iterator[None]:
    """Import from a run's copy of its code, and leave the program's own modules as they were."""
    copies = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for file in folder.rglob("*.py")
    }
    tops = {name.partition(".")[0] for name in copies}

    def related() -> dict[str, ModuleType]:
        return {n: m for n, m in list(sys.modules.items()) if n.partition(".")[0] in tops}

    path, origins, own = list(sys.path), dict(_origins), related()
    _origins.clear()
    # Where the code is unchanged, the model is made of the program's own classes.
    if not all(name in own and _is_source_of(own[name], file) for name, file in copies.items()):
        for name in own:
            del sys.modules[name]
    try:
        yield
    finally:
        for name in related():
            del sys.modules[name]
        sys.modules.update(own)
        sys.path[:] = path
        _origins.clear()
        _origins.update(origins)


def _is_source_of(module: ModuleType, file: Path) -> bool:
    loaded = Path(getattr(module, "__file__", None) or "")
    return loaded.is_file() and loaded.read_bytes() == file.read_bytes()


def _modules_in(folder: Path) -> dict[str, Path]:
    """The loaded modules that were found by looking in `folder`."""
    found, own = {}, __name__.partition(".")[0]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(str(folder)) and name.split(".")[0] != own:
            stem = folder.joinpath(*name.split("."))
            if Path(file) in (stem.with_suffix(".py"), stem / "__init__.py"):
                found[name] = Path(file)
    return found


def _prefer(folder: Path) -> None:
    """Let `folder` win over another project whose modules, such as `task`, have the same names."""
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()
    for name, origin in list(_origins.items()):
        top = name.partition(".")[0]
        if origin != folder and ((folder / f"{top}.py").exists() or (folder / top).is_dir()):
            sys.modules.pop(name, None)
            del _origins[name]
