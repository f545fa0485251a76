"""What is said to a database.

A transaction is a list of statements that is known in advance. It takes one round trip, so a client that
stalls cannot sit on its locks. In a statement, `@now` is the store's time in milliseconds.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from mqdelay._runtime import pool
from mqdelay.backends.leases.store import Declined

Rows = list[tuple[Any, ...]]
Mode = Literal["read", "write", "durable", "append"]
"""A crash of the machine may undo the last plain writes, but not a durable one.

An `append` is a durable one that takes no lock and returns no rows, so it may travel in pieces.
"""


class Statement(NamedTuple):
    text: str
    values: Sequence[object] | Mapping[str, object] = ()
    """For `?` or for `:name`."""


class MissingTable(Declined):
    """Someone has dropped it or moved it."""


class Connection(pool.Connection, Protocol):
    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        """The rows of each statement."""
