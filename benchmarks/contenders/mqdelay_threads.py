"""One `BlockingClient` that 16 threads share, with a delay of an hour."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from benchmarks.contenders import URL
from benchmarks.contenders.mqdelay import TOPIC
from mqdelay import BlockingClient

THREADS = 16


class Sender:
    def __init__(self, client):
        self._client = client

    def __call__(self, payload, _):
        self._client.publish(TOPIC, payload, delay="1h")

    async def for_each(self, items, call, _in_flight):
        def lane(remaining):
            for item in remaining:
                call(item)

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lane, [iter(items)] * THREADS))


@asynccontextmanager
async def sender():
    with BlockingClient(URL) as client:
        yield Sender(client)
