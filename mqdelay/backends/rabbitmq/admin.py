from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from mqdelay._clock import Clock
from mqdelay._errors import Unsupported
from mqdelay.backends.admin import Finding, Stats
from mqdelay.backends.rabbitmq import wire
from mqdelay.backends.rabbitmq.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.link import Link
from mqdelay.backends.rabbitmq.reader import read_through
from mqdelay.backends.rabbitmq.topology import Topology, to_dead
from mqdelay.backends.seam import Delivery, Envelope, Inbox


class RabbitAdmin:
    def __init__(
        self, link: Link, topology: Topology, send: Callable[[Envelope, str], Awaitable[None]], clock: Clock
    ) -> None:
        self._link = link
        self._topology = topology
        self._send = send
        self._clock = clock

    async def inboxes(self) -> Sequence[Inbox]:
        raise Unsupported("AMQP cannot list queues")

    async def stats(self) -> Stats:
        raise Unsupported("AMQP cannot list queues")

    async def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Delivery, None]:
        queue = self._topology.name(to_dead(inbox))
        async with aclosing(read_through(self._link, queue)) as pages:
            async for page in pages:
                for received in page:
                    error = (received.properties.headers or {}).get(wire.ERROR_HEADER)
                    try:
                        envelope = wire.to_envelope(inbox.topic, received.properties, received.body, 0)
                    except wire.Unreadable as reason:
                        envelope, error = Envelope("", inbox.topic, received.body, 0, "", {}), reason
                    yield RabbitDelivery(replace(envelope, error=str(error)), received, inbox, self._send)

    async def remove(self, inbox: Inbox) -> None:
        raise Unsupported("not on RabbitMQ")

    async def diagnose(self) -> Sequence[Finding]:
        raise Unsupported("not on RabbitMQ")
