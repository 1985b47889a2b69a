"""Play seeded fault schedules over the in-memory transport.

    python -m scripts.fault_schedules [--kind KIND] [--count 1000] [--first 0]

None may hang, ban a peer or leave two models. At full batch the trackers must also sum to the
gradients after every iteration, and the model must be the optimum of the last members. Under
privacy, every release must be on record and within the budget. The last three kinds also add
and remove peers, amid faults and splits, and a third of their networks meet at relays.
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import torch

from tests import schedules

KINDS = {
    "default": schedules.play_default,
    "full-batch": schedules.play_full_batch,
    "private": schedules.play_private,
    "changes": schedules.play_changes,
    "default-changes": schedules.play_default_changes,
    "private-changes": schedules.play_private_changes,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=KINDS, default="default")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable()
    failed, compared, gaps, hit = 0, 0, [], Counter()
    for seed in range(args.first, args.first + args.count):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
            try:
                network = KINDS[args.kind](seed, Path(out))
            except (AssertionError, OSError) as error:
                failed += 1
                print(f"seed {seed} failed: {error!r}", flush=True)
                continue
        compared += network.compared
        gaps += getattr(network, "tracker_gaps", [])
        hit.update(network.hit)
    print(f"x was compared bit for bit {compared} times")
    if gaps:
        print(f"{len(gaps)} tracker sums checked; the largest error is {max(gaps):.1e}")
    print("schedules with a fault during", ", ".join(f"{k}: {n}" for k, n in sorted(hit.items())))
    print(f"{args.count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
