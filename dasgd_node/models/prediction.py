"""A finished run's model, applied to new samples."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dasgd_node.data.batches import in_chunks
from dasgd_node.data.card import CARD, CODE, Card
from dasgd_node.data.factories import borrowing
from dasgd_node.data.source import Examples
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.blueprint import Blueprint, read_weights
from dasgd_node.models.devices import pick_device
from dasgd_node.models.normalisation import match_saved_norms
from dasgd_node.models.weights import copied, for_loading
from dasgd_node.topology.model import GIVEN, Model

# The input values in one batch, and the most samples.
BATCH_VALUES = 1 << 21
BATCH_SAMPLES = 4096


class Predictor:
    """For a model that came from Python, `like` is such a module or `factory` builds one."""

    def __init__(
        self, weights: Path, like: nn.Module | None = None, factory: str | None = None
    ) -> None:
        folder = weights.parent
        self.card = card = Card.read(folder).with_own_classes(folder)
        if like is None and factory is None and card.name == GIVEN:
            raise InputError(
                "this run's model was a Python object; name a function that builds one with "
                "--model module:function, or pass one as `model=` in Python"
            )
        with blaming(f"{folder / CARD} is damaged"):
            spec = Model.model_validate({"name": card.name, "factory": card.factory})
        code = Path.cwd() if factory else (folder / CODE).absolute()
        spec = Model.model_validate({"factory": factory}) if factory else spec
        with nullcontext() if factory else borrowing(code):
            blueprint = Blueprint(spec, code, None if like is None else copied(like))
            self.model = blueprint.build(0, card.shape, card.outputs).cpu().eval()
        saved = read_weights(weights)
        self._dtype = torch.float32
        if any(tensor.dtype == torch.float64 for tensor in saved.values()):
            self.model, self._dtype = self.model.double(), torch.float64
        with blaming(f"{weights} does not fit the model"):
            match_saved_norms(self.model, saved)
            self.model.load_state_dict(for_loading(self.model, saved))

    def outputs(self, examples: Examples) -> Iterator[Tensor]:
        """The model's raw outputs, a batch at a time."""
        device = pick_device("auto", self._dtype, 0)
        model, rows = self.model.to(device, self._dtype), np.arange(len(examples))
        indexes = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in model.modules())
        sample = next(in_chunks(examples, rows[:1], 1)).args[0]
        size = min(max(BATCH_VALUES // sample.numel(), 1), BATCH_SAMPLES)
        for batch in in_chunks(examples, rows, size):
            if not indexes and batch.args[0].dtype == torch.int64:
                # Whole numbers typed by hand stand for real ones.
                batch = replace(batch, args=(batch.args[0].to(self._dtype),))
            with blaming("the model cannot take the input"), torch.no_grad():
                output = batch.to(device, self._dtype).through(model).cpu()
            yield output

    def answers(self, examples: Examples) -> Iterator[tuple[Any, Any]]:
        """Each sample's prediction, and the probability that the model gives it (or None)."""
        classes = self.card.classes
        for output in self.outputs(examples):
            output = output.flatten() if output.numel() == len(output) else output
            # Under the user's own loss, nothing says that a lone output is a logit.
            unknown = output.ndim == 1 and self.card.loss != "bce" and not classes
            if self.card.regression or unknown:
                # Through text, so that float32 shows the digits it has and no more.
                values = output.numpy().astype(str).astype(float).tolist()
                yield from ((value, None) for value in values)
                continue
            if output.ndim > 2:
                raise InputError(
                    f"the model's output for a sample has shape {tuple(output.shape[1:])}, which "
                    "is no single class; apply the model from dasgd_node.load_model yourself"
                )
            if output.ndim == 1 or self.card.loss == "bce":
                chosen, probability = (output > 0).long(), output.abs().sigmoid()
            else:
                # The user's own model may have more outputs than there are classes.
                probability, chosen = output[:, : len(classes or []) or None].softmax(1).max(1)
            labels = chosen.tolist()
            if classes and chosen.ndim == 1:
                labels = [classes[place] for place in labels]
            yield from zip(labels, probability.tolist(), strict=True)
