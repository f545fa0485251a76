"""mqdelay, at its default settings."""

from contextlib import asynccontextmanager, nullcontext

from benchmarks.contenders import URL, as_datetime, record
from mqdelay import Client, Worker

TOPIC = "bench"
worker = Worker(group="bench")


@worker.on(TOPIC)
async def handle(message):
    record(message.body)


class Sender:
    def __init__(self, client):
        self._client = client

    def __call__(self, payload, due_ms, key=None):
        return self._client.publish(TOPIC, payload, at=as_datetime(due_ms), key=key)


@asynccontextmanager
async def sender():
    async with Client(URL) as client, worker.running(client) if URL.startswith("memory:") else nullcontext():
        yield Sender(client)
