"""The contract between the core and a backend.

A backend's module has `open_backend(address, settings) -> Backend`, which checks the URL, does no I/O
and needs no running loop. Everything else runs on one event loop.

Leases, polling and reconnecting stay behind this contract; retry policy stays in front of it. Every
awaitable here ends within `Settings.timeout`, and raises only `MqdelayError`s.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from mqdelay._contract.admin import Admin
from mqdelay._contract.controls import ClosableControls, Controls
from mqdelay._contract.delivery import Delivery, Subscription
from mqdelay._contract.keys import Keys
from mqdelay._contract.ledger import Ledger
from mqdelay._contract.schedule import Schedule
from mqdelay._contract.setup import Setup
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.limits import MAX_DELAY_MS


@dataclass(frozen=True, slots=True)
class Settings:
    namespace: str
    timeout: float
    """Seconds."""
    clock: Clock
    ledger: Ledger | None = None
    """For a broker, the key records that `?keys=` names. The backend closes them."""
    controls: ClosableControls | None = None
    """Pauses and leads in that same store, for a broker that cannot keep them. The backend closes them."""


@dataclass(frozen=True, slots=True)
class Guarantees:
    """What a backend promises. The manual's table is checked against these."""

    durable: bool
    """A stored message survives a kill of the server, at its default settings."""
    precision_ms: int
    """The step that waits are rounded up to."""
    max_delay_ms: int = MAX_DELAY_MS
    max_keyed_delay_ms: int = MAX_DELAY_MS
    in_process: bool = False
    """No other process can reach its messages."""
    keys_refusal: str | None = None
    """Why no new message may have a key, where those that were stored with one can still be checked."""


class Backend(Protocol):
    @property
    def guarantees(self) -> Guarantees: ...

    @property
    def keys(self) -> Keys:
        """Raises `Unsupported`, with the way out, where there are none."""

    @property
    def schedule(self) -> Schedule:
        """Raises `Unsupported`, with the way out, where no waiting message can be seen."""

    @property
    def controls(self) -> Controls:
        """Raises `Unsupported`, with the way out, where there are none."""

    @property
    def admin(self) -> Admin: ...

    @property
    def setup(self) -> Setup: ...

    async def declare(self, inboxes: Sequence[Inbox]) -> None:
        """Connect, and create what is missing. From now on each inbox gets a copy of what falls due."""

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        """Start storing a message that has no key; connects if need be.

        The future ends once the server has it, or with a `PublishError`. If it is cancelled before the
        message has left, the message is not sent.
        """

    async def subscribe(
        self, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> Subscription:
        """Declare the inbox, and call `deliver` with what falls due, up to `capacity` unsettled at a time.

        What fell due while the topic had no group goes to the first group.
        """

    async def close(self) -> None:
        """Fail the publishes in progress, and leave no task, thread or socket. Never raises."""
