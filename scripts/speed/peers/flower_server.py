"""A Flower server that runs FedAvg and writes a JSON line after each round's evaluation."""

import argparse
import json
import time
from typing import Any, TextIO

from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg


class Recorded(FedAvg):
    """Counts the bytes of the weights that travel, in both directions."""

    def __init__(self, clients: int, rows: TextIO) -> None:
        super().__init__(
            min_fit_clients=clients,
            min_evaluate_clients=clients,
            min_available_clients=clients,
            accept_failures=False,
        )
        self._rows, self._bytes, self._first_step = rows, 0, 0.0

    def configure_fit(self, *arguments: Any, **keywords: Any) -> Any:
        return self._counted(super().configure_fit(*arguments, **keywords))

    def configure_evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        return self._counted(super().configure_evaluate(*arguments, **keywords))

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        self._first_step = max(result.metrics["first_step"] for _, result in results)
        return super().aggregate_fit(server_round, self._counted(results), failures)

    def aggregate_evaluate(self, server_round: int, results: Any, failures: Any) -> Any:
        if failures:
            raise RuntimeError(f"a client failed: {failures[0]}")
        correct = sum(result.metrics["correct"] for _, result in results)
        row = {
            "round": server_round,
            "accuracy": correct / sum(result.num_examples for _, result in results),
            "time": time.time(),
            "first_step": self._first_step,
            "bytes": self._bytes,
        }
        print(json.dumps(row), file=self._rows, flush=True)
        return super().aggregate_evaluate(server_round, results, failures)

    def _counted(self, messages: Any) -> Any:
        self._bytes += sum(len(t) for _, message in messages for t in message.parameters.tensors)
        return messages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("clients", type=int)
    parser.add_argument("rounds", type=int)
    parser.add_argument("rows", type=argparse.FileType("w"))
    options = parser.parse_args()
    start_server(
        server_address=options.address,
        config=ServerConfig(num_rounds=options.rounds),
        strategy=Recorded(options.clients, options.rows),
    )


if __name__ == "__main__":
    main()
