"""The two ends of a bridge, which know nothing of mqdelay: with a group a consumer, else a publisher."""

import asyncio
import time
from contextlib import suppress

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage
from aio_pika.exceptions import CONNECTION_EXCEPTIONS

from chaos.history import End, Start
from chaos.processes.stage import TOPIC, Stage, perform
from chaos.processes.traffic import Traffic

SOURCE, TARGET = "delayed", "events"


async def publish(channel: AbstractChannel, traffic: Traffic) -> None:
    exchange = await channel.get_exchange(SOURCE)

    async def publish_one() -> None:
        id, delay, _ = traffic.draft()
        headers = {"x-delay": round(delay * 1000)}
        message = aio_pika.Message(b"", message_id=id, headers=headers, delivery_mode=2)
        await exchange.publish(message, TOPIC, timeout=10)
        traffic.answer(id, "confirmed")

    async for count in traffic.ticks():
        await asyncio.gather(*(publish_one() for _ in range(count)), return_exceptions=True)
        if channel.is_closed:
            return


async def consume(channel: AbstractChannel, stage: Stage) -> None:
    async def receive(message: AbstractIncomingMessage) -> None:
        now, id, group = time.time(), message.message_id, stage.orders.group
        stage.record(Start(now, id, group, stage.orders.name, 1, now), End(now, id, group, 1, "done"))
        await message.ack()

    queue = await channel.declare_queue(TARGET, durable=True, arguments={"x-queue-type": "quorum"})
    await queue.bind(await channel.declare_exchange(TARGET, "fanout", durable=True))
    await channel.set_qos(256)
    await queue.consume(receive)
    stage.ready()
    while not (channel.is_closed or stage.stopping.is_set()):
        await asyncio.sleep(0.1)


async def keep_connected(stage: Stage) -> None:
    traffic = Traffic(stage)
    while not stage.stopping.is_set():
        with suppress(*CONNECTION_EXCEPTIONS):
            async with await aio_pika.connect(stage.orders.url) as connection:
                channel = await connection.channel(on_return_raises=True)
                await (consume(channel, stage) if stage.orders.group else publish(channel, traffic))
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    perform(keep_connected)
