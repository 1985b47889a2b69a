"""A finished model as one ONNX file, from raw inputs to answers. It needs the extra `onnx`."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.card import Card
from dasgd_node.data.new_inputs import encoding_of, new_inputs
from dasgd_node.data.table_encoding import TableEncoding
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.answers import Answers, OneClass, Rule, Threshold
from dasgd_node.models.onnx_inputs import UNSEEN, ArrayInputs, Port, TableInputs
from dasgd_node.models.prediction import Predictor

OPSET, ML_OPSET, ML_DOMAIN = 18, 2, "ai.onnx.ml"
BATCH = "batch"
# Protocol Buffers hold no more.
MAX_BYTES = 2 << 30
# The samples that the model is traced with, and those that the file is then tried on.
TRACED, TRIED = 3, 8
TOLERANCE = 1e-3
# Before the names of the graph's own values, which no column may share.
_INNER = "dasgd/"


@dataclass(frozen=True)
class OnnxFile:
    content: bytes
    inputs: list[Port]
    outputs: list[str]


class _Whole(nn.Module):
    def __init__(self, inputs: nn.Module, model: nn.Module, rule: Rule, dtype: torch.dtype) -> None:
        super().__init__()
        self.inputs, self.model, self._rule, self._dtype = inputs, model, rule, dtype

    def forward(self, groups: list[Tensor]) -> list[Tensor]:
        batch = self.inputs(*groups)
        output = self.model(batch.to(self._dtype) if batch.is_floating_point() else batch)
        answers = self._rule(getattr(output, "logits", output))
        return [part for part in answers if part is not None]


def onnx_file(predictor: Predictor, card: Card, threshold: Threshold | None) -> OnnxFile:
    """The file, once it has given `predict`'s answers. It takes its names from `card`."""
    inputs = _inputs_of(predictor, card)
    if lacking := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise InputError(
            f"writing ONNX needs {', '.join(lacking)}; install the extra with "
            "pip install 'dasgd-node[onnx]'"
        )
    if sum(tensor.nbytes for tensor in predictor.model.state_dict().values()) >= MAX_BYTES:
        raise InputError(f"the model is over {MAX_BYTES >> 30} GiB, which no ONNX file holds")
    samples, fed = inputs.made_up(TRIED)
    rule, expected = predictor.answers(new_inputs(card, samples, None), threshold)
    outputs = [name for name, part in expected._asdict().items() if part is not None]
    whole = _Whole(inputs, predictor.answering.cpu(), rule, predictor.dtype).eval()
    model = _traced(whole, inputs.groups, outputs)
    classes = (
        card.classes[: len(rule.classes)] if card.classes and isinstance(rule, OneClass) else []
    )
    ports = _add_inputs(model, inputs.groups, outputs)
    _add_outputs(model, outputs, classes)
    model.metadata_props.add(key="model.json", value=card.model_dump_json())
    if classes:
        model.metadata_props.add(key="classes", value=json.dumps(classes))
    if card.targets:
        model.metadata_props.add(key="targets", value=json.dumps(card.targets))
    file = OnnxFile(model.SerializeToString(), ports, outputs)
    columns = [fed[port.name] for group in inputs.groups for port in group]
    _require_same_answers(file, columns, expected)
    return file


def _inputs_of(predictor: Predictor, card: Card) -> ArrayInputs | TableInputs:
    if predictor.reads_text:
        raise InputError(
            "a text model needs its tokenizer, which ONNX cannot hold; "
            "export it to a folder, with a name that does not end in .onnx"
        )
    if isinstance(encoding := encoding_of(card), TableEncoding):
        return TableInputs(encoding)
    if not (shape := encoding.shape if encoding else card.shape):
        raise InputError(
            "this run did not record the shape of a sample; give it as in --shape 3,32,32, "
            "or `shape=(3, 32, 32)` in Python"
        )
    whole = predictor.takes_indexes and not (encoding and encoding.mean)
    dtype = torch.int64 if whole else predictor.dtype
    return ArrayInputs(encoding or ArrayEncoding(shape=shape), dtype)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter tells of its own workings, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _traced(whole: nn.Module, groups: list[list[Port]], outputs: list[str]) -> Any:
    import onnx

    def example(ports: list[Port]) -> Tensor:
        dtype = np.int64 if ports[0].codes else ports[0].dtype
        return torch.from_numpy(np.zeros((TRACED, *(ports[0].shape or [len(ports)])), dtype))

    batch = {0: torch.export.Dim(BATCH)}
    try:
        with _quietly():
            program = torch.onnx.export(
                whole,
                (list(map(example, groups)),),
                dynamo=True,
                dynamic_shapes=([batch] * len(groups),),
                output_names=outputs,
                opset_version=OPSET,
                verbose=False,
            )
            assert program is not None
            model = program.model_proto
    except Exception as error:
        why = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot write this model as ONNX: {why:.400}") from error
    # These hold stack traces, with paths on this machine.
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    return onnx.compose.add_prefix(model, _INNER)


def _add_inputs(model: Any, groups: list[list[Port]], outputs: list[str]) -> list[Port]:
    """Put the ports before the traced graph, whose inputs each take a group side by side."""
    from onnx import helper

    graph, nodes, ports = model.graph, [], []
    traced = [value.name for value in graph.input]
    taken = {*outputs, *(port.name for group in groups for port in group)}
    graph.ClearField("input")
    for group, joined in zip(groups, traced, strict=True):
        parts = [f"{joined}/{place}" for place in range(len(group))]
        for port, part in zip(group, parts, strict=True):
            name = port.name
            while port.name in outputs and name in taken:
                name = f"input_{name}"
            ports.append(replace(port, name=name))
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
            graph.input.append(helper.make_tensor_value_info(name, kind, [BATCH, *port.shape]))
            if port.codes:
                nodes.append(_look_up(model, name, f"{part}/code", port.codes))
                name = f"{part}/code"
            if port.shape:
                nodes.append(helper.make_node("Identity", [name], [part]))
            else:
                nodes.append(helper.make_node("Flatten", [name], [part], axis=1))
        nodes.append(helper.make_node("Concat", parts, [joined], axis=1))
    nodes += graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
    return ports


def _look_up(model: Any, words: str, coded: str, codes: dict[str, int]) -> Any:
    from onnx import helper

    if all(opset.domain != ML_DOMAIN for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    return helper.make_node(
        "LabelEncoder",
        [words],
        [coded],
        domain=ML_DOMAIN,
        keys_strings=list(codes),
        values_int64s=list(codes.values()),
        default_int64=UNSEEN,
    )


def _add_outputs(model: Any, outputs: list[str], classes: Sequence[str]) -> None:
    """Name the answers, and spell out the predicted class."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    for name, value in zip(outputs, graph.output, strict=True):
        if classes and name == outputs[0]:
            words = numpy_helper.from_array(np.array(classes, object), f"{_INNER}/classes")
            graph.initializer.append(words)
            graph.node.append(helper.make_node("Gather", [words.name, value.name], [name]))
            value.type.tensor_type.elem_type = TensorProto.STRING
        else:
            graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name


def _require_same_answers(file: OnnxFile, columns: list[np.ndarray], expected: Answers) -> None:
    """A trace misses branches in Python, and a runtime may lack an operator or differ in one."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Rounding may tip a near tie between classes, so the numbers behind them are compared.
    wanted = [part for part in expected if part is not None][-1].numpy()
    with blaming("ONNX Runtime cannot run this model, so nothing was written"):
        session = onnxruntime.InferenceSession(file.content, options, ["CPUExecutionProvider"])
        for rows in (slice(1), slice(None)):
            feed = {port.name: c[rows] for port, c in zip(file.inputs, columns, strict=True)}
            found = session.run(file.outputs, feed)[-1]
            close = found.shape == wanted[rows].shape and np.allclose(
                found, wanted[rows], 0, TOLERANCE * np.abs(wanted).max()
            )
            if not close:
                raise InputError(
                    "ONNX Runtime answers otherwise than the model does, so nothing was written; "
                    "look for random draws in the model, or for code that depends on the batch"
                )
