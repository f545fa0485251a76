"""mqdelay, at its default settings."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

from benchmarks.contenders import URL, as_datetime, record
from mqdelay import Client, Outgoing, Worker
from mqdelay.admin import Admin

TOPIC = "bench"
worker = Worker(group="bench")
slow_worker = Worker(group="bench")


@worker.on(TOPIC)
async def handle(message):
    record(message.body)


@slow_worker.on(TOPIC)
async def handle_slowly(message):
    """Records last, so that a kill interrupts messages that the journal has not seen."""
    await asyncio.sleep(0.1)
    record(message.body)


class Sender:
    def __init__(self, client):
        self._client = client

    def __call__(self, payload, due_ms, key=None):
        return self._client.publish(TOPIC, payload, at=as_datetime(due_ms), key=key)

    def cancel(self, key):
        return self._client.cancel(TOPIC, key=key)

    def get(self, key):
        return self._client.get(TOPIC, key=key)

    def soonest(self, limit):
        return Admin(self._client).waiting(TOPIC, limit=limit)

    async def bury(self, count):
        """Make dead letters, in a group of their own."""
        rejecting = Worker(group="dead")
        rejecting.on("dead", retry=[])(lambda message: 1 / 0)
        async with rejecting.running(self._client):
            await self._client.publish_many(Outgoing("dead", {"n": n}) for n in range(count))
            while len(await Admin(self._client).dead_letters(rejecting, limit=None)) < count:
                await asyncio.sleep(0.05)

    def time_pages(self, key, waiting):
        from benchmarks.web_workloads import time_pages

        return time_pages(self._client, TOPIC, key, waiting)

    async def fill(self, keys, payload, due_ms):
        at = as_datetime(due_ms)
        await self._client.publish_many(Outgoing(TOPIC, payload, at=at, key=key) for key in keys)


@asynccontextmanager
async def sender():
    async with Client(URL) as client, worker.running(client) if URL.startswith("memory:") else nullcontext():
        yield Sender(client)
