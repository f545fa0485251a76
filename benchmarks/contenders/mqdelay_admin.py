"""What an operator does with mqdelay: commands that a workload times as a whole."""

import asyncio
import logging
from contextlib import asynccontextmanager

from benchmarks.contenders import URL
from benchmarks.contenders.mqdelay import TOPIC, Sender
from mqdelay import Client, Reject, Worker
from mqdelay.admin import Admin

GROUP = "bench"


class Operator(Sender):
    def __init__(self, client):
        super().__init__(client)
        self._admin = Admin(client)

    async def fail(self, count):
        """Turn the messages that are due into dead letters."""
        worker, failed, all_failed = Worker(GROUP), [], asyncio.Event()

        @worker.on(TOPIC)
        async def reject(message):
            failed.append(message.body["n"])
            if len(failed) == count:
                all_failed.set()
            raise Reject("out of stock")

        async with worker.running(self._client):
            await all_failed.wait()

    async def counts(self):
        [group] = (await self._admin.stats(GROUP, TOPIC)).groups
        return group.ready, group.dead

    async def subscribe(self, count):
        self._worker = Worker(GROUP)
        for n in range(count):
            self._worker.on(f"{TOPIC}.{n}")(print)
        async with self._worker.running(self._client):
            pass

    async def list_all_topics(self):
        assert await self._admin.dead_letters(self._worker) == []

    async def list(self, limit=None):
        return len(await self._admin.dead_letters(GROUP, TOPIC, limit=limit))

    async def replay(self):
        return (await self._admin.replay(GROUP, TOPIC)).done

    async def drop(self):
        return (await self._admin.drop(GROUP, TOPIC)).done


@asynccontextmanager
async def sender():
    logging.disable(logging.ERROR)  # Each dead letter is logged.
    async with Client(URL) as client:
        yield Operator(client)
