"""Programs that hold a connection of their own, and publish on it through an adapter."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import aio_pika
import pika

from mqdelay.adapters import aio_pika as aio_pika_adapter
from mqdelay.adapters import pika as pika_adapter


class AioPika:
    async def open(self, site, url):
        self.connection = await site.enter_async_context(await aio_pika.connect_robust(url))
        self.channel = await self.connection.channel(publisher_confirms=False)

    async def publish(self, body, properties=None, exchange="events", key="order", **options):
        target = await self.channel.get_exchange(exchange, ensure=False)
        message = aio_pika.Message(body, **properties or {})
        return await aio_pika_adapter.publish_later(target, message, key, **options)

    @property
    def is_open(self):
        return not self.channel.is_closed


class Pika:
    def __init__(self, connect, threads):
        self._connect, self._count = connect, threads

    async def open(self, site, url):
        self._threads = site.enter_context(ThreadPoolExecutor(self._count))
        self.connection = await self._run(lambda: self._connect(pika.URLParameters(url)))
        site.push_async_callback(self._run, lambda: self.connection.is_open and self.connection.close())
        self.channel = await self._run(self.connection.channel)

    async def publish(self, body, properties=None, exchange="events", key="order", **options):
        properties = pika.BasicProperties(**properties or {})
        return await self._run(
            lambda: pika_adapter.publish_later(self.channel, exchange, key, body, properties, **options)
        )

    @property
    def is_open(self):
        return self.channel.is_open

    def _run(self, call):
        return asyncio.wrap_future(self._threads.submit(call))


PROGRAMS = {
    "aio-pika": AioPika,
    "pika": lambda: Pika(pika.Connection, 4),
    "blocking-pika": lambda: Pika(pika.BlockingConnection, 1),
}
