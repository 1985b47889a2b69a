"""Processes that read batches ahead of the training.

They are fresh interpreters. A fork is unsafe once gRPC runs, and multiprocessing's other ways of
starting would run the user's script again. Each ends when its pipe closes, however the node ends.
"""

import io
import itertools
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from dasgd_node.data.seeds import seed_everything
from dasgd_node.data.source import Examples, Request
from dasgd_node.errors import InputError, blaming

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve()"
)


class _Pickler(cloudpickle.Pickler):
    """Takes classes defined in a notebook or script, and a view without the storage behind it.

    It serves this node's own workers and cached streams. Nothing pickled comes from a peer.
    """

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Tensor:
            try:
                return torch.from_numpy, (thing.numpy().copy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        return super().reducer_override(thing)


def pack(thing: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(thing)
    return buffer.getvalue()


class _Worker:
    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.close = weakref.finalize(self, _end, self._process)
        self.send(pickle.dumps(sys.path))

    def send(self, message: bytes) -> None:
        # A worker that has died is reported when its answer is due.
        with suppress(BrokenPipeError):
            self._process.stdin.write(message)
            self._process.stdin.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self._process.wait()
            raise InputError(f"a data worker ended with exit code {code}") from None


def _end(process: Any) -> None:
    process.kill()
    process.wait()
    process.stdout.close()
    with suppress(BrokenPipeError):
        process.stdin.close()


class Workers:
    """Examples that `count` processes read, each one request at a time."""

    def __init__(self, examples: Examples, count: int, init: Callable[[int], None] | None) -> None:
        self.examples, self._count = examples, count
        with blaming("the data cannot be sent to workers; use none, or open files on first use"):
            self._packed = pack((examples, init))
        self._all: list[_Worker] = []
        self._busy: dict[Request, _Worker] = {}

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, rows: np.ndarray, training: bool) -> Any:
        return self.examples.take(rows, training)

    def answer(self, requests: Iterable[Request]) -> Any:
        """The batch for the first request. Work begins on those that follow."""
        if not self._all:
            self._all = [_Worker() for _ in range(self._count)]
            for number, worker in enumerate(self._all):
                worker.send(pickle.dumps((number, self._packed)))
        first, *later = itertools.islice(requests, self._count + 1)
        self._assign([first, *later][: self._count])
        batch = self._busy.pop(first).receive()
        if isinstance(batch, InputError):
            raise batch
        self._assign(later)
        return batch

    def close(self) -> None:
        for worker in self._all:
            worker.close()
        self._all, self._busy = [], {}

    def _assign(self, requests: list[Request]) -> None:
        for stale in self._busy.keys() - requests:
            self._busy.pop(stale).receive()
        idle = (worker for worker in self._all if worker not in self._busy.values())
        for request in requests:
            if request not in self._busy:
                self._busy[request] = next(idle)
                self._busy[request].send(pickle.dumps(request))


def serve() -> None:
    """A worker's life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    # What the user's dataset prints must not land among the batches.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    examples = None
    with suppress(EOFError, BrokenPipeError):
        number, packed = pickle.load(sys.stdin.buffer)
        while request := pickle.load(sys.stdin.buffer):
            try:
                with blaming("cannot read a batch"):
                    if examples is None:
                        examples, init = pickle.loads(packed)
                        if init:
                            init(number)
                    seed_everything(request.seed)
                    answer = pack(examples.take(np.array(request.rows), request.training))
            except InputError as error:
                answer = pack(error)
            answers.write(answer)
            answers.flush()
