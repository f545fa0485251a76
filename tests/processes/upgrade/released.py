"""Programs that run on an earlier release: `python released.py PROGRAM URL`.

They use only what its manual describes.
"""

import asyncio
import json
import sqlite3
import sys
from pathlib import Path

import mqdelay
from mqdelay import Client, Reject, Topic, Worker
from mqdelay.admin import Admin
from mqdelay.outbox import Outbox

HEADERS = {"tenant": "é", "count": 2**40, "share": 0.1, "paid": False}
RAW = Topic("other", bytes)


async def leave_data(url):
    """Leave a message in every state. Prints each one's id and due time."""
    receipts, failed = {}, asyncio.Event()
    failing, absent = Worker("a"), Worker("b")
    absent.on("order")(lambda message: None)

    @failing.on("order", retry=["3s"])
    async def fail(message):
        if message.body.startswith("dead"):
            raise Reject("out of stock")
        failed.set()
        raise ConnectionError

    async def publish(body, **options):
        receipt = await mq.publish("order", body, headers=HEADERS, **options)
        receipts[body] = [receipt.id, receipt.due_at.isoformat()]

    async with Client(url) as mq:
        async with absent.running(mq):
            pass
        async with failing.running(mq):
            await publish("dead", key="dead")
            await publish("dead, then cancelled", key="dead, then cancelled")
            while len(await Admin(mq).dead_letters(failing)) < 2:
                await asyncio.sleep(0.1)
            await publish("retrying")
            await failed.wait()
        await mq.cancel("order", key="dead, then cancelled")
        await mq.publish(RAW, b"\xff\nparked")
        await publish("ready")
        for key in ("kept", "cancelled", "replaced", "cancelled later", "replaced later"):
            await publish(key, key=key, delay="1s")
        await mq.cancel("order", key="cancelled")
        await publish("replacement", key="replaced", delay="1s")
        await publish("waiting", delay="4s")
    print(json.dumps(receipts))


async def use_keys(url):
    """Publish under two keys and cancel a third, whoever has used them before."""
    async with Client(url) as mq:
        await mq.publish("order", "old", key="old", delay="1h")
        await mq.publish("order", "old and due", key="due")
        await mq.cancel("order", key="cancelled")
    print("null")


async def leave_options_and_a_tick(url):
    """Needs 0.2.0. Prints the new due time of the postponed message."""
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    worker.every("2s", name="job")(lambda message: None)
    async with Client(url) as mq:
        async with worker.running(mq):
            pass
        for key in ("postponed, then cancelled", "postponed"):
            await mq.publish("order", key, key=key, delay="6s")
            due_at = (await mq.reschedule("order", key=key, delay="8s")).due_at
        await mq.cancel("order", key="postponed, then cancelled")
        for body in ("first", "second"):
            await mq.publish("order", body, key="once", delay="6s", replace=False)
        await mq.publish("order", "expired", expires="1ms")
    print(json.dumps(due_at.isoformat()))


async def leave_outbox_rows(url):
    url, _, namespace = url.partition("?namespace=")
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        import psycopg

        connection = psycopg.connect(url)
    with connection:
        outbox = Outbox(connection, namespace=namespace)
        receipt = outbox.publish("order", "plain", delay="1s", headers=HEADERS)
        outbox.publish("order", "cancelled", key="1")
        outbox.cancel("order", key="1")
        outbox.publish("order", "replaced", key="2")
        outbox.publish("order", "replacement", key="2")
    print(json.dumps([receipt.id, receipt.due_at.isoformat()]))


async def handle(url):
    """Run beside today's code, as in a deploy. Prints the messages that come before "stop"."""
    worker, seen, stop = Worker("a"), [], asyncio.Event()

    @worker.on("order")
    async def note(message):
        if message.body == "stop":
            stop.set()
        else:
            seen.append([message.body, message.attempt, message.headers])

    async with Client(url) as mq, worker.running(mq):
        await stop.wait()
    print(json.dumps(sorted(seen)))


async def leave_kept_messages(url):
    """Leave messages in each kind of forwarder, and on their way to each. Nothing is bound yet."""
    import aio_pika

    from mqdelay.adapters.aio_pika import publish_later

    async with await aio_pika.connect(url) as connection:
        events = await (await connection.channel()).get_exchange("events")
        async with Client(f"{url}?exchange=events") as mq:
            for delay in ("0s", "3s"):
                await mq.publish("shop.7.late", f"client {delay}", delay=delay)
                await publish_later(events, aio_pika.Message(f"adapter {delay}".encode()), "a", delay=delay)
        for exchange in ("events", "rebuilt"):
            async with Client(f"{url}?exchange={exchange}&unroutable=drop") as mq:
                await mq.publish("wanted", f"drop {exchange}", delay="3s")
    print("null")


if __name__ == "__main__":
    assert Path(mqdelay.__file__).is_relative_to(Path.cwd()), "this is not the released code"
    asyncio.run(globals()[sys.argv[1]](sys.argv[2]))
