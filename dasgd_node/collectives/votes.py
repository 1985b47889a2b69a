"""Votes that ride on other calls' parcels, and so cost no exchange of their own."""

from enum import IntFlag

from dasgd_node.transport.group import Group


class Vote(IntFlag):
    """As the wire schema lists them."""

    STEPPING = 1
    CHECKPOINT = 2
    HURRY = 4
    TROUBLE = 8


class Ballot:
    """One view's ballots, one after another. One closes when each vote has crossed the graph."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._closes: int | None = None

    def cast(self, votes: int) -> None:
        """Open a ballot with these votes, unless one is already travelling."""
        closes = self._group.hops + self._group.weights.diameter
        if self._closes in (None, closes):
            self._group.votes, self._closes = int(votes), closes

    def tally(self) -> Vote | None:
        """All that any member voted for, which all learn in the same call."""
        if self._closes is None or self._group.hops < self._closes:
            return None
        self._closes = None
        return Vote(self._group.votes)
