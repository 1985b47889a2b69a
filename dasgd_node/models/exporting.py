"""A finished model in a form that works without this package."""

from itertools import groupby
from pathlib import Path

from dasgd_node.data.card import Card
from dasgd_node.errors import InputError
from dasgd_node.models.answers import Threshold
from dasgd_node.models.prediction import Predictor
from dasgd_node.models.pretrained import export

ONNX_SUFFIX = ".onnx"


def write_model(
    predictor: Predictor,
    card: Card,
    path: Path,
    final: Path,
    merge: bool,
    threshold: Threshold | None,
) -> str:
    """Write ONNX or a folder, as the name of `path` says, and return how to use it at `final`.

    `card` is the run's own, without the class names that privacy has withheld.
    """
    if path.suffix.lower() == ONNX_SUFFIX:
        return _write_onnx(predictor, card, path, threshold)
    if predictor.files is None:
        raise InputError(
            f"for ONNX, name a file that ends in {ONNX_SUFFIX}; a folder export is for "
            "Hugging Face and timm models that a topology names, and this run's is "
            f"{card.name or card.factory}"
        )
    if threshold is not None:
        raise InputError(f"only an {ONNX_SUFFIX} file can hold a threshold")
    path.mkdir()
    call = export(predictor.model, predictor.files, card, path, merge)
    # safetensors writes private files, whatever the umask.
    for file in path.glob("*.safetensors"):
        file.chmod(path.stat().st_mode & 0o666)
    return f"Load it with {call.format(final)}"


def _write_onnx(predictor: Predictor, card: Card, path: Path, threshold: Threshold | None) -> str:
    from dasgd_node.models.onnx_file import BATCH, onnx_file

    file = onnx_file(predictor, card, threshold)
    path.write_bytes(file.content)
    lines = [f"It gives {' and '.join(file.outputs)}, and takes:"]
    ports = sorted(file.inputs, key=lambda port: port.meaning)
    for meaning, alike in groupby(ports, lambda port: port.meaning):
        first, *others = alike
        names = ", ".join(repr(port.name) for port in (first, *others[:7]))
        more = f" and {len(others) - 7:,} more" * (len(others) > 7)
        kind = "string" if first.codes else first.dtype.__name__
        shape = ", ".join(map(str, [BATCH, *first.shape]))
        lines.append(f"  {names}{more}: {kind} [{shape}], {meaning}")
    return "\n".join(lines)
