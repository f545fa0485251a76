"""What a group's processes share besides messages: their pauses, and who leads a limited topic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from mqdelay._model.envelope import Inbox

WATCH_OUTAGE = "Cannot read the group's pauses, so a new pause or a resume has no effect yet"


class Pause(NamedTuple):
    """A time in which a group starts no message."""

    topic: str | None
    """None for all of the group's topics."""
    left_ms: int | None
    """None if it lasts until it is resumed."""
    throttled: bool = False
    """Whether a handler asked for it, and not an operator. A topic can have one of each kind."""


class Watch(Protocol):
    @property
    def failing(self) -> bool:
        """Whether it cannot read the pauses just now."""

    async def close(self) -> None:
        """Never raises."""


class Lead(Protocol):
    """The right to run a limited topic, which one process has at a time. It keeps itself alive."""

    @property
    def held(self) -> bool:
        """False, for good, from before another process can get it. It is asked before every start."""

    async def release(self) -> None:
        """Call it also once the lead is lost: until then, no other process may get it. Never raises."""


class Controls(Protocol):
    async def pause(self, group: str, pause: Pause) -> None:
        """It outlasts restarts. An operator's pause replaces the last one. A throttle never shortens one."""

    async def resume(self, group: str, topic: str | None) -> None:
        """End a topic's pauses of both kinds, or with None all of the group's."""

    async def pauses(self, group: str) -> Sequence[Pause]:
        """Those in force. Creates nothing."""

    async def watch(self, group: str, changed: Callable[[Sequence[Pause]], None]) -> Watch:
        """Call `changed` with the pauses in force before returning, and again soon after each change.

        It may be called when nothing has changed, and need not be when a pause runs out. It keeps trying
        through outages.
        """

    async def try_lead(self, inbox: Inbox) -> Lead | None:
        """None if another has it, even another worker on this client, or may still believe that it has."""

    async def led(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        """Those that some process leads now. Creates nothing."""

    async def may_know(self, group: str) -> bool:
        """False if it is certain that the group has never been set up or watched."""

    async def remove(self, group: str) -> None:
        """Delete all that is kept for a group that is retired."""


class ClosableControls(Controls, Protocol):
    """A module that can keep them for a broker has `open_controls(address, settings)`."""

    async def close(self) -> None: ...
