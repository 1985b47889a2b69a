"""Was joining worth it? A site trains on its own rows alone, behind a gate that leads nowhere."""

from collections.abc import Callable

from dasgd_node.data.spec import BATCH_SIZES, DataSpec
from dasgd_node.errors import Interrupted
from dasgd_node.node.pacing import Timed
from dasgd_node.node.replica import Replica
from dasgd_node.node.trainer import Hooks, Trainer
from dasgd_node.objective.task import Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.scores.findings import Site
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.group import Group


def train_alone(
    topology: Topology, me: str, task: Task, spec: DataSpec, leaving: Callable[[], bool]
) -> Site | None:
    """The scores of that model, on the rows on which the site scored the network's.

    `task` has an untrained model. The preprocessing and the settings are the network's, but no
    noise is added, since the model is thrown away.
    """
    changes: dict[str, object] = {"samples": {me: spec.samples[me]}, "allocation": None}
    changes["joined"] = []
    if spec.private:
        changes["batch_size"] = min(max(spec.samples[me] // 32, BATCH_SIZES[0]), BATCH_SIZES[1])
        if not spec.held_out_share[me]:
            # With a test set, the secret split has no use, and the usual one tells when to stop.
            changes["held_out_share"] = {}
    spec = spec.model_copy(update=changes)

    def wishes() -> int:
        if leaving():
            raise Interrupted("it was interrupted")
        return 0

    def ignore(*_: object) -> None:
        """Nothing of this run is kept but its final scores."""

    replica, group = Replica(topology, spec, task.learner(spec)), Group.alone(me)
    trainer = Trainer(group, Gate(group), replica, Hooks(wishes, ignore, ignore, ignore, ignore))
    trainer.train(False, Timed.NOTHING)
    trainer.finish()
    return replica.state.site
