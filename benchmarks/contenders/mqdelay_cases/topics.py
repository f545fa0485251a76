"""Twenty topics, on one worker."""

from benchmarks.contenders import record
from benchmarks.contenders.mqdelay_cases import TOPIC, sender_for
from mqdelay import Worker

TOPICS = [f"{TOPIC}.{number}" for number in range(20)]
worker = Worker(group="bench")
sender = sender_for(worker, topics=TOPICS)


async def handle(message):
    record(message.body)


for topic in TOPICS:
    worker.on(topic)(handle)
