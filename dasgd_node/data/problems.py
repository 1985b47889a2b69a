"""Faults in the data that are told together."""

from collections.abc import Iterator
from contextlib import contextmanager

from dasgd_node.errors import InputError

MOST_LISTED = 30


class TooLittle(InputError):
    """The data lacks a column or a class, which other peers' data could make up for."""


class Problems(list[str]):
    """Reading goes on past these, so that one message can list them all."""

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.append(str(error))

    def refuse(self, error: type[InputError] = InputError) -> None:
        """Raise `error` if there are any."""
        if len(found := list(dict.fromkeys(self))) > 1:
            more = [f"and {len(found) - MOST_LISTED:,} more"] * (len(found) > MOST_LISTED)
            lines = [f"the data has {len(found):,} problems:", *found[:MOST_LISTED], *more]
            raise error("\n  ".join(lines))
        if found:
            raise error(found[0])
