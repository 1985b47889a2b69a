"""Write a fine-tuned Hugging Face or timm model as a folder that its own library loads."""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.errors import InputError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR/ID", help="a peer's folder of the run")
    parser.add_argument("out", type=Path, metavar="FOLDER", help="a new folder for the model")
    parser.add_argument(
        "--merge", action="store_true", help="for a LoRA run: the whole model, not the adapter"
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.api.finished import weights_of
    from dasgd_node.data.card import Card
    from dasgd_node.models.prediction import Predictor
    from dasgd_node.models.pretrained import export
    from dasgd_node.node.folder import storing
    from dasgd_node.topology.model import is_hub_name

    weights, out = weights_of(arguments.folder), arguments.out
    # Not the predictor's card, whose class names may be ones that privacy has withheld.
    card = Card.read(weights.parent)
    if not is_hub_name(card.name):
        raise InputError(
            "export is for Hugging Face and timm models that a topology names, and this run's is "
            f"{card.name or card.factory}; {weights} is a plain state_dict, and "
            "dasgd_node.load_model gives the module"
        )
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and export never overwrites; name a new folder")
    predictor = Predictor(weights)
    assert predictor.files is not None
    with storing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        # The folder appears whole or not at all.
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            (draft := Path(scratch, "model")).mkdir()
            call = export(predictor.model, predictor.files, card, draft, arguments.merge)
            # safetensors writes private files, whatever the umask.
            for file in draft.glob("*.safetensors"):
                file.chmod(draft.stat().st_mode & 0o666)
            draft.rename(out)
    print(f"Wrote {out}. Load it with {call.format(out)}")
