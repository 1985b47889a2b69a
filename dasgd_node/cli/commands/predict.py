"""Apply a finished run to new rows, texts, images or arrays, and write CSV to standard output."""

import csv
import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/ID", help="a peer's folder of the run")
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="a CSV, JSON Lines, .npz or .npy file, or images and folders of them",
    )
    parser.add_argument(
        "--decimal", choices=("point", "comma"), help="the CSV's decimal mark, where in doubt"
    )
    parser.add_argument(
        "--model",
        metavar="MODULE:FUNCTION",
        help="builds the model, for a run that was given one from Python",
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.api.finished import weights_of
    from dasgd_node.launch.comparison.spreadsheet import cell
    from dasgd_node.models.prediction import Predictor

    predictor = Predictor(weights_of(arguments.folder), factory=arguments.model)
    inputs = predictor.read(arguments.inputs, arguments.decimal)
    # All answers come first, so that a bad image halfway leaves no file that looks complete.
    answers = list(predictor.answers(inputs.examples))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    sure = not (predictor.card.regression or predictor.card.generates)
    writer.writerow([inputs.heading, "prediction", *["probability"] * sure])
    for name, (prediction, probability) in zip(inputs.names, answers, strict=True):
        writer.writerow([cell(name), cell(prediction), *[cell(probability, ".4f")] * sure])
