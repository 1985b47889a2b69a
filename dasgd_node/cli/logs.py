"""The log, on standard error."""

import logging
import sys


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        peer = f"{record.peer}: " if hasattr(record, "peer") else ""
        # Looked up each time, since a live table redirects it to keep lines above itself.
        print(level + peer + record.getMessage(), file=sys.stderr, flush=True)


def start_logging() -> None:
    log = logging.getLogger("dasgd")
    log.handlers = [_Plain()]
    log.setLevel(logging.INFO)
    log.propagate = False
