"""The contract for looking into a backend and repairing it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from mqdelay._limits import DAY_MS, MAX_DELAY_MS

if TYPE_CHECKING:
    from mqdelay.backends.seam import Delivery, Inbox

TIME_LEFT_BOUNDS_MS = (60_000, 600_000, 3_600_000, DAY_MS, 30 * DAY_MS, MAX_DELAY_MS)


@dataclass(frozen=True, slots=True)
class GroupStats:
    """One group's share of one topic. None means that the backend cannot know."""

    group: str
    topic: str
    ready: int | None
    """Due, and not held by a worker."""
    dead: int | None
    consumers: int | None = None


@dataclass(frozen=True, slots=True)
class Stats:
    """None means that the backend cannot know."""

    waiting: int | None
    """Not yet due, retries included."""
    waiting_by_topic: Mapping[str, int] | None
    waiting_by_time_left: Mapping[int, int] | None
    """For each of `TIME_LEFT_BOUNDS_MS`, how many fall due between the bound before and that one."""
    parked: int | None
    """Due, with no group to go to."""
    parked_by_topic: Mapping[str, int] | None
    groups: Sequence[GroupStats] | None


@dataclass(frozen=True, slots=True)
class Finding:
    level: Literal["ok", "unknown", "warning", "fault"]
    text: str
    fix: str | None = None


class Admin(Protocol):
    async def inboxes(self) -> Sequence[Inbox]:
        """Every declared inbox. Raises `Unsupported`, with the way out, where they cannot be listed."""

    async def stats(self) -> Stats:
        """Count, and change nothing."""

    def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Delivery, None]:
        """The dead letters that are there now, oldest first. The caller closes the generator.

        `ack` drops one and `replace` replays it; both have reached the server once the generator is
        closed, and the others are as they were. A replay of a withdrawn message never runs.
        """

    async def remove(self, inbox: Inbox) -> None:
        """Delete an inbox with its backlog and its dead letters."""

    async def diagnose(self) -> Sequence[Finding]:
        """Check the server's version and settings, and its clock where that can be seen."""
