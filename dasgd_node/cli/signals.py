"""Ctrl-C and SIGTERM."""

import logging
import os
import signal
import threading

from dasgd_node.errors import Interrupted


def leave_on_signals() -> threading.Event:
    """An event that the first signal sets. A second Ctrl-C exits at once."""
    leaving = threading.Event()

    def handle(number: int, _: object) -> None:
        if not leaving.is_set():
            leaving.set()
            threading.Thread(target=_announce, daemon=True).start()
        elif number == signal.SIGINT:
            os._exit(Interrupted.exit_code)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    return leaving


def _announce() -> None:
    # On a thread, since the signal may have interrupted a write to the same stream.
    logging.getLogger("dasgd").info("saving and leaving; Ctrl-C again leaves at once")
