"""Compare built-in models at three sites with scikit-learn on the pooled rows.

    python -m scripts.tables --results tables.jsonl

A score is the accuracy in percent, or 100 times R squared. A run that the results file has already
is not repeated, so name a new file after a change to the package.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from sklearn.metrics import r2_score

import dasgd_node
from scripts.speed.markdown import Cells, markdown
from scripts.suite.results import Results
from scripts.tables import contenders
from scripts.tables.catalogue import HALVES, Table

Contenders = dict[str, Callable[..., contenders.Outcome]]


def measure(results: Results, table: Table, models: Contenders) -> None:
    for fold, (train, test) in enumerate(table.folds()):
        for name, run in models.items():
            if (key := {"table": table.name, "model": name, "fold": fold}) in results:
                continue
            began, truth = time.process_time(), test[table.target].to_numpy()
            row = key | {"rows": len(train) + len(test)}
            try:
                answers, facts = run(table, train, test)
            except dasgd_node.InputError as error:
                results.add(row | {"score": float("nan"), "refused": str(error)})
                continue
            if table.regression:
                score = r2_score(truth, answers)
            else:
                score = np.mean(truth.astype(str) == np.asarray(answers, str))
            spent = round(time.process_time() - began, 2)
            results.add(row | {"score": 100 * score, "cpu_seconds": spent} | facts)


def report(results: Results, tables: Sequence[Table], models: Contenders) -> str:
    """A refused table has no score, and then neither has the mean."""
    scores = {
        name: [
            fmean(row["score"] for row in results.matching(table=table.name, model=name))
            for table in tables
        ]
        for name in models
    }
    lines: list[Cells] = [
        {
            "Table": f"`{table.name}`",
            "Rows": f"{results.matching(table=table.name)[0]['rows']:,}",
            "Score": "R²" if table.regression else "Accuracy",
        }
        | {name: f"{scores[name][place]:.1f}" for name in models}
        for place, table in enumerate(tables)
    ]
    return markdown([*lines, {"Table": "Mean"} | {n: f"{fmean(scores[n]):.1f}" for n in models}])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [table.name for half in HALVES.values() for table in half]
    parser.add_argument("--results", type=Path, required=True, help="the JSON lines file")
    parser.add_argument("--halves", nargs="+", choices=HALVES, default=list(HALVES))
    parser.add_argument("--tables", nargs="+", choices=names, default=names)
    parser.add_argument("--models", nargs="+", default=["tabular"], help="built-in models")
    parser.add_argument("--epsilon", type=float, help="train them privately; default: trusted")
    args = parser.parse_args()
    privacy = {"epsilon": args.epsilon} if args.epsilon else "trusted"
    suffix = f" at epsilon {args.epsilon:g}" if args.epsilon else ""
    models: Contenders = {
        name + suffix: partial(contenders.federated, name, privacy) for name in args.models
    }
    models |= {"Boosting": contenders.boosting, "Linear": contenders.linear}
    results, reports = Results(args.results), []
    with tempfile.TemporaryDirectory() as state:
        # These runs on public data stay out of the device's tally.
        os.environ["XDG_STATE_HOME"] = state
        for half in args.halves:
            if tables := [table for table in HALVES[half] if table.name in args.tables]:
                for table in tables:
                    measure(results, table, models)
                reports.append(f"\nThe {half} half\n\n{report(results, tables, models)}")
    print("\n".join(reports))


if __name__ == "__main__":
    main()
