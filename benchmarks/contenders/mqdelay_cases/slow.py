"""A handler that waits for 5 ms, as for a call to another service."""

import asyncio

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker

worker = Worker(group="bench")
sender = sender_for(worker)


@worker.on(TOPIC)
async def handle(message):
    record(message.body)
    await asyncio.sleep(0.005)
