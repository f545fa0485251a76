"""One RabbitMQ stream: appending to it, and reading its end without a write."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

from pika import BasicProperties

from mqdelay._model.errors import PublishError, Unavailable
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.sending.publisher import Publisher
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.topology.wire import PERSISTENT
from mqdelay.backends.rabbitmq.transport.connection import Channel
from mqdelay.backends.rabbitmq.transport.connector import Connector

_WHOLE_CHUNK = 65_535
_ACK_EVERY = 50
_ACK_WITHIN_SECONDS = 1.0  # The broker's consumer timeout applies to streams too.
_SECONDS_TO_SEEM_EMPTY = 0.2


class Links(NamedTuple):
    inbound: Connector
    outbound: Connector
    publisher: Publisher


class Item(NamedTuple):
    offset: int
    id: str
    body: bytes
    tag: int


class Feed:
    """A consumer of a stream. It is not a `Reader`, since there can be millions to read and none is held."""

    def __init__(self, channel: Channel, name: str) -> None:
        self.items: deque[Item] = deque()
        self._channel = channel
        self._name = name
        self._changed = asyncio.Event()
        self._unacked_tag = 0
        self._ack_timer: asyncio.TimerHandle | None = None
        channel.closed.add_done_callback(lambda _: self._changed.set())

    def receive(self, _channel: object, method: Any, properties: BasicProperties, body: bytes) -> None:
        offset, id = (properties.headers or {})["x-stream-offset"], properties.message_id
        self.items.append(Item(offset, id if isinstance(id, str) else "", body, method.delivery_tag))
        self._changed.set()

    async def wait(self, seconds: float | None = None) -> None:
        """Until there are `items`. It always lets other tasks run."""
        if self.items:
            await asyncio.sleep(0)
        elif not self._channel.closed.done():
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        if self._channel.closed.done():
            raise self._channel.closed.result()
        if not self.items:
            raise Unavailable(f"{self._name} fell silent")

    def take(self) -> Item:
        """Also makes room for another."""
        item = self.items.popleft()
        self._unacked_tag = item.tag
        if item.tag % _ACK_EVERY == 0:
            self._ack()
        elif not self._ack_timer:
            self._ack_timer = asyncio.get_running_loop().call_later(_ACK_WITHIN_SECONDS, self._ack_late)
        return item

    def _ack_late(self) -> None:
        self._ack_timer = None
        self._ack()

    def _ack(self) -> None:
        tag, self._unacked_tag = self._unacked_tag, 0
        if tag and self._channel.pika.is_open:
            self._channel.pika.basic_ack(tag, multiple=True)


class Log:
    def __init__(self, resources: ResourceSet, exchange: str, topic: str, links: Links) -> None:
        self.name = resources.name
        self.resources = resources
        self.connector = links.inbound
        self.blocked_seconds = links.outbound.blocked_seconds
        self._publisher = links.publisher
        self._topic = topic
        self._route = Route(exchange, {}, (resources,), mandatory=True)

    async def append(self, id: str, body: bytes, content_type: str = "application/json") -> None:
        properties = BasicProperties(content_type, delivery_mode=PERSISTENT, message_id=id)
        try:
            await self._publisher.publish(self._topic, body, properties, 0, lambda _: self._route)
        except PublishError as error:
            raise Unavailable(f"cannot write to {self.name}: {error.reason}") from None

    async def may_exist(self) -> bool:
        async with Probe(self.connector) as probe:
            return await probe.has_queue(self.name) is not False

    async def open(self, channel: Channel, start: object, prefetch: int) -> Feed:
        feed, amqp = Feed(channel, self.name), channel.pika
        amqp.add_on_cancel_callback(lambda _: channel.give_up(Unavailable(f"lost the stream {self.name}")))
        await channel.call(amqp.basic_qos, prefetch_count=prefetch)
        await channel.call(amqp.basic_consume, self.name, feed.receive, arguments={"x-stream-offset": start})
        await _fence(channel)  # The broker answers before it has found its place in the stream.
        return feed

    async def last(self, fill: Callable[[], Awaitable[object]]) -> list[Item]:
        """The messages that this node's replica got last, in one chunk.

        An empty stream looks just like a slow one, so after a moment `fill` is called to write to it.
        """
        return await self._read("last", _WHOLE_CHUNK, 0, fill)

    async def between(self, start: int, end: int) -> list[Item]:
        """Including both. It begins later if the stream has dropped those at `start`."""
        items = await self._read(start, min(_WHOLE_CHUNK, end - start + 1), end, None)
        return [item for item in items if item.offset <= end]

    async def first_offset(self) -> int:
        return (await self._read("first", 1, 0, None))[0].offset

    async def leaders_count(self) -> int:
        """How many messages the stream's leader had, up to 5 seconds ago."""
        channel = await self.connector.channel()
        try:
            return (await channel.count_once(self.name)).ready
        finally:
            channel.close()

    async def _read(
        self, start: object, prefetch: int, until: int, fill: Callable[[], Awaitable[object]] | None
    ) -> list[Item]:
        channel = await self.connector.channel()
        try:
            feed = await self.open(channel, start, prefetch)
            if fill and not feed.items:
                with suppress(Unavailable):
                    await feed.wait(_SECONDS_TO_SEEM_EMPTY)
                await _fence(channel)  # In case it was this process that was slow.
                if not feed.items:
                    await fill()
            items: list[Item] = []
            while not items or items[-1].offset < until:
                await feed.wait(self.connector.timeout)
                await _fence(channel)  # The broker sends a chunk in one go, so the rest of it comes first.
                items += feed.items
                feed.items.clear()
            return items
        finally:
            channel.close()


async def _fence(channel: Channel) -> None:
    await channel.call(channel.pika.basic_qos, prefetch_count=_WHOLE_CHUNK)
