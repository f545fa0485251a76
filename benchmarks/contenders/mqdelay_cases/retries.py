"""Each message fails once, which logs a traceback, and is retried with no wait."""

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker

worker = Worker(group="bench")
sender = sender_for(worker)


@worker.on(TOPIC, retry=["0s"])
async def handle(message):
    if message.attempt == 1:
        raise ConnectionError("the first attempt fails")
    record(message.body)
