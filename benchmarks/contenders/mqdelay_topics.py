"""A worker with many topics. It runs on the last release too."""

from contextlib import AsyncExitStack, asynccontextmanager

import mqdelay
from benchmarks.contenders import URL, record


async def handle(message):
    record(message.body)


class ManyTopics:
    """Message `n` goes to topic `n`."""

    def __init__(self, client, cleanup):
        self._client, self._cleanup = client, cleanup

    def __call__(self, payload, due_ms):
        return self._client.publish(f"topic{payload['n']}", payload)

    async def where(self):
        return mqdelay.__file__

    async def start(self, topics):
        worker = mqdelay.Worker("bench")
        for n in range(topics):
            worker.on(f"topic{n}")(handle)
        await self._cleanup.enter_async_context(worker.running(self._client))


@asynccontextmanager
async def sender():
    async with mqdelay.Client(URL) as client, AsyncExitStack() as cleanup:
        yield ManyTopics(client, cleanup)
