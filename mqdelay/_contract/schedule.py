"""Looking at the messages that are not yet due."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self, TypeAlias

from mqdelay._model.envelope import Envelope

Place: TypeAlias = tuple[int, str]
"""Where a message stands in its topic's order: a time by the backend's clock, and text that breaks ties."""


class Waiting(NamedTuple):
    """A message that is not yet due."""

    topic: str
    key: str | None
    id: str
    due_ms: int
    envelope: Envelope | None = None
    """None on a broker, where only the key's records can be read."""
    group: str | None = None
    """Set for a retry or a snooze, which waits for one group."""
    stored_at: Place | None = None
    """Set in a list, unless the messages are ordered by their due time and key."""

    @classmethod
    def of(cls, envelope: Envelope, group: str | None = None, stored_at: Place | None = None) -> Self:
        return cls(envelope.topic, envelope.key, envelope.id, envelope.due_ms, envelope, group, stored_at)

    @property
    def place(self) -> Place:
        return self.stored_at or (self.due_ms, self.key or "")


class Schedule(Protocol):
    """Nothing here creates, moves or holds anything on the server."""

    @property
    def note(self) -> str | None:
        """What `waiting` leaves out, if anything."""

    async def topics(self) -> Sequence[str]:
        """Those that may have a message waiting. Raises `Unsupported` if they cannot be listed."""

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        """Read what the topic's look-ups depend on, telling `progress` how many more records were read.

        This alone may outlast the timeout, for as long as records keep coming.
        """

    async def waiting(
        self, topic: str, within_ms: int | None, limit: int | None, after: Place
    ) -> list[Waiting]:
        """The first `limit` whose place is past `after`, in order. The timeout applies to each page."""
