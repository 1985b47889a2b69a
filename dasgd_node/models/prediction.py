"""A finished run's model, applied to new samples."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dasgd_node.data.batches import in_chunks
from dasgd_node.data.card import CARD, CODE, PRETRAINED, RECONSTRUCTION, Card
from dasgd_node.data.factories import borrowing
from dasgd_node.data.hub import ModelFiles, loading
from dasgd_node.data.source import Examples
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.answers import Answers, Quantities, Rule, Threshold, rule_for
from dasgd_node.models.autoencoder import AnomalyScore, AutoencoderBlueprint
from dasgd_node.models.blueprint import Blueprint, read_weights
from dasgd_node.models.devices import pick_device, widen
from dasgd_node.models.normalisation import match_saved_norms
from dasgd_node.models.pretrained import rebuilt
from dasgd_node.models.weights import copied, for_loading
from dasgd_node.topology.data import Decimal
from dasgd_node.topology.model import GIVEN, Model

if TYPE_CHECKING:
    from dasgd_node.data.new_inputs import NewInputs
    from dasgd_node.data.text import TextRows

# The input values in one batch, and the most samples.
BATCH_VALUES = 1 << 21
BATCH_SAMPLES = 4096
BATCH_TEXTS = 32
# The most tokens by which a language model continues a text.
NEW_TOKENS = 32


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
        self.files = None
        if spec.from_hub and like is None:
            self.files = ModelFiles(str(folder / PRETRAINED), folder / PRETRAINED)
            self.model = rebuilt(self.files, card).eval()
        else:
            with nullcontext() if factory else borrowing(code):
                kind = AutoencoderBlueprint if card.loss == RECONSTRUCTION else Blueprint
                blueprint = kind(spec, code, None if like is None else copied(like))
                model = blueprint.build(0, card.shape, card.outputs, {"inputs": card.inputs})
                self.model = model.cpu().eval()
        saved = read_weights(weights)
        self.dtype = torch.float32
        if any(tensor.dtype == torch.float64 for tensor in saved.values()):
            self.model, self.dtype = self.model.double(), torch.float64
        with blaming(f"{weights} does not fit the model"):
            match_saved_norms(self.model, saved)
            self.model.load_state_dict(for_loading(self.model, saved))

    @property
    def answering(self) -> nn.Module:
        """The module whose outputs are read as answers."""
        return AnomalyScore(self.model) if self.card.loss == RECONSTRUCTION else self.model

    @property
    def reads_text(self) -> bool:
        return bool(self.files and not self.files.is_timm)

    @property
    def takes_indexes(self) -> bool:
        return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.model.modules())

    def read(
        self, given: Any, decimal: Decimal | None, others: Collection[str] = ()
    ) -> "NewInputs":
        """New samples, encoded as the run's own were, with a warning if they are unlike those.

        `others` are columns that the caller has a use for. Only this method needs Arrow.
        """
        from dasgd_node.data.new_inputs import new_inputs, new_texts
        from dasgd_node.models.drift import warn_of_drift

        if self.files and self.reads_text:
            return new_texts(self.card, given, self.files.tokenizer(), decimal)
        inputs = new_inputs(self.card, given, decimal, others)
        warn_of_drift(inputs)
        return inputs

    def outputs(self, examples: Examples) -> Iterator[Tensor]:
        """The model's raw outputs, a batch at a time."""
        device = pick_device("auto", self.dtype, 0)
        widen(self.model, self.dtype)
        model, rows = self.answering.to(device), np.arange(len(examples))
        size, indexes = BATCH_TEXTS, self.takes_indexes
        if arrays := next(in_chunks(examples, rows[:1], 1)).args:
            size = min(max(BATCH_VALUES // arrays[0].numel(), 1), BATCH_SAMPLES)
        for batch in in_chunks(examples, rows, size):
            if arrays and not indexes and batch.args[0].dtype == torch.int64:
                # Whole numbers typed by hand stand for real ones.
                batch = replace(batch, args=(batch.args[0].to(self.dtype),))
            with blaming("the model cannot take the input"), torch.no_grad():
                output = batch.to(device, self.dtype).through(model).cpu()
            yield output

    def answers(
        self, inputs: "NewInputs", threshold: Threshold | None = None
    ) -> tuple[Rule, Answers]:
        """The answers for all samples, and the rule that gave them."""
        outputs = self.outputs(inputs.examples)
        rule = rule_for(self.card, first := next(outputs), threshold)
        with blaming("the model's outputs differ in shape"):
            output = torch.cat([first, *outputs])
        # A logit of minus infinity rules a class out.
        wrong = output.isnan() | output.isposinf() if self.card.classes else ~output.isfinite()
        if wrong.any():
            name = inputs.names[int(wrong.nonzero()[0, 0])]
            raise InputError(
                f"{inputs.where}, {inputs.heading} {name}: the model's output is not a finite "
                "number; look for an extreme value there"
            )
        # In single precision, sure answers would all have a probability of exactly 1.
        return rule, rule(output if isinstance(rule, Quantities) else output.double())

    def continuations(self, inputs: "NewInputs") -> Iterator[str]:
        """What follows each text, by the likeliest token each time. A long text loses its start."""
        texts = cast("TextRows", inputs.examples)
        device, tokenizer = pick_device("auto", self.dtype, 0), texts.tokenizer
        model: Any = self.model.to(device, self.dtype)
        room = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        new = min(NEW_TOKENS, room // 2)
        for ids in texts.tokens(np.arange(len(texts)))["input_ids"]:
            prompt = torch.tensor([ids[new - room :] or [tokenizer.eos_token_id]], device=device)
            with loading("the model cannot continue the text"):
                whole = model.generate(
                    input_ids=prompt,
                    attention_mask=torch.ones_like(prompt),
                    max_new_tokens=new,
                    do_sample=False,
                    pad_token_id=tokenizer.pad_token_id,
                )
            yield tokenizer.decode(whole[0, prompt.shape[1] :], skip_special_tokens=True)
