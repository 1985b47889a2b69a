"""The same curves as TensorBoard's event files."""

import re
from collections.abc import Mapping
from pathlib import Path

from dasgd_node.errors import InputError
from dasgd_node.node.folder import storing
from dasgd_node.report.comparison import Case
from dasgd_node.report.curves import outline
from dasgd_node.report.nodes import NodeRecord
from dasgd_node.report.runs import Run

# TensorBoard itself shows 1,000 points of a curve.
MOST_POINTS, FEWEST_POINTS = 1000, 20
# For one metric, over all boards. Writing a point takes a fifth of a millisecond.
POINTS = 10_000

Boards = Mapping[Path, NodeRecord | Run]


def boards_of_run(run: Run) -> Boards:
    return {_folder(node.id): node for node in run.nodes}


def boards_of_comparison(cases: list[Case]) -> Boards:
    """The mean over each run's nodes, also for runs that failed."""
    return {
        _folder(f"{number}-{case.label}") / f"seed-{trial.seed}": trial.run
        for number, case in enumerate(cases, 1)
        for trial in case.trials
        if trial.run
    }


def write_boards(boards: Boards, folder: Path) -> None:
    """One TensorBoard run for each board, in place of those that an earlier report wrote."""
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise InputError(
            "--tensorboard needs TensorBoard: pip install 'dasgd-node[tensorboard]'"
        ) from None
    points = min(MOST_POINTS, max(FEWEST_POINTS, POINTS // max(1, len(boards))))
    with storing(folder):
        for earlier in list(folder.rglob("events.out.tfevents.*")):
            earlier.unlink()
        for name, board in boards.items():
            writer = Writer(str(folder / name))
            nodes = board.nodes if isinstance(board, Run) else [board]
            for key in sorted({key for node in nodes for key in node.columns} - {"iteration"}):
                steps, values = board.curve(key, "iteration")
                for row in outline(values, points):
                    writer.add_scalar(key, values[row], int(steps[row]))
            writer.close()


def _folder(name: str) -> Path:
    return Path(re.sub(r"^\.|[^\w=,.+-]", "_", name, flags=re.ASCII)[:120])
