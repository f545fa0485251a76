"""`Client`, with a delay of an hour and a key for each message."""

from contextlib import asynccontextmanager

from benchmarks.contenders import URL
from benchmarks.contenders.mqdelay import TOPIC
from mqdelay import Client


@asynccontextmanager
async def sender():
    async with Client(URL) as client:
        yield lambda payload, _: client.publish(TOPIC, payload, delay="1h", key=payload["n"])
