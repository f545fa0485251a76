"""The few calls in which the adapters' libraries differ."""

from collections.abc import Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from pika import BasicProperties

from mqdelay._model.errors import MqdelayError, NotSent, OutcomeUnknown, PublishError, Refused
from mqdelay.backends.rabbitmq.sending.renewals import Renewals, RenewingChannel
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.topology.strategy import Route

SILENCE = "the broker does not answer, as happens during a memory or disk alarm"
BLOCKED = (
    "RabbitMQ is blocking publishers, for a memory or disk alarm. It stores what it was sent once the alarm "
    "ends, so sending this again would probably make a second copy: free memory or disk on the broker"
)


class Disconnected(MqdelayError):
    """The user's connection is gone, and it is for them to make another."""


class AmqpMessage(NamedTuple):
    routing_key: str
    body: bytes
    properties: BasicProperties


@dataclass(slots=True)
class Progress:
    """What giving up on a publish now would mean."""

    failure: type[PublishError] = NotSent
    reason: str = SILENCE
    maybe_stored: bool = False
    """Whether an earlier try ended with no answer."""

    def refused(self, reason: str) -> None:
        self.failure, self.reason = OutcomeUnknown if self.maybe_stored else Refused, reason


class DriverChannel(RenewingChannel, Protocol):
    """A channel. Its calls raise `BrokerRefusal`, `Disconnected` or `TimeoutError`."""

    @property
    def is_open(self) -> bool: ...

    async def confirm(self) -> None: ...

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        """Whether the broker took it."""

    async def get(self, queue: str) -> tuple[int, AmqpMessage] | None:
        """The next message, with its delivery tag."""

    async def ack(self, tag: int) -> None: ...

    async def reject(self, tag: int) -> None:
        """Have the broker dead-letter it."""


class Driver(Protocol):
    login: Hashable
    """The same for all connections of one user to one virtual host of one broker."""
    broker_version: tuple[int, ...]

    async def channel(self) -> DriverChannel: ...

    async def renew(self, renewals: Renewals, resources: ResourceSet) -> None:
        """Call `renewals.renew`, on whichever connection it is safest."""

    async def publish(self, route: Route, amqp_message: AmqpMessage, progress: Progress) -> bool:
        """Adds the route's headers, and says whether the broker took it.

        A `BrokerRefusal` is about this message, never about another.
        """

    def turn(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Waits for this call's turn on the connection. Raises `TimeoutError` when the seconds are up."""

    def exclusive(self) -> AbstractAsyncContextManager[object]:
        """Holds off the other calls on this connection."""

    async def pause(self, seconds: float) -> None: ...
