"""Bare pika's `BlockingConnection`, straight to a quorum queue. Nothing is delayed."""

from contextlib import asynccontextmanager, contextmanager

import pika

from benchmarks.contenders import URL
from benchmarks.contenders.undelayed import PERSISTENT_JSON, QUEUE, QUORUM, encode


def arguments(payload):
    return "", QUEUE, encode(payload), pika.BasicProperties(**PERSISTENT_JSON)


@contextmanager
def confirming_channel():
    with pika.BlockingConnection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare(QUEUE, durable=True, arguments=QUORUM)
        yield channel


@asynccontextmanager
async def sender():
    async def send(payload, _):
        channel.basic_publish(*arguments(payload))

    with confirming_channel() as channel:
        yield send
