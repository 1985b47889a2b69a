"""Values on their way into a CSV file."""

import re
from typing import Any

# What a spreadsheet would run as a formula. A signed number, or a lone sign, is harmless.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d.,]*$)")


def cell(value: Any, style: str = "") -> str:
    """Text stays text, and numbers are formatted by `style`."""
    if isinstance(value, list):
        return " ".join(cell(part, style) for part in value)
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else format(value, style)
