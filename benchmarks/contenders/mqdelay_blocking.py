"""mqdelay's `BlockingClient`: one publish at a time."""

from contextlib import asynccontextmanager

from benchmarks.contenders import URL, as_datetime
from benchmarks.contenders.mqdelay import TOPIC
from mqdelay import BlockingClient


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        client.publish(TOPIC, payload, at=as_datetime(due_ms))

    with BlockingClient(URL) as client:
        yield send
