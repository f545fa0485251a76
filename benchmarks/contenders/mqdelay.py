"""mqdelay, at its default settings."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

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


def _client_of(namespace):
    return Client(f"{URL}{'&' if '?' in URL else '?'}namespace={namespace}")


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

    async def fill_for_pages(self, namespace, count):
        from benchmarks.web_workloads import fill

        async with _client_of(namespace) as client:
            await fill(client, count)

    async def time_pages(self, sizes):
        from benchmarks.web_workloads import time_pages

        async with AsyncExitStack() as stack:
            clients = {size: await stack.enter_async_context(_client_of(size)) for size in sizes}
            return await time_pages(clients, sizes)

    async def fill(self, keys, payload, due_ms):
        at = as_datetime(due_ms)
        await self._client.publish_many(Outgoing(TOPIC, payload, at=at, key=key) for key in keys)


@asynccontextmanager
async def sender():
    async with Client(URL) as client, worker.running(client) if URL.startswith("memory:") else nullcontext():
        yield Sender(client)
