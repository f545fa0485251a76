"""Cancelling ten keys by prefix, and then the rest, while two clients publish under another key."""

import asyncio
import time

from benchmarks.rig.stage import Stage
from mqdelay import Client, Outgoing
from mqdelay.admin import Admin

FEW = 10


async def milliseconds(call):
    began = time.perf_counter()
    await call
    return (time.perf_counter() - began) * 1000


def cancel_by_prefix(stage: Stage, count: int) -> dict:
    return asyncio.run(_measure(stage.url, "bench", stage.scaled(count)))


async def _measure(url, topic, size):
    async with Client(url) as mq, Client(url) as other:
        for prefix, count in [("few", FEW), ("many", size - FEW)]:
            await mq.publish_many(Outgoing(topic, n, key=f"{prefix}:{n}", delay="1d") for n in range(count))
        await other.publish(topic, 0, key="spared", delay="1d")
        await mq.cancel(topic, prefix="none:")  # Opens the connections that the others use.
        few_ms = await milliseconds(mq.cancel(topic, prefix="few:"))
        cancel, slowest_ms = asyncio.create_task(milliseconds(mq.cancel(topic, prefix="many:"))), 0
        while not cancel.done():
            both = (client.publish(topic, 0, key="spared", delay="1d") for client in (mq, other))
            slowest_ms = max(slowest_ms, await milliseconds(asyncio.gather(*both)))
        assert [pending.key for pending in await Admin(mq).waiting(topic)] == ["spared"]
    return {"few_ms": few_ms, "rest_ms": await cancel, "slowest_publish_ms": slowest_ms}
