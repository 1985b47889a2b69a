"""Apply a finished run to new rows, texts, images or arrays, and write CSV to standard output."""

import io
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Any

ROWS_AT_ONCE = 1 << 14
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def configure(parser: ArgumentParser) -> None:
    add_finished_model(parser)
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="a table, a JSON Lines, .npz or .npy file, or images and folders of them",
    )
    parser.add_argument(
        "--probabilities", action="store_true", help="add a column probability_CLASS for each class"
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="copy this column of the input, such as an identifier; may be repeated",
    )
    add_decimal(parser)


def add_finished_model(parser: ArgumentParser) -> None:
    """What `predict`, `evaluate` and `export` all take."""
    parser.add_argument("folder", type=Path, metavar="DIR/ID", help="a peer's folder of the run")
    parser.add_argument(
        "--threshold",
        type=_threshold,
        metavar="[CLASS=]P",
        help="predict CLASS, or the second of two classes, where its probability is at least P",
    )
    parser.add_argument(
        "--model",
        metavar="MODULE:FUNCTION",
        help="builds the model, for a run that was given one from Python",
    )


def add_decimal(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--decimal", choices=("point", "comma"), help="the CSV's decimal mark, where in doubt"
    )


def write_utf8() -> None:
    """Whatever the locale, which may have no bytes for a label."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def _threshold(typed: str) -> float | dict[str, float]:
    name, _, number = (part.strip() for part in typed.rpartition("="))
    try:
        least = float(number.replace(",", ".").removesuffix("%")) / (100 if "%" in number else 1)
    except ValueError:
        raise ArgumentTypeError(f"'{typed}' is not like 0.2 or CLASS=0.2") from None
    return {name: least} if name else least


def run(arguments: Namespace) -> None:
    from dasgd_node.api.finished import weights_of
    from dasgd_node.models.predicted_columns import PROBABILITY, predicted_columns
    from dasgd_node.models.prediction import Predictor

    predictor = Predictor(weights_of(arguments.folder), factory=arguments.model)
    inputs = predictor.read(arguments.inputs, arguments.decimal, arguments.keep)
    # All answers come first, so that a bad image halfway leaves no file that looks complete.
    columns = predicted_columns(
        predictor, inputs, arguments.probabilities, arguments.threshold, arguments.keep
    )
    write_utf8()
    print(",".join(_cells(list(columns), "")))
    for start in range(0, len(inputs.names), ROWS_AT_ONCE):
        cells = (
            _cells(values[start : start + ROWS_AT_ONCE], ".4f" * (name == PROBABILITY))
            for name, values in columns.items()
        )
        print("\n".join(map(",".join, zip(*cells, strict=True))))


def _cells(values: list[Any], style: str) -> Iterable[str]:
    """Values of one type as CSV. By columns, this takes half the time of the module `csv`."""
    import pyarrow as pa

    from dasgd_node.launch.comparison.spreadsheet import cell

    if isinstance(values[0], list):
        return (cell(value, style) for value in values)
    if isinstance(values[0], str):
        return map({text: _quoted(cell(text)) for text in set(values)}.__getitem__, values)
    if style:
        return map(format, values, repeat(style))
    return pa.array(values).cast(pa.string()).to_numpy(zero_copy_only=False).tolist()


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
