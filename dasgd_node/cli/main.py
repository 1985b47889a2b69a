"""Parses the command line and turns failures into a line and an exit code."""

import argparse
import atexit
import gc
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from dasgd_node.cli import commands
from dasgd_node.cli.logs import start_logging
from dasgd_node.errors import DasgdError, Interrupted
from dasgd_node.node.allocator import keep_freed_memory


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(version("dasgd-node"))
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dasgd",
        description="Train one PyTorch model across devices, with no server.",
        epilog="Start with `dasgd demo`.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        about = module.__doc__ or ""
        command = subparsers.add_parser(name, help=about.splitlines()[0], description=about)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # gRPC would log every failed dial, which the nodes report in their own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    start_logging()
    keep_freed_memory()
    # Python would spend about a second on collecting torch's modules as it exits.
    atexit.register(gc.freeze)
    try:
        return arguments.run(arguments) or 0
    except DasgdError as error:
        logging.getLogger("dasgd").error("%s", error)
        return error.exit_code
    except KeyboardInterrupt:
        return Interrupted.exit_code
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python's own last flush must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
