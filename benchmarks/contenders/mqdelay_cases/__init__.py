"""mqdelay with one thing changed in each module. Each has a `worker` and a `sender`, like a contender."""

from contextlib import asynccontextmanager, nullcontext

from benchmarks.contenders import URL, as_datetime
from mqdelay import Client

TOPIC = "bench"


def sender_for(worker, *, hooks=(), topics=(TOPIC,), extra=None):
    """`extra` is added to each payload. The messages go to the `topics` in turn."""

    @asynccontextmanager
    async def sender():
        def send(payload, due_ms):
            topic = topics[payload["n"] % len(topics)]
            return client.publish(topic, payload | extra if extra else payload, at=as_datetime(due_ms))

        async with (
            Client(URL, hooks=hooks) as client,
            worker.running(client) if URL.startswith("memory:") else nullcontext(),
        ):
            yield send

    return sender
