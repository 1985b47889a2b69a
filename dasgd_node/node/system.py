"""The operating systems on which a node may run."""

import platform

from dasgd_node.errors import InputError


def require_supported_system() -> None:
    if platform.system() == "Windows":
        raise InputError(
            "a node cannot run on Windows, which lacks the signals that have it save and the file "
            "modes that guard its key; run this command in WSL 2"
        )
