"""Bare aio-pika with the delayed-message plugin, delivering to a quorum queue."""

import asyncio
import json
from contextlib import asynccontextmanager

import aio_pika

from benchmarks.contenders import PREFETCH, URL, ms_until, record


def persistent(payload, headers):
    body = json.dumps(payload).encode()
    return aio_pika.Message(body, headers=headers, content_type="application/json", delivery_mode=2)


async def consume(queue):
    async def handle(message):
        record(json.loads(message.body))
        await message.ack()

    await queue.channel.set_qos(PREFETCH)
    await queue.consume(handle)
    await asyncio.Event().wait()


@asynccontextmanager
async def declared():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel(publisher_confirms=True)
        exchange = await channel.declare_exchange(
            "bench", "x-delayed-message", durable=True, arguments={"x-delayed-type": "direct"}
        )
        queue = await channel.declare_queue("bench", durable=True, arguments={"x-queue-type": "quorum"})
        await queue.bind(exchange, "bench")
        yield exchange, queue


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        # The plugin would return every mandatory message.
        await exchange.publish(persistent(payload, {"x-delay": ms_until(due_ms)}), "bench", mandatory=False)

    async with declared() as (exchange, _):
        yield send


async def work():
    async with declared() as (_, queue):
        await consume(queue)


if __name__ == "__main__":
    asyncio.run(work())
