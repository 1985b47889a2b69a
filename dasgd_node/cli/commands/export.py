"""Write a finished model as ONNX, or as a folder for transformers, PEFT or timm."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from dasgd_node.cli.commands.predict import add_finished_model, write_utf8


def configure(parser: ArgumentParser) -> None:
    add_finished_model(parser)
    parser.add_argument(
        "out",
        type=Path,
        metavar="FILE",
        help="a new file that ends in .onnx, or a new folder for a Hugging Face or timm model",
    )
    parser.add_argument(
        "--shape",
        type=_shape,
        metavar="N,N,...",
        help="the shape of one sample, where the run took them from your own code",
    )
    parser.add_argument(
        "--merge", action="store_true", help="for a LoRA run: the whole model, not the adapter"
    )


def _shape(typed: str) -> list[int]:
    if not all(size.strip().isdecimal() for size in typed.split(",")):
        raise ArgumentTypeError(f"'{typed}' is not like 20 or 3,32,32")
    return list(map(int, typed.split(",")))


def run(arguments: Namespace) -> None:
    from dasgd_node.api.finished import write_export

    usage = write_export(
        arguments.folder,
        arguments.out,
        arguments.model,
        arguments.shape,
        arguments.merge,
        arguments.threshold,
    )
    write_utf8()
    print(f"Wrote {arguments.out}. {usage}")
