"""Two orders get three seconds to be paid. One is paid in time, and the other expires.

Runs on a temporary SQLite file, or on the server that MQDELAY_URL names.
"""

import asyncio
import os
import time
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from mqdelay import Client, Message, Topic, Worker


@dataclass
class Unpaid:
    order_id: int


UNPAID = Topic("demo.order.unpaid", Unpaid)
worker = Worker(group="demo")
orders: dict[int, str] = {}
started = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - started:4.1f}s  {text}", flush=True)


@worker.on(UNPAID)
async def expire(message: Message[Unpaid]) -> None:
    order_id = message.body.order_id
    # A cancel can come too late and a message can come twice, so the order's own state decides.
    if orders.get(order_id) == "unpaid":
        orders[order_id] = "expired"
        say(f"order {order_id} is still unpaid, so it expires")


async def place(mq: Client, order_id: int) -> None:
    orders[order_id] = "unpaid"
    await mq.publish(UNPAID, Unpaid(order_id), delay="3s", key=str(order_id))
    say(f"order {order_id} is placed, with 3s to pay")


async def pay(mq: Client, order_id: int) -> None:
    orders[order_id] = "paid"
    await mq.cancel(UNPAID, key=str(order_id))
    say(f"order {order_id} is paid, so its timeout is cancelled")


async def main(url: str) -> None:
    async with Client(url) as mq, worker.running(mq):
        await place(mq, 7)
        await place(mq, 8)
        await asyncio.sleep(1)
        await pay(mq, 7)
        while "unpaid" in orders.values():
            await asyncio.sleep(0.1)
    say(", ".join(f"order {order_id}: {state}" for order_id, state in orders.items()))


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        asyncio.run(main(os.environ.get("MQDELAY_URL") or f"sqlite:///{folder}/demo.db"))
