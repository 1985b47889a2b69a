"""Failures that a user can act on. The command line prints them without a traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class DasgdError(Exception):
    """The base of every expected failure."""

    exit_code = 1


class InputError(DasgdError):
    """A topology, data file, model, certificate or argument is wrong."""

    exit_code = 2


class NetworkError(DasgdError):
    """Too few peers could be reached in time."""

    exit_code = 3


class DivergedError(DasgdError):
    """Training left the finite numbers and could not recover."""

    exit_code = 4


class StorageError(DasgdError):
    """A run folder or checkpoint cannot be read or written."""

    exit_code = 5


class Interrupted(DasgdError):
    """The run was asked to leave, and saved its state first."""

    exit_code = 130


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn a failure in the user's own code or file into one line that says where it arose."""
    try:
        yield
    except DasgdError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = ("site-packages", "dasgd_node", "/lib/python", "<")
        own = [f for f in frames if not any(part in f.filename for part in libraries)]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise InputError(f"{what}: {type(error).__name__}: {error}{where}") from error
