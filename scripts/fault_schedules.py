"""Play seeded fault schedules over the in-memory transport.

    python -m scripts.fault_schedules [--count 1000] [--first 0]

Each must end without a hang, with the trackers summing to the gradients after every iteration,
and with every peer holding the optimum of the peers that took part at the end.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch

from tests.faults import play_schedule


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    failed, gaps = 0, [0.0]
    for seed in range(args.first, args.first + args.count):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
            try:
                gaps += play_schedule(seed, Path(out)).tracker_gaps
            except AssertionError as error:
                failed += 1
                print(f"seed {seed} failed: {error}", flush=True)
    print(f"{len(gaps) - 1} tracker sums checked; the largest error is {max(gaps):.1e}")
    print(f"{args.count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
