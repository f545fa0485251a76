"""A message as it is stored, and the place where a group gets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


@dataclass(slots=True)
class Envelope:
    """A message as it is stored. A backend gives back every field unchanged, but `replace` and `delay_ms`."""

    id: str
    """Not unique: a message may be published again under its id, and both copies are delivered."""
    topic: str
    body: bytes
    due_ms: int
    """By the sender's clock; for a dead letter, when it failed.

    A backend never compares it with a server's clock. It takes `clock.wait_until(due_ms)` as it sends,
    and has the server wait that long.
    """
    content_type: str
    headers: dict[str, Any]
    key: str | None = None
    key_version: str | None = None
    """Which publish of its key this is, for backends that need to know."""
    attempt: int = 1
    error: str | None = None
    """Set on a dead letter, and only there."""
    interruptions: int = 0
    """Those of earlier copies, carried over by a worker that put the message back without running it."""
    properties: Mapping[str, str] | None = None
    """What another publisher said about the message beside its headers. Only RabbitMQ has these."""
    first_due_ms: int | None = None
    """When the publisher asked for it to run. None while that is `due_ms`."""
    expires_ms: int | None = None
    """How long after its first due time an attempt may still start. None for no limit."""
    replace: bool = True
    """Whether publishing it withdraws a waiting message with the same key. It is not stored."""
    late_since_ms: int | None = None
    """When this attempt fell due, if it has since been stored again to wait for its turn under a limit."""
    delay_ms: int = field(default=0, init=False, compare=False)
    """The whole wait, if known, so that a round one stays round through a pause. A copy does not have it."""

    @property
    def attempt_due_ms(self) -> int:
        return self.due_ms if self.late_since_ms is None else self.late_since_ms

    @property
    def origin_ms(self) -> int:
        """The first due time, whether or not the message has been moved since."""
        return self.due_ms if self.first_due_ms is None else self.first_due_ms

    def moved_to(self, due_ms: int) -> "Envelope":
        """A copy that is due at another time, and remembers when it was first due."""
        origin_ms = self.origin_ms
        return replace(self, due_ms=due_ms, first_due_ms=None if due_ms == origin_ms else origin_ms)

    def is_expired_at(self, time_ms: int) -> bool:
        """Whether an attempt that started then would be too late."""
        return self.expires_ms is not None and time_ms > self.origin_ms + self.expires_ms


class Inbox(NamedTuple):
    """One group's share of one topic."""

    group: str
    topic: str
