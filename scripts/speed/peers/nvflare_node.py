"""NVFlare's gradient tracking on the trivial problem, with a row written for each iteration."""

import json
import time
from pathlib import Path
from typing import Any

from nvflare.app_opt.p2p.executors import GTExecutor
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from scripts.speed.programs import trivial


class Timed(GTExecutor):
    def __init__(self, index: int, count: int, batch_size: int, iterations: int, out: str) -> None:
        # NVFlare reads these attributes to build the executor again at its site.
        self.index, self.count, self.batch_size = index, count, batch_size
        self.iterations, self.out = iterations, out
        data = TensorDataset(*trivial.wide(index, count))
        # One long epoch, since NVFlare evaluates at the end of each.
        sampler = RandomSampler(data, num_samples=batch_size * iterations)
        train, test = DataLoader(data, batch_size, sampler=sampler), DataLoader(data, len(data))
        super().__init__(trivial.model((trivial.WIDE,)), nn.CrossEntropyLoss(), train, test)
        self._rows: list[dict[str, float]] = []
        self._sent = 0

    def _to_message(self, x: Any) -> Any:
        message = super()._to_message(x)
        size = sum(array.nbytes for arrays in message.values() for array in arrays)
        self._sent += size * len(self.neighbors)
        self._rows.append(
            {"iteration": len(self._rows), "seconds": time.time(), "bytes_sent": self._sent}
        )
        return message

    def _post_algorithm_run(self, *_: Any) -> None:
        lines = "".join(json.dumps(row) + "\n" for row in self._rows)
        Path(self.out, f"n{self.index}.jsonl").write_text(lines)
