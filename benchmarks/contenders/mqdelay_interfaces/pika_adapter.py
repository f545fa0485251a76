"""The pika adapter, with a delay of an hour."""

from contextlib import asynccontextmanager

from benchmarks.contenders.undelayed.bare_pika import arguments, confirming_channel
from mqdelay.adapters.pika import publish_later


@asynccontextmanager
async def sender():
    async def send(payload, _):
        publish_later(channel, *arguments(payload), delay="1h")

    with confirming_channel() as channel:
        yield send
