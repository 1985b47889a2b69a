"""Preparing a model for training: a list of passes, each of which makes one change."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.data.batches import Batch, Samples, Splitter
from dasgd_node.data.card import COX
from dasgd_node.data.seeds import seed_torch
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.devices import (
    CPU,
    first_line,
    has_narrow_layers,
    has_native_bfloat16,
    join_widths,
    name_of,
    narrow_tensors,
    widen,
)
from dasgd_node.models.normalisation import normalise_by_sample
from dasgd_node.models.tabular import Tabular
from dasgd_node.objective.batchnorm import (
    NetworkNorms,
    RunningStatistics,
    batch_norms,
    can_take_over,
    enter_training,
)
from dasgd_node.objective.flat import FlatModel
from dasgd_node.objective.losses import Labels, Measure, Rescaling, mse, reading_labels
from dasgd_node.objective.proof import PROOF_ROWS, Placement, has_filters, placements, prove
from dasgd_node.objective.steps import Step
from dasgd_node.objective.tracing import ModelTrace, trace_model
from dasgd_node.topology.settings import Training

# Below this many multiplications a batch, converting to bfloat16 costs more than it saves.
BFLOAT16_WORK = 2e8
BFLOAT16_COSINE = 0.98
# With this many multiplications in a batch for each trained value, a step and its exchange cost
# little beside the gradient. A smaller batch that still has them learns more in the same time.
AMPLE_WORK = 1024
# No batch is cut below these, on a CPU and on an accelerator, which would wait for its host.
LEAST_BATCH, LEAST_ACCELERATED_BATCH = 16, 32
# The rows of a batch that only has to show how the model is built.
FEW_ROWS = 2


@dataclass
class PreparedModel:
    """A model with its loss. The passes fill it in, and it is fixed from then on."""

    module: nn.Module
    measures: Mapping[str, Measure]
    device: torch.device
    # Computes the loss, if that is not among the measures.
    step: Step | None = None
    # Set if the loss is a mean over class labels.
    labels: Labels | None = None
    dtype: torch.dtype = field(init=False)
    placement: Placement = field(init=False)
    # Why each faster placement was passed over.
    setbacks: list[str] = field(default_factory=list)
    # The tensors that are saved narrower than they are trained.
    saved_widths: dict[str, torch.dtype] = field(init=False)
    flat: FlatModel = field(init=False)
    norms: NetworkNorms = field(init=False)
    running_statistics: RunningStatistics = field(init=False)
    rescaling: Rescaling | None = None
    # What the loss is divided by, so that gradients have the size they have at unit scale.
    loss_unit: float = 1.0
    bfloat16: bool = False
    # Whether the model may take in nothing of the rows but through its gradient.
    private: bool = False

    @contextmanager
    def isolated(self, stand_ins: Mapping[Tensor, Tensor] | None = None) -> Iterator[None]:
        """Run a private model on copies of its buffers, and on `stand_ins` for its parameters."""
        modules = list(self.module.modules()) if self.private else []
        tables: list[Any] = [module._buffers for module in modules]
        copies = {buffer: buffer.clone() for buffer in self.module.buffers()} if modules else {}
        if stand_ins:
            tables += [module._parameters for module in modules]
            copies |= stand_ins
        kept = [dict(table.items()) for table in tables]
        try:
            for table, tensors in zip(tables, kept, strict=True):
                for name, tensor in tensors.items():
                    table[name] = copies.get(tensor, tensor)
            yield
        finally:
            for table, tensors in zip(tables, kept, strict=True):
                for name in set(table.keys()) - set(tensors):
                    del table[name]
                for name, tensor in tensors.items():
                    table[name] = tensor

    def description(self) -> str:
        dtype = str(torch.bfloat16 if self.bfloat16 else self.dtype).removeprefix("torch.")
        return "; ".join([f"{self.placement}, in {dtype}", *self.setbacks])

    def placed(self, batch: Batch) -> Batch:
        return batch.to(self.device, self.dtype)

    def enter_scoring(self) -> None:
        if self.step:
            self.step.enter_scoring()
        else:
            self.module.eval()

    def count(self, batch: Batch) -> int:
        """How many terms the batch's loss is the mean of."""
        counted = self.labels.count(batch.target) if self.labels else None
        return len(batch.rows) if counted is None else counted

    def output(self, batch: Batch, bfloat16: bool = False) -> Any:
        """What the model returns. A step that shows nothing else gives its loss."""
        if self.step:
            with self._autocast(bfloat16):
                outcome = self.step(batch, with_output=True)
            return outcome.loss if outcome.output is None else outcome.output
        with self._autocast(bfloat16):
            output = batch.through(self.module)
        if isinstance(output, Tensor) and output.dtype in (torch.bfloat16, torch.float16):
            output = output.float()
        return self.rescaling.restored(output) if self.rescaling else output

    def loss(self, batch: Batch, bfloat16: bool = False) -> Any:
        if self.step is None:
            return self.measures["loss"](self.output(batch, bfloat16), batch.target)
        with self._autocast(bfloat16):
            return self.step(batch).loss

    def scores(self, batch: Batch, bfloat16: bool = False) -> tuple[Any, dict[str, Any]]:
        """The output for the measures, and the scores that a step gives by itself."""
        with self.isolated():
            if self.step is None:
                return self.output(batch, bfloat16), {}
            with self._autocast(bfloat16):
                outcome = self.step(batch, with_output=bool(self.measures))
        if self.measures and outcome.output is None:
            raise InputError(
                f"a metric needs the model's output, and {self.step.name} shows only its loss; "
                'return {"loss": ..., "logits": ...}, or the metric itself under its name'
            )
        return outcome.output, {**outcome.scores, "loss": outcome.loss}

    def gradient(self, batch: Batch, share: float, bfloat16: bool) -> tuple[Tensor, float]:
        """The flat gradient and the loss, each times the batch's `share` of the samples."""
        gradient, loss = self.queued_gradient(batch, share, bfloat16)
        return gradient, loss.item()

    def queued_gradient(self, batch: Batch, share: float, bfloat16: bool) -> tuple[Tensor, Tensor]:
        """The same, without waiting for the device."""
        factor = share / self.loss_unit
        with self.isolated():
            loss = self.loss(batch, bfloat16)
            gradient = self.flat.gradient(loss if factor == 1 else loss * factor)
        return gradient, loss.detach().reshape(()).to(gradient.dtype) * share

    def trial(self, batch: Batch) -> Any:
        """A pass in evaluation mode, to the end of what the user's code computes."""
        self.enter_scoring()
        return self.forward(batch)

    def forward(self, batch: Batch) -> Any:
        return self.step(batch).loss if self.step else batch.through(self.module)

    def _autocast(self, bfloat16: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if bfloat16 else nullcontext()


@dataclass
class Setting:
    """What the passes go by. The last fields are left by earlier passes for later ones."""

    samples: Samples
    spec: DataSpec
    training: Training
    seed: int
    trial: Batch = field(init=False)
    few_rows: Batch = field(init=False)
    trace: ModelTrace = field(init=False)
    multiplications_a_sample: float = field(init=False)


def keep_rows_out_of_buffers(model: PreparedModel, setting: Setting) -> None:
    model.private = True
    enter_training(model.module)
    normalise_by_sample(model.module)


def fold_gains(model: PreparedModel, setting: Setting) -> None:
    """A private run has too few steps to overfit, which is all that the gain guards against."""
    for layer in model.module.modules():
        if isinstance(layer, Tabular):
            layer.fold_gain()


def place_on_device(model: PreparedModel, setting: Setting) -> None:
    model.saved_widths = narrow_tensors(model.module)
    model.dtype = widen(model.module, getattr(torch, setting.training.dtype), frozen_too=False)
    if model.dtype != torch.float32:
        widen(model.module, model.dtype)
    model.module.to(model.device)


def take_trial_batch(model: PreparedModel, setting: Setting) -> None:
    setting.trial = model.placed(setting.samples.trial())
    setting.trial.require_finite()
    setting.few_rows = model.placed(setting.samples.trial(FEW_ROWS))


def make_up_trial_batch(model: PreparedModel, setting: Setting) -> None:
    """With this trial, no later pass can decide anything by the rows' values."""
    setting.trial = model.placed(made_up(setting.samples.trial()))
    setting.few_rows = model.placed(made_up(setting.samples.trial(FEW_ROWS)))


@torch.no_grad()
def keep_frozen_narrow(model: PreparedModel, setting: Setting) -> None:
    """Frozen 16-bit layers are widened only if the model cannot run otherwise."""

    def runs() -> bool:
        try:
            model.trial(setting.few_rows)
        except Exception:
            return False
        return True

    if has_narrow_layers(model.module):
        join_widths(model.module, runs, model.dtype)


def take_trace(model: PreparedModel, setting: Setting) -> None:
    """A model that its device cannot run, as for want of one operation, goes to the CPU."""
    with blaming("the model cannot take a batch"):
        try:
            setting.trace = trace_model(model.module, partial(model.trial, setting.few_rows))
        except Exception as error:
            if model.device == CPU:
                raise
            model.setbacks.append(f"{name_of(model.device)} fails with {first_line(error)}")
            _move(model, setting, CPU)
            setting.trace = trace_model(model.module, partial(model.trial, setting.few_rows))
    setting.multiplications_a_sample = setting.trace.multiplications / len(setting.few_rows.rows)


def prove_placement(model: PreparedModel, setting: Setting) -> None:
    rows = setting.samples.trial(PROOF_ROWS)
    rows = made_up(rows) if model.private else rows
    # PyTorch gets InstanceNorm's gradient wrong for a lone row that lies channels-last.
    instance_norm = any(isinstance(m, nn.InstanceNorm2d) for m in model.module.modules())
    channels_last = has_filters(model.module) and not (model.private and instance_norm)
    # TF32 rounds by far more than the margin that the bound on a person's gradient leaves.
    tf32 = (setting.training.precision, model.dtype) == (
        "auto",
        torch.float32,
    ) and not model.private
    model.enter_scoring()
    model.placement, setbacks = prove(
        model.module,
        lambda device: model.forward(rows.to(device, model.dtype)),
        setting.multiplications_a_sample * len(rows.rows),
        placements(model.device, channels_last, tf32),
    )
    model.setbacks += setbacks
    _move(model, setting, model.placement.device)


def place_measures(model: PreparedModel, setting: Setting) -> None:
    model.measures = {name: _placed(measure, model) for name, measure in model.measures.items()}


def flatten(model: PreparedModel, setting: Setting) -> None:
    model.flat = FlatModel(model.module, setting.trace.hidden)


def shrink_heavy_batches(model: PreparedModel, setting: Setting) -> None:
    size = LEAST_BATCH if model.device.type == "cpu" else LEAST_ACCELERATED_BATCH
    usual, ample = setting.samples.batch_size, AMPLE_WORK * model.flat.size
    while size < usual and size * setting.multiplications_a_sample < ample:
        size *= 2
    if size < usual and setting.training.batch_size == "auto":
        setting.samples.resize(size)
        setting.trial = model.placed(setting.samples.trial())


def weigh_classes(model: PreparedModel, setting: Setting) -> None:
    if weights := setting.spec.class_weights:
        _adjust_loss(model, weights=torch.tensor(weights, dtype=model.dtype, device=model.device))


@torch.no_grad()
def compare_risks(model: PreparedModel, setting: Setting) -> None:
    """A Cox loss needs a full batch in one piece. A shift of all risks leaves it as it is, so the
    last bias would only wander."""
    if setting.spec.loss != COX:
        return
    setting.samples.full_batch_chunk = len(setting.samples.examples)
    layer = setting.trace.output_layer
    if layer is not None and layer.bias is not None and layer.bias.requires_grad:
        model.flat.hold(layer.bias.zero_())


def read_labels(model: PreparedModel, setting: Setting) -> None:
    spec = setting.spec
    if spec.scored_as != "cross_entropy":
        return
    model.labels = labels_of(spec, setting.training)
    last = spec.reading != "classes" if spec.reading else setting.trace.features_last
    if last or model.labels != Labels():
        model.measures = reading_labels(model.measures, model.labels, last)
    if spec.reading and last:
        # Logits for every token outweigh all that a gradient keeps.
        setting.samples.batches_scored_at_once = 1


@torch.no_grad()
def rescale_targets(model: PreparedModel, setting: Setting) -> None:
    spec, trial = setting.spec, setting.few_rows
    if not spec.target_mean or spec.target_scales:
        return
    rescaling = Rescaling.fitting(setting.trace.output_layer, spec.target_mean, spec.target_scale)
    if rescaling and trial.through(model.module).numel() == trial.target.numel():
        model.rescaling = rescaling
        model.loss_unit = float(rescaling.scale) ** (2 if spec.loss == "mse" else 1)


def scale_each_target(model: PreparedModel, setting: Setting) -> None:
    """Several columns count alike, whatever their units. That is the loss, under any method."""
    if (spec := setting.spec).target_scales:
        scales = torch.tensor(spec.target_scales, dtype=model.dtype, device=model.device)
        _adjust_loss(model, scales=scales)
        model.rescaling = Rescaling.by_output(setting.trace.output_layer, spec.target_mean, scales)


@torch.no_grad()
def keep_trained_output(model: PreparedModel, setting: Setting) -> None:
    """A model that was trained before already answers in the target's units."""
    if not (rescaling := model.rescaling):
        return
    if mse(_trial_output(model, setting), setting.trial.target, rescaling.scale) < 0.5:
        rescaling.unfold()


@torch.no_grad()
def guess_trained_output(model: PreparedModel, setting: Setting) -> None:
    """The same without true targets: a fresh model answers near zero, and not near their mean."""
    if rescaling := model.rescaling:
        output = _trial_output(model, setting)
        standardised = (output - rescaling.mean) / rescaling.scale
        if output.square().mean() > max(1.0, float(standardised.square().mean())):
            rescaling.unfold()


def take_trained_output(model: PreparedModel, setting: Setting) -> None:
    if model.rescaling:
        model.rescaling.unfold()


def track_batchnorm(model: PreparedModel, setting: Setting) -> None:
    _take_over_batchnorm(model, setting.trace, shifted=False)


@torch.no_grad()
def shift_batchnorm(model: PreparedModel, setting: Setting) -> None:
    """Also holds at zero each bias that BatchNorm subtracts again.

    Its gradient is rounding noise, which Adam's scaling turns into full steps. It would
    wander until it swamped the signal in bfloat16 and outran the running mean.
    """
    for layer in _take_over_batchnorm(model, setting.trace, shifted=True):
        if (bias := setting.trace.norms[layer]) is not None and bias.requires_grad:
            layer.running_mean -= bias
            model.flat.hold(bias.zero_())


def try_bfloat16(model: PreparedModel, setting: Setting) -> None:
    model.bfloat16 = (
        (setting.training.precision, model.dtype) == ("auto", torch.float32)
        and not setting.spec.target_mean
        and setting.multiplications_a_sample * len(setting.trial.rows) > BFLOAT16_WORK
        and has_native_bfloat16(model.device)
        and _bfloat16_is_faithful(model, setting)
    )


Pass = Callable[[PreparedModel, Setting], None]

_PLACING = keep_frozen_narrow, take_trace, prove_placement, place_measures, flatten
# Keeps the arithmetic as the model's author wrote it.
AS_WRITTEN: tuple[Pass, ...] = (
    place_on_device,
    take_trial_batch,
    *_PLACING,
    weigh_classes,
    compare_risks,
    read_labels,
    scale_each_target,
    keep_trained_output,
    track_batchnorm,
)
# Changes the arithmetic where that trains faster or better.
TUNED: tuple[Pass, ...] = (
    place_on_device,
    take_trial_batch,
    *_PLACING,
    shrink_heavy_batches,
    weigh_classes,
    compare_risks,
    read_labels,
    rescale_targets,
    scale_each_target,
    keep_trained_output,
    shift_batchnorm,
    try_bfloat16,
)
# For `PrivateGradients`. Nothing in the prepared model depends on the rows' values.
PRIVATE: tuple[Pass, ...] = (
    keep_rows_out_of_buffers,
    fold_gains,
    place_on_device,
    make_up_trial_batch,
    *_PLACING,
    read_labels,
    rescale_targets,
    scale_each_target,
    guess_trained_output,
    track_batchnorm,
)


def continuing(passes: tuple[Pass, ...]) -> tuple[Pass, ...]:
    """For an earlier run's regression, which is known to answer in the target's units."""
    guesses = keep_trained_output, guess_trained_output
    return tuple(take_trained_output if each in guesses else each for each in passes)


def labels_of(spec: DataSpec, training: Training) -> Labels:
    return Labels(training.ignore_index, shifted=spec.reading == "next tokens")


def made_up(batch: Batch) -> Batch:
    """A batch of the same shapes. Whole numbers are 1, which suits indexes, lengths and masks."""
    random = torch.Generator().manual_seed(0)

    def like(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.is_floating_point():
            return torch.rand(leaf.shape, generator=random).to(leaf)
        return torch.ones_like(leaf)

    return replace(batch.mapped(like), reread=None)


def _adjust_loss(model: PreparedModel, **keywords: Any) -> None:
    model.measures = {**model.measures, "loss": partial(model.measures["loss"], **keywords)}


def _move(model: PreparedModel, setting: Setting, device: torch.device) -> None:
    model.device = device
    model.module.to(device)
    setting.trial, setting.few_rows = model.placed(setting.trial), model.placed(setting.few_rows)


def _placed(measure: Measure, model: PreparedModel) -> Measure:
    """A loss or metric that holds tensors, such as class weights, is copied to the model's side."""

    def placed(part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(model.device, model.dtype if part.is_floating_point() else None)
        return _placed(part, model) if callable(part) else part

    if isinstance(measure, partial):
        keywords = {name: placed(value) for name, value in measure.keywords.items()}
        return partial(placed(measure.func), *map(placed, measure.args), **keywords)
    if not isinstance(measure, nn.Module):
        return measure
    # A metric may keep tensors that are neither parameters nor buffers, which `to` also moves.
    tensors = [*measure.parameters(), *measure.buffers()]
    if model.device == CPU and all(placed(tensor) is tensor for tensor in tensors):
        return measure
    return deepcopy(measure).to(model.device, model.dtype)


def _trial_output(model: PreparedModel, setting: Setting) -> Tensor:
    outputs = Splitter().run(lambda part: model.placed(part).through(model.module), setting.trial)
    return torch.cat([torch.atleast_1d(output) for output in outputs])


def _take_over_batchnorm(model: PreparedModel, trace: ModelTrace, shifted: bool) -> list[Any]:
    enter_training(model.module)
    like = model.flat.parameters[0].detach()
    live = [layer for layer in batch_norms(model.module) if layer.training]
    taken = [layer for layer in live if layer in trace.norms and can_take_over(layer)]
    model.running_statistics = RunningStatistics(live, like)
    model.norms = NetworkNorms(taken, like, shifted)
    return taken


def _bfloat16_is_faithful(model: PreparedModel, setting: Setting) -> bool:
    gradients = []
    for bfloat16 in (False, True):
        seed_torch(setting.seed, model.device)
        try:
            gradients.append(model.gradient(setting.trial, 1.0, bfloat16)[0])
        except Exception:
            # If full precision fails as well, the first iteration reports it.
            return False
    full, coarse = gradients
    return bool(full.dot(coarse) > BFLOAT16_COSINE * full.norm() * coarse.norm())
