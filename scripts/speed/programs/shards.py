"""Write each peer's part of a public data set as a file that both sides read quickly."""

import argparse
from pathlib import Path

import numpy as np

from dasgd_node.data.public import SCALES, public_source
from dasgd_node.topology.data import Data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("source", type=Path)
    parser.add_argument("partition")
    parser.add_argument("seed", type=int)
    parser.add_argument("limit", type=int, help="training samples in all, or 0 for no limit")
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()
    spec = Data(name=options.name, partition=options.partition, limit=options.limit or None)
    for index, file in enumerate(options.files):
        data = public_source(spec, options.source, options.seed, index, len(options.files)).open({})
        arrays = dict(zip(("mean", "deviation"), SCALES[options.name], strict=True))
        for part, examples in (("train", data.train), ("test", data.test)):
            # Under a small limit the test set shrinks too.
            step = max(1, len(examples) // len(data.train))
            for letter, tensor in zip("xy", examples.tensors, strict=True):
                arrays[f"{letter}_{part}"] = tensor.numpy()[::step]
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial := file.with_suffix(".partial.npz"), **arrays)
        partial.replace(file)


if __name__ == "__main__":
    main()
