"""What a long history of keys, or many waiting ones, costs a process that has just started."""

import asyncio
import secrets
import time

from benchmarks.rig.journal import now_ms
from benchmarks.rig.stage import Stage

TOPIC = "bench"
DAY_MS = 86_400_000
ORDERS_PER_MESSAGE = 25
OLD_MESSAGES = 5


def key_history(stage: Stage, paid: int, waiting: int) -> dict:
    stage.start(workers=0)
    sizes = {"paid": paid and stage.scaled(paid), "waiting": stage.scaled(waiting)}
    return stage.producer.ask("key_history", **sizes)[0]


async def measure(url: str, paid: int, waiting: int) -> dict:
    """Each start is a new client, and includes its connecting."""
    from mqdelay import Client
    from mqdelay._client.client import session_of
    from mqdelay._model.envelope import Inbox
    from mqdelay.admin import Admin

    async with Client(url) as mq:
        await session_of(mq).use().declare([Inbox(TOPIC, TOPIC)])
        for number in range(OLD_MESSAGES):
            await mq.publish(TOPIC, "old", key=f"old {number}")
        await _write_orders(paid, is_paid=True)
        await _write_orders(waiting - 1, is_paid=False)
        await mq.publish(TOPIC, "waits", key="waits", delay="1d")

        async with Client(url) as first:
            reading, began, slowest = (
                asyncio.ensure_future(Admin(first).waiting(TOPIC, limit=1)),
                time.perf_counter(),
                0.0,
            )
            while not reading.done():
                slowest = max(slowest, await _seconds(asyncio.sleep(0.001)))
            await reading
            figures = {"full_read_s": time.perf_counter() - began, "pause_ms": slowest * 1000}
        # A snapshot is seldom the last word, so these come after it.
        await _write_orders(max(100, waiting // 20), is_paid=True)

        figures["first_get_s"] = await _first_get(Client(url, timeout="60s"))
        return figures | {"first_message_s": await _first_message(mq, url)}


async def _seconds(work) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


async def _first_get(client) -> float:
    began = time.perf_counter()
    async with client:
        assert await client.get(TOPIC, key="waits")
        return time.perf_counter() - began


async def _first_message(mq, url: str) -> float:
    """The worker also meets messages from before all the history, ahead of the new one."""
    from mqdelay import Client, Worker

    worker, has_run, old = Worker(TOPIC), asyncio.Event(), []

    @worker.on(TOPIC)
    async def handle(message):
        if message.body == "new":
            has_run.set()
        else:
            old.append(message)

    await mq.publish(TOPIC, "new", key="new")
    began = time.perf_counter()
    async with Client(url) as client, worker.running(client):
        await has_run.wait()
        seconds = time.perf_counter() - began
        async with asyncio.timeout(600):
            while len(old) < OLD_MESSAGES:
                await asyncio.sleep(0.1)
    return seconds


async def _write_orders(count: int, is_paid: bool) -> None:
    """Append what release 0.2.0 left in the key stream, straight in its wire format. The keys are random."""
    from benchmarks.contenders.pika_loop import confirmed_publisher
    from benchmarks.rig.producer import for_each

    def version() -> str:
        return f"{now_ms():011x}{secrets.token_hex(8)}"

    def write(first: int):
        records = []
        for _ in range(min(ORDERS_PER_MESSAGE, count - first)):
            key, own = secrets.token_hex(8), version()
            details = f"{own} {now_ms() + DAY_MS} {secrets.token_hex(16)}"
            records += [("begin", key, own), ("commit", key, own), ("describe", key, details)]
            records += [("cancel", key, version())] if is_paid else []
        return publish("mqdelay.keys", TOPIC, records, id=records[0][2])

    publish = await confirmed_publisher()
    await for_each(range(0, count, ORDERS_PER_MESSAGE), write)
