"""Whether what `data` asks to be learnt goes with the model, the training and the privacy level."""

from dasgd_node.topology.data import Data
from dasgd_node.topology.model import Model
from dasgd_node.topology.settings import Training

_TRUSTED = "or use `privacy: trusted`"


def require_trainable(data: Data, model: Model, training: Training) -> None:
    several = len(data.targets) > 1
    if model.from_hub and (data.own_loss_key or several):
        key = data.own_loss_key or "several targets"
        raise ValueError(f"data: {model.name} cannot be trained with {key}; use `model: tabular`")
    if data.own_loss_key and (training.loss or training.step):
        raise ValueError(
            f"training: {data.own_loss_key} brings its own loss; drop `loss` or `step`"
        )
    if data.event and training.batch_size == 1:
        raise ValueError("training.batch_size: a Cox loss compares a batch's rows, so 1 is too few")
    if several and training.loss == "cross_entropy":
        raise ValueError("training.loss: several targets take mse, or bce if they are yes or no")
    numbers = data.task == "regression" or training.loss == "mse"
    if training.class_weights and (data.own_loss_key or numbers):
        raise ValueError("training.class_weights: this task has no classes; drop the key")


def require_private(data: Data, training: Training) -> None:
    """Refuse what cannot keep the guarantee, or would quietly do nothing under it."""
    if data.event:
        raise ValueError(
            "data.event: a Cox loss compares each person with all others at risk, so one person's "
            "effect on it has no bound and it cannot be private; predict a yes/no column such as "
            f"death within a year, {_TRUSTED}"
        )
    if data.time:
        raise ValueError(
            "data.time: whether a person is among the latest depends on the other people, so that "
            f"split cannot be private; put the rows after a fixed date in `data.test`, {_TRUSTED}"
        )
    if training.class_weights:
        raise ValueError(
            "training.class_weights: private training cuts every person's gradient to one length, "
            f"which would undo the weights; drop the key and predict with --threshold, {_TRUSTED}"
        )
    if len(data.targets) > 1 and not data.task and training.loss not in ("mse", "bce"):
        raise ValueError(
            "data.target: under privacy the rows may not tell what several targets are; set "
            "`task: regression` for quantities, or `task: classification` for yes/no columns"
        )
