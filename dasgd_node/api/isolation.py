"""Keeps a call from changing the state of the program that makes it."""

import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def isolated_from_caller() -> Iterator[None]:
    """Leave the caller's random generators and thread count as they were, and show the log."""
    # gRPC reads this when it is imported. It would log every failed dial, which nodes report.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    log = logging.getLogger("dasgd")
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        if not log.hasHandlers():
            # Otherwise a node would await its peers for minutes without a word.
            handler = logging.StreamHandler(sys.stderr)
            handler.setFormatter(
                logging.Formatter("%(peer)s: %(message)s", defaults={"peer": "dasgd"})
            )
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            stack.callback(log.setLevel, log.level)
            log.setLevel(log.level or logging.INFO)
        yield
