"""One launched node's process. The fork server imports this, and with it torch, only once."""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from dasgd_node.errors import DasgdError, Interrupted
from dasgd_node.node.allocator import keep_freed_memory
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.networked import run_networked, share_of_threads
from dasgd_node.node.pacing import Timed
from dasgd_node.objective.task import Given
from dasgd_node.topology.schema import Topology

STATUS_SECONDS = 0.25
# The time that an orphaned node gets to save its state.
ORPHAN_SECONDS = 8.0


class _Reporter(logging.Handler):
    """Sends the launcher this node's log, status and failure."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._sending = pipe, threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))

    def send(self, kind: str, content: Any) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send((kind, content))


def run_child(
    topology: Topology,
    peer_id: str,
    out: Path,
    start_from: Path | None,
    pipe: Connection,
    leave_all: Any,
) -> int:
    """Run one node. `leave_all` is shared memory, so that all nodes see it at the same time."""
    leave = threading.Event()
    # Ctrl-C reaches the whole process group, and the launcher answers it for everyone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: leave.set())
    reporter = _Reporter(pipe)
    logging.getLogger("dasgd").addHandler(reporter)
    logging.getLogger("dasgd").setLevel(logging.INFO)
    # Importing Opacus gives the root logger a handler, which would print each line again.
    logging.getLogger("dasgd").propagate = False
    keep_freed_memory()
    # Collecting would write to every inherited object, and so copy its page.
    gc.freeze()
    torch.set_num_threads(share_of_threads(len(topology.ids)))

    def leaving() -> bool:
        return bool(leave_all.value) or leave.is_set()

    def attend(node: Node) -> None:
        launcher = multiprocessing.parent_process()
        assert launcher is not None
        while not wait([launcher.sentinel], STATUS_SECONDS):
            reporter.send("status", (status := node.status()).SerializeToString())
            if leaving() and status.state == "loading":
                os._exit(Interrupted.exit_code)
        leave_all.value = True
        if node.replica:
            time.sleep(ORPHAN_SECONDS)
        os._exit(Interrupted.exit_code)

    def watch(node: Node) -> None:
        threading.Thread(target=attend, args=(node,), daemon=True).start()

    given, index = Given(start_from=start_from), topology.ids.index(peer_id)
    setup = Setup(topology, peer_id, out, given, local_index=index, emulated=True)
    try:
        node = run_networked(setup, leaving, watch, partial(reporter.send, "error"), Timed.DEVICES)
    except DasgdError as error:
        return error.exit_code
    reporter.send("status", node.status().SerializeToString())
    return 0
