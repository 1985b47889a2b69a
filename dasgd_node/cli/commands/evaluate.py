"""Score a finished model on labelled data, such as an outside site's."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.cli.commands.predict import add_decimal, add_finished_model, write_utf8


def configure(parser: ArgumentParser) -> None:
    add_finished_model(parser)
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a table, a JSON Lines or .npz file, or a folder with a subfolder for each class",
    )
    parser.add_argument(
        "--target", metavar="NAME", help="the column or array of true answers (default: the run's)"
    )
    parser.add_argument("--json", action="store_true", help="print all scores and curves as JSON")
    add_decimal(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.api.finished import weights_of
    from dasgd_node.models.prediction import Predictor
    from dasgd_node.models.scoring import as_json, scorecard_of
    from dasgd_node.scores.wording import lines

    predictor = Predictor(weights_of(arguments.folder), factory=arguments.model)
    scorecard = scorecard_of(
        predictor, arguments.input, arguments.target, arguments.threshold, arguments.decimal
    )
    write_utf8()
    if arguments.json:
        print(json.dumps(as_json(scorecard)))
    else:
        print("\n".join(lines(scorecard, "samples")))
