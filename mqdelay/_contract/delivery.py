"""How a backend hands messages to a worker."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from mqdelay._model.envelope import Envelope


class Delivery(Protocol):
    """One group's copy of a message, held by this process until it is acked or replaced."""

    @property
    def envelope(self) -> Envelope: ...

    @property
    def interruptions(self) -> int:
        """How often this copy was handed out and never settled. A successor starts again at 0."""

    @property
    def fingerprint(self) -> Hashable:
        """Equal for two deliveries of the same copy, so that a worker knows a message that it still has."""

    @property
    def held(self) -> bool:
        """False once it is settled, or known to be lost. Settling it then does nothing."""

    def ack(self) -> None:
        """Delete it. The backend tells the server at once, in the background."""

    async def replace(self, successor: Envelope) -> None:
        """Store a successor for this group alone, then delete this copy. Safe to repeat after an error.

        The successor waits until its `due_ms`, or joins the group's dead letters if it has an `error`.
        """


class Subscription(Protocol):
    """Keeps delivering through outages until it is stopped, logging what goes wrong."""

    @property
    def healthy(self) -> bool: ...

    def resize(self, capacity: int) -> None:
        """Change how many unsettled deliveries may be held. With 0, it fetches none."""

    def keep_while_blocked(self, started: Callable[[], Sequence[Delivery]]) -> None:
        """If the event loop is blocked for long, try to keep these deliveries, and let the others go.

        `started` is called on another thread.
        """

    async def regain(self, delivery: Delivery) -> None:
        """After a long attempt, find out whether a delivery is still `held`, and get it back if possible.

        A handler that holds the GIL can cost the process its lease or its connection, unnoticed.
        """

    async def stop(self) -> None:
        """Deliver no more. What is held can still be settled. Never raises."""

    async def close(self) -> None:
        """Send the last acks and let go. What is still held is delivered again. Never raises."""
