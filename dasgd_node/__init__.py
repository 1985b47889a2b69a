"""Train one PyTorch model across devices that keep their own data, with no server."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dasgd_node.errors import (
    DasgdError,
    DivergedError,
    InputError,
    Interrupted,
    NetworkError,
    StorageError,
)

if TYPE_CHECKING:
    from dasgd_node.api.finished import evaluate, export, load_model, predict
    from dasgd_node.api.training import join, simulate

__all__ = [
    "DasgdError",
    "DivergedError",
    "InputError",
    "Interrupted",
    "NetworkError",
    "StorageError",
    "evaluate",
    "export",
    "join",
    "load_model",
    "predict",
    "simulate",
]
# These need torch, so they are imported on first use and the command line starts at once.
_LAZY = {
    "join": "training",
    "simulate": "training",
    "load_model": "finished",
    "predict": "finished",
    "evaluate": "finished",
    "export": "finished",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.api.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
