"""Brings an older release's folders up to date as they are read. Nothing else knows of them.

Release 0.1 wrote no run.json and no events.jsonl. A node's id, its peers and its faults are
recovered from its other files. The graph, the settings and the later keys of metrics.jsonl cannot
be, and a report leaves out whatever it has no values for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import AliasPath, BaseModel, Field

from dasgd_node.node.folder import CHECKPOINT, SETUP
from dasgd_node.report.nodes import Event, NodeRecord, read_header, read_node

_NO_SETUP = (
    "There is no run.json, as in folders of an older release, so the graph and the "
    "settings are not known."
)


class _Header(BaseModel):
    """What a checkpoint's header tells in place of run.json."""

    id: str | None = Field(None, validation_alias=AliasPath("own", "peer"))
    peers: dict[str, int] = Field({}, validation_alias=AliasPath("ledger", "terms", "samples"))


def read_upgraded(folders: Sequence[Path]) -> Iterator[NodeRecord]:
    """The records in one run's node folders. No file is changed."""
    # One run.json is enough to show that the other folders were only copied in part.
    older = not any((folder / SETUP).is_file() for folder in folders)
    for node in map(read_node, folders):
        if not (node.id and node.peers):
            node = _identified(node)
        if older:
            caveats = (_NO_SETUP,) if node.iterations else ()
            node = replace(node, events=node.events or _changes_of_size(node), caveats=caveats)
        yield node


def _identified(node: NodeRecord) -> NodeRecord:
    """Named by its summary, or else its checkpoint, or else its folder."""
    if node.summary:
        peer, peers = node.summary.id, list(node.summary.took_part)
    else:
        header = read_header(node.folder / CHECKPOINT, _Header)
        peer, peers = header.id or node.folder.resolve().name, list(header.peers)
    return replace(node, id=node.id or peer, peers=node.peers or peers)


def _changes_of_size(node: NodeRecord) -> list[Event]:
    """The rows count the members, but do not say who came or went."""
    iterations, members = node.curve("members")
    return [
        Event(
            iteration=int(iterations[row]),
            event="lost" if members[row + 1] < members[row] else "joined",
            message=f"the network went from {members[row]:g} to {members[row + 1]:g} members",
        )
        for row in np.flatnonzero(np.diff(members))
    ]
