"""Measure private training: five peers on a ring, default settings, delta 1e-5.

    python -m scripts.private --results private.jsonl images frozen tables opacus masks report

`DASGD_BENCH_DATA` is as for `scripts.suite`. Scores are exact, of the saved model on test samples.
A measurement that the results file has already is not repeated.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from scripts.private import accuracy, masks, opacus_recipe
from scripts.speed.markdown import markdown
from scripts.suite.results import Results

CASES = {
    "images": accuracy.images,
    "frozen": accuracy.frozen,
    "tables": accuracy.tables,
    "opacus": opacus_recipe.race,
    "masks": masks.overhead,
}


def report(results: Results) -> None:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in results.matching(case="accuracy"):
        scores[row["task"]][str(row["level"])].append(row["score"])
    rows = [
        {"Task": task} | {level: f"{fmean(runs):.2f}" for level, runs in levels.items()}
        for task, levels in scores.items()
    ]
    print(markdown(rows))
    for row in (*results.matching(case="opacus"), *results.matching(case="masks")):
        print(row)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, required=True, help="the JSON lines file")
    parser.add_argument("cases", nargs="+", choices=[*CASES, "report"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as state:
        # These runs on public data stay out of the device's tally.
        os.environ["XDG_STATE_HOME"] = state
        for case in args.cases:
            (CASES | {"report": report})[case](Results(args.results))


if __name__ == "__main__":
    main()
