"""A plain handler, which runs on a thread."""

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker

worker = Worker(group="bench")
sender = sender_for(worker)


@worker.on(TOPIC)
def handle(message):
    record(message.body)
