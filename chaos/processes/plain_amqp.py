"""The two ends of a bridge, which know nothing of mqdelay: with a group a consumer, else a publisher."""

import asyncio
import time
from contextlib import suppress

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractIncomingMessage
from aio_pika.exceptions import CONNECTION_EXCEPTIONS

from chaos.history import Cancel, End, Start
from chaos.processes.stage import Stage, perform
from chaos.processes.traffic import Traffic

SOURCE, TARGET = "delayed", "events"
UNROUTABLE_SHARE = 0.3
BOUND_KEY = "user.7.ping"
"""Only its id tells it from the unroutable key that goes through the bridge."""
KEYED_SHARE = 0.2
KEY_STORIES = (
    ["publish"],
    ["publish", "cancel"],
    ["publish", "publish"],
    ["cancel", "publish"],
    ["publish", "cancel", "publish"],
)


def routing_key(traffic: Traffic) -> tuple[str, bool]:
    """A key with an id in it, and whether the consumer is bound to it."""
    routable = traffic.random.random() > UNROUTABLE_SHARE
    return f"shop.{traffic.random.randrange(10**6)}.{'late' if routable else 'idle'}", routable


async def publish(channel: AbstractChannel, stage: Stage, traffic: Traffic) -> None:
    exchange = await channel.get_exchange(SOURCE)

    def is_unroutable() -> bool:
        return traffic.random.random() < UNROUTABLE_SHARE

    async def send(id: str, key: str, headers: dict[str, object]) -> None:
        message = aio_pika.Message(b"", message_id=id, headers=headers, delivery_mode=2)
        await exchange.publish(message, key, timeout=10)
        traffic.answer(id, "confirmed")

    async def tell(story: list[str], delay_key: str | None) -> None:
        with suppress(*CONNECTION_EXCEPTIONS, TimeoutError):  # Then the outcome stays unknown.
            for step in story:
                if step == "cancel":
                    stage.record(Cancel(time.time(), id := traffic.new_id(), delay_key))
                    await send(id, "", {"x-delay-cancel": delay_key})
                else:
                    id, delay, _ = traffic.draft(delay_key, urgent=True)
                    headers = {"x-delay": round(delay * 1000), "x-delay-key": delay_key}
                    await send(id, "user.8.ping" if is_unroutable() else BOUND_KEY, headers)
                await asyncio.sleep(traffic.random.choice((0, 0, 0.05, 0.3, 1)))

    async with asyncio.TaskGroup() as calls:
        async for count in traffic.ticks():
            if channel.is_closed:
                return
            for _ in range(count):
                if traffic.random.random() < KEYED_SHARE:
                    calls.create_task(tell(traffic.random.choice(KEY_STORIES), traffic.new_id()))
                else:
                    calls.create_task(tell(["publish"], None))


async def consume(channel: AbstractChannel, stage: Stage) -> None:
    async def receive(message: AbstractIncomingMessage) -> None:
        now, id, group = time.time(), message.message_id, stage.orders.group
        # When its key was checked is not known here, so a cancel binds only if it came before the due time.
        stage.record(Start(now, id, group, stage.orders.name, 1, 0), End(now, id, group, 1, "done"))
        await message.ack()

    async def receive_set_aside(message: AbstractIncomingMessage) -> None:
        """An unroutable message counts as lost unless it is here, and a routable one if it is."""
        await (message.ack() if message.routing_key == BOUND_KEY else receive(message))

    queue = await channel.declare_queue(TARGET, durable=True, arguments={"x-queue-type": "quorum"})
    await queue.bind(await channel.declare_exchange(TARGET, "topic", durable=True), "shop.*.late")
    await queue.bind(TARGET, BOUND_KEY)
    await channel.set_qos(256)
    await queue.consume(receive)
    stage.ready()
    if stage.orders.through == "bridge":
        await (await channel.get_queue(f"mqdelay.kept.{TARGET}")).consume(receive_set_aside)
    while not (channel.is_closed or stage.stopping.is_set()):
        await asyncio.sleep(0.1)


async def keep_connected(stage: Stage) -> None:
    traffic = Traffic(stage)
    while not stage.stopping.is_set():
        with suppress(*CONNECTION_EXCEPTIONS):
            async with await aio_pika.connect(stage.orders.url) as connection:
                channel = await connection.channel(on_return_raises=True)
                await (consume(channel, stage) if stage.orders.group else publish(channel, stage, traffic))
        await asyncio.sleep(0.2)


if __name__ == "__main__":
    perform(keep_connected)
