"""Bare aio-pika, straight to a quorum queue. Nothing is delayed."""

from contextlib import asynccontextmanager

import aio_pika

from benchmarks.contenders import URL
from benchmarks.contenders.undelayed import PERSISTENT_JSON, QUEUE, QUORUM, encode


def message(payload):
    return aio_pika.Message(encode(payload), **PERSISTENT_JSON)


@asynccontextmanager
async def default_exchange():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel(publisher_confirms=True)
        await channel.declare_queue(QUEUE, durable=True, arguments=QUORUM)
        yield channel.default_exchange


@asynccontextmanager
async def sender():
    async with default_exchange() as exchange:
        yield lambda payload, _: exchange.publish(message(payload), QUEUE, mandatory=False)
