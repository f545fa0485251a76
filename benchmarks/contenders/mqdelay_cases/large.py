"""Bodies of 100 KB, of random text so that a server cannot compress them away."""

import secrets

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker

worker = Worker(group="bench")
sender = sender_for(worker, extra={"padding": secrets.token_urlsafe(75_000)})


@worker.on(TOPIC)
async def handle(message):
    record(message.body)
