"""What imports have sent. It is kept in the broker, so it holds for any copy of a file, on any machine."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Any

from pika import BasicProperties

from mqdelay._model.errors import Unavailable
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import name_after
from mqdelay.backends.rabbitmq.topology.resources import Binding, Exchange, Queue, ResourceSet
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal


class Journal:
    """A message is noted before and after it is sent. With only the first note, it may have been stored."""

    def __init__(self, broker: Broker, target: str) -> None:
        self._broker = broker
        self._name = name = broker.router.topology.name(f"imported.{name_after(target)}")
        # Classic, because a quorum queue takes no exclusive consumer.
        queue = Queue(name, {"x-queue-type": "classic"})
        resources = ResourceSet(name, (Exchange(name, "fanout"), queue, Binding(name, queue)))
        self._route = Route(name, {}, (resources,), mandatory=True)
        self.sent: set[str] = set()
        self.in_doubt: set[str] = set()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Read the notes, and keep other imports out. No note is acked, so all stay for the next import."""
        connector, end = self._broker.inbound, secrets.token_hex().encode()
        arrived: asyncio.Queue[bytes] = asyncio.Queue()

        def receive(channel: Any, method: Any, _: BasicProperties, body: bytes) -> None:
            arrived.put_nowait(body)
            if body == end:
                channel.basic_ack(method.delivery_tag)

        await connector.retry(lambda: connector.declare(self._route.needs))
        async with Probe(connector) as probe:
            try:
                await probe.call("basic_consume", self._name, receive, exclusive=True)
            except BrokerRefusal as refusal:
                if "in exclusive use" in str(refusal):
                    raise Unavailable("another import to this exchange is running: let it finish") from None
                raise
            await self._publish(end)
            try:
                while (body := await asyncio.wait_for(arrived.get(), connector.timeout)) != end:
                    if body.startswith(b"{"):  # Or else it is the end mark of an import that was killed.
                        self._apply(**json.loads(body))
            except TimeoutError:
                raise Unavailable(f"cannot read the queue {self._name!r} to its end") from None
            yield

    async def note(self, **ids: Collection[str]) -> None:
        self._apply(**ids)
        await self._publish(json.dumps(ids).encode())

    def _apply(
        self, sending: Collection[str] = (), sent: Collection[str] = (), not_sent: Collection[str] = ()
    ) -> None:
        self.sent.update(sent)
        self.in_doubt.update(sending)
        self.in_doubt.difference_update(sent, not_sent)

    def _publish(self, body: bytes) -> asyncio.Future[None]:
        properties = BasicProperties(delivery_mode=wire.PERSISTENT)
        return self._broker.publisher.publish("", body, properties, 0, lambda _: self._route)
