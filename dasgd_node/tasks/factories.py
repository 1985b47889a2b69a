"""The user's own functions, named as `module:function`."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dasgd_node.errors import InputError, blaming


def load_function(reference: str, folder: Path) -> Callable[..., Any]:
    """Import a function, looking first in the topology's folder."""
    module, _, name = reference.partition(":")
    if not module or not name:
        raise InputError(f"'{reference}' must be written module:function, such as task:load")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    with blaming(f"cannot load '{reference}' from {folder}"):
        function: Callable[..., Any] = getattr(
            importlib.import_module(module.removesuffix(".py")), name
        )
    return function
