"""Programs that use keys on an earlier release: `python old_key_user.py PROGRAM URL`."""

import asyncio
import json
import sys
import time
from contextlib import suppress

from mqdelay import Client, Outgoing, Worker


async def leave_keys(url):
    """Leave a key in each state. Prints the id and due time of those that wait."""
    async with Client(url) as mq:
        receipts = {key: await mq.publish("order", key, key=key, delay="1h") for key in ("é 1:'?", "again")}
        await mq.publish("order", "due", key="due")
        await mq.publish("order", "cancelled", key="cancelled")
        for key in ("cancelled", "again"):
            await mq.cancel("order", key=key)
        receipts["again"] = await mq.publish("order", "again", key="again", delay="2h")
        if hasattr(mq, "reschedule"):
            stopped_at = time.time_ns()  # Or it could fall due before it is postponed.
            async with Client(url, clock=lambda: stopped_at) as prompt:
                await prompt.publish("order", "postponed", key="postponed", delay="1s")
                receipts["postponed"] = await prompt.reschedule("order", key="postponed", delay="3h")
            receipts["offered"] = await mq.publish("order", 1, key="offered", delay="4h", replace=False)
    return {key: [receipt.id, receipt.due_at.isoformat()] for key, receipt in receipts.items()}


async def leave_history(url):
    async with Client(url) as mq:
        await mq.publish_many(Outgoing("order", key, key=key, delay="1h") for key in range(1500))
        await asyncio.gather(*(mq.cancel("order", key=key) for key in range(1, 1500)))


async def leave_ticks(url):
    """Three timers of a periodic job, as a worker publishes them. Only the last is not yet due."""
    async with Client(url) as mq:
        for year, delay in ((2001, "0s"), (2002, "0s"), (2003, "1h")):
            key = f"{year}-01-01T00:00:00Z"
            await mq.publish("every.a.job", None, key=key, id=f"every.a.job@{key}", delay=delay)


async def handle_for_a_while(url):
    worker, seen = Worker("a"), []
    expected = {"last"} if "keys=" in url else {"last", "kept"}  # Checking a key takes longer.
    worker.on("order")(lambda message: seen.append(message.body))
    async with Client(url) as mq, worker.running(mq):
        with suppress(TimeoutError):
            async with asyncio.timeout(30):
                while not expected <= set(seen):
                    await asyncio.sleep(0.05)
        await asyncio.sleep(0.3)
    return seen


print(json.dumps(asyncio.run(globals()[sys.argv[1]](sys.argv[2]))))
