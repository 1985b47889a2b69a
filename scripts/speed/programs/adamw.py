"""Plain AdamW training of ResNet-18 on one shard, with the imports that a node has."""

import argparse
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torchvision.models import resnet18


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shard")
    parser.add_argument("batch_size", type=int)
    parser.add_argument("iterations", type=int)
    parser.add_argument("result", type=Path)
    options = parser.parse_args()
    for module in ("cli.progress", "node.networked", "data.npz"):
        import_module(f"dasgd_node.{module}")
    arrays = {name: torch.from_numpy(array) for name, array in np.load(options.shard).items()}
    model = resnet18(num_classes=10)
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(options.iterations):
        rows = torch.randint(len(arrays["y_train"]), (options.batch_size,))
        images = ((arrays["x_train"][rows] - arrays["mean"]) / arrays["deviation"]).float()
        optimiser.zero_grad()
        cross_entropy(model(images.movedim(-1, 1)), arrays["y_train"][rows]).backward()
        optimiser.step()
    size = sum(parameter.nbytes for parameter in model.parameters())
    options.result.write_text(json.dumps({"model_bytes": size}))


if __name__ == "__main__":
    main()
