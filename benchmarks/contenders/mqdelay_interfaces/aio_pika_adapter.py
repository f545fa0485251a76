"""The aio-pika adapter, with a delay of an hour."""

from contextlib import asynccontextmanager

from benchmarks.contenders.undelayed import QUEUE
from benchmarks.contenders.undelayed.bare_aio_pika import default_exchange, message
from mqdelay.adapters.aio_pika import publish_later


@asynccontextmanager
async def sender():
    async with default_exchange() as exchange:
        yield lambda payload, _: publish_later(exchange, message(payload), QUEUE, delay="1h")
