"""A user's own system: exchanges, queues and consumers that know nothing of mqdelay."""

import time
from urllib.parse import urlsplit

import aio_pika

from tests.support import eventually


def plain(url):
    return url.partition("?")[0]


def vhost(url):
    return urlsplit(url).path.removeprefix("/")


class Received(list):
    """What a queue has delivered."""

    def __init__(self):
        super().__init__()
        self.times = {}

    async def take(self, message):
        self.times.setdefault(message.body, time.time())
        self.append(message)

    @property
    def bodies(self):
        return sorted(message.body for message in self)

    async def wait_for(self, count):
        await eventually(lambda: len(self) >= count)
        return self.bodies


class Theirs:
    @classmethod
    async def on(cls, site, url=None):
        self = cls()
        self.connection = await site.enter_async_context(await aio_pika.connect(plain(url or site.url)))
        self.channel = await self.connection.channel()
        return self

    async def exchange(self, name="events", type="topic", **arguments):
        return await self.channel.declare_exchange(name, type, durable=True, arguments=arguments)

    async def queue(self, name, exchange=None, key="#", match=None, arguments=None):
        queue = await self.channel.declare_queue(name, durable=True, arguments=arguments)
        if exchange:
            await queue.bind(exchange, key, arguments=match)
        return queue

    async def consume(self, name):
        received = Received()
        await (await self.channel.get_queue(name)).consume(received.take, no_ack=True)
        return received

    async def listen(self, exchange="events", key="#", name="listener", match=None):
        await self.queue(name, exchange, key, match)
        return await self.consume(name)

    async def publish(self, exchange, body, key="order", delay=None, headers=None, **properties):
        """As a publisher written for the plugin does."""
        headers = {**({} if delay is None else {"x-delay": delay}), **(headers or {})}
        target = await self.channel.get_exchange(exchange, ensure=False)
        await target.publish(aio_pika.Message(body, headers=headers, **properties), key, mandatory=False)

    async def depth(self, queue):
        return (await self.channel.declare_queue(queue, passive=True)).declaration_result.message_count

    async def wait_for_depth(self, queue, count):
        async def reached():
            return await self.depth(queue) == count

        await eventually(reached)

    async def wait_for_bridges(self, count=1, source="delayed", target="events"):
        async def readers(queue):
            try:
                async with self.connection.channel() as channel:
                    found = await channel.declare_queue(queue, passive=True)
            except aio_pika.exceptions.ChannelClosed:
                return 0
            return found.declaration_result.consumer_count

        async def reading():
            return await readers(f"mqdelay.outlet.{target}") == count and await readers(
                f"mqdelay.bridge.{source}"
            )

        await eventually(reading)
