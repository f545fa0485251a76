"""Bare aio-pika on mqdelay's ladder."""

import asyncio
import json
from contextlib import asynccontextmanager

import aio_pika

from benchmarks.contenders import PREFETCH, URL, ladder, ms_until, record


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
async def sender():
    async def send(payload, due_ms):
        name, headers = ladder.route(ms_until(due_ms))
        if name not in exchanges:
            exchanges[name] = await channel.get_exchange(name, ensure=False)
        await exchanges[name].publish(persistent(payload, headers), ladder.ROUTING_KEY, mandatory=False)

    async with await aio_pika.connect(URL) as connection:
        channel, exchanges = await connection.channel(publisher_confirms=True), {}
        yield send


async def work():
    async with await aio_pika.connect(URL) as connection:
        channel = await connection.channel()
        await consume(await channel.get_queue(ladder.READY_QUEUE))


if __name__ == "__main__":
    asyncio.run(work())
