"""The log, on standard error: lines for people, or one JSON object a line."""

import datetime
import json
import logging
import sys

from dasgd_node.report.wording import printable


class _Plain(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a live table redirects it to keep lines above itself.
        print(self.format(record), file=sys.stderr, flush=True)

    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        peer = f"{record.peer}: " if hasattr(record, "peer") else ""
        # Messages quote peers. Indenting keeps their line breaks from forging a line of the log.
        lines = (printable(line.strip()) for line in record.getMessage().split("\n"))
        return level + peer + "\n  ".join(lines)


class _Json(_Plain):
    def __init__(self, peer: str) -> None:
        super().__init__()
        self._peer = peer

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        entry = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "peer": self._peer,
            "message": record.getMessage(),
        }
        return json.dumps(getattr(record, "fields", {}) | entry)


def start_logging() -> None:
    _send_to(_Plain(), "dasgd")


def start_json_logging(peer: str) -> None:
    """Records may carry `extra={"fields": {...}}`. Python's warnings become records too."""
    logging.captureWarnings(True)
    _send_to(_Json(peer), "dasgd", "py.warnings")


def _send_to(handler: logging.Handler, *names: str) -> None:
    for log in map(logging.getLogger, names):
        log.handlers = [handler]
        log.setLevel(logging.INFO)
        log.propagate = False
