"""A new run's first weights travel only where the members' own differ.

They mostly come from one file or one seed, and a large model would take minutes on a slow link.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.node.record import Record
from dasgd_node.node.replica import Replica
from dasgd_node.objective.flat import digest
from dasgd_node.optim.sharding import Shard
from dasgd_node.privacy.gate import Fact, Gate


@dataclass(frozen=True)
class Differences:
    """This member's x, and the shards of it that are not the same at every member."""

    x: Tensor
    shards: list[Shard]

    @classmethod
    def among(cls, gate: Gate, replica: Replica) -> "Differences":
        x, shards = replica.state.iterate.x, replica.method.problem.shards
        own = {shard.start: digest([shard.of(x)])[:16] for shard in shards}
        alike = gate.pool(Fact.STATE, own, dict[int, str], lambda a, b: dict(a.items() & b.items()))
        return cls(x, [shard for shard in shards if shard.start not in alike])

    def thinned(self, record: Record) -> Record:
        """A record of a state that has not begun, in which every vector is x."""
        parts = torch.cat([self.x[:0], *(shard.of(self.x) for shard in self.shards)])
        tensors = {name: parts if t is self.x else t for name, t in record.tensors.items()}
        return Record(record.header, tensors)

    def filled(self, record: Record) -> Record:
        """The inverse. A vector of another length is left for `Replica.restore` to refuse."""
        sizes, tensors = [shard.size for shard in self.shards], dict(record.tensors)
        for name, parts in record.tensors.items():
            if name.startswith("state/") and parts.shape == (sum(sizes),):
                tensors[name] = self.x.clone()
                for shard, part in zip(self.shards, parts.split(sizes), strict=True):
                    shard.of(tensors[name]).copy_(part)
        return Record(record.header, tensors)
