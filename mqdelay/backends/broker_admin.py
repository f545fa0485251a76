"""What a broker adds to the `Admin` contract when it can answer more by name than it can list."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from mqdelay.backends import admin
from mqdelay.backends.seam import Envelope, Inbox


@dataclass(frozen=True, slots=True)
class Stats(admin.Stats):
    """None means that the backend cannot know."""

    waiting_by_rung: Mapping[int, int] | None = None
    """RabbitMQ: by the wait, in milliseconds, of the queue that they are in now. Longer ones may follow."""
    unsorted: int | None = 0
    """RabbitMQ: parked, and not under any topic."""
    unreadable: int | None = 0
    """RabbitMQ: set aside outside any group's dead letters."""
    note: str | None = None
    """How to learn what is unknown."""


class Unreplayable:
    """Marks a dead letter that could not be sent again as it is. It can only be dropped."""


@runtime_checkable
class BrokerAdmin(Protocol):
    async def existing(self, named: Sequence[Inbox]) -> Sequence[Inbox]:
        """Leave out those that are known not to exist."""

    async def stats_with(self, named: Sequence[Inbox]) -> Stats:
        """Like `Admin.stats`, and counts these inboxes even if none can be listed."""

    async def round_trip(self, canary: Envelope, delay_ms: int, patience: float) -> float:
        """Send a delayed message to this process alone, and return the seconds that it took.

        Raises `Unsupported` if it cannot be tried, and `TimeoutError` after `patience` seconds.
        """
