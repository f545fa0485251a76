"""One call of `publish_many`, with a delay of an hour."""

from contextlib import asynccontextmanager

from benchmarks.contenders import URL
from benchmarks.contenders.mqdelay import TOPIC
from mqdelay import Client, Outgoing


class Sender:
    def __init__(self, client):
        self._client = client

    def __call__(self, payload, _):
        return Outgoing(TOPIC, payload, delay="1h")

    async def for_each(self, items, make, _in_flight):
        await self._client.publish_many(map(make, items))


@asynccontextmanager
async def sender():
    async with Client(URL) as client:
        yield Sender(client)
