"""Measure what one of five simulated peers learns of the others' made-up rows."""

import argparse
import sys

from scripts.privacy_audit.canaries import CONFIDENCE
from scripts.privacy_audit.promises import FULL, PRIVACY, REDUCED, audit

LINE = "{:<11}{:<18}{:<37}{:<20}{}"


def main(arguments: list[str] | None = None) -> int:
    """Print the findings. The exit code is 1 if a promise fails."""
    parser = argparse.ArgumentParser(prog="python -m scripts.privacy_audit", description=__doc__)
    parser.add_argument("--reduced", action="store_true", help="fewer rows, and a looser bound")
    size = REDUCED if parser.parse_args(arguments).reduced else FULL
    print(LINE.format("Run", "Measure", "Result", "Promise", "Kept"))
    failed = False
    for row in audit(size):
        verdict = "yes" if row.kept else "NO"
        print(LINE.format(row.run, row.measure, row.result, row.promise, verdict), flush=True)
        failed |= not row.kept
    print(
        "\nDistances are root mean squares over a row's features, in deviations.\n"
        f"Bounds are from {size.side**2:,} canaries, at {CONFIDENCE:.0%} confidence "
        f"and delta {PRIVACY.delta:g}."
    )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
