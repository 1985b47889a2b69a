"""Time and traffic of a run's finish, with a million made-up test rows over four simulated sites.

python -m scripts.scoring
"""

import os
import tempfile
import time
from typing import Any

import torch

import dasgd_node

SITES, TESTED, TRAINED, INPUTS = 4, 250_000, 2000, 20
CASES = {
    "Two classes": (2, "trusted"),
    "Ten classes": (10, "trusted"),
    "Two classes, under privacy": (2, {"epsilon": 3}),
}


def finish(classes: int, privacy: Any) -> tuple[float, int]:
    """Seconds and bytes from the last iteration to the saved models, at all sites together."""
    torch.manual_seed(0)
    weights = torch.randn(INPUTS, classes)

    def rows(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = torch.randn(count, INPUTS)
        return inputs, (inputs @ weights + 3 * torch.randn(count, classes)).argmax(1)

    latest: dict[str, tuple[float, int]] = {}
    ended: dict[str, Any] = {}
    dasgd_node.simulate(
        "mlp",
        [(rows(TRAINED), rows(TESTED)) for _ in range(SITES)],
        privacy=privacy,
        iterations=30,
        on_metrics=lambda row: latest.update({row["peer"]: (time.monotonic(), row["bytes_sent"])}),
        on_finish=lambda summary: ended.update(summary, at=time.monotonic()),
    )
    assert ended["test_samples"] == SITES * TESTED
    times, sent = zip(*latest.values(), strict=True)
    return ended["at"] - min(times), ended["bytes_sent"] - sum(sent)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as state:
        # Made-up data stays out of the device's privacy tally.
        os.environ["XDG_STATE_HOME"] = state
        for name, case in CASES.items():
            seconds, size = finish(*case)
            print(f"| {name} | {seconds:.1f} s | {size / 1e6:.2f} MB |", flush=True)
