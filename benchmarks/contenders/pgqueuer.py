"""pgqueuer on asyncpg and uvloop, in batches of 100, polling every 100 ms instead of 30 s."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from datetime import timedelta

import asyncpg
import uvloop
from pgqueuer import Queries, QueueManager

from benchmarks.contenders import PREFETCH, URL, ms_until, record

POOL_SIZE = 8


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        # The wait starts on the server, so it is worked out only once a connection is free.
        async with connections:
            wait = timedelta(milliseconds=ms_until(due_ms))
            await queries.enqueue("handle", json.dumps(payload).encode(), execute_after=wait)

    connections = asyncio.Semaphore(POOL_SIZE)
    async with asyncpg.create_pool(URL, min_size=POOL_SIZE, max_size=POOL_SIZE) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        yield send


async def work():
    # As with mqdelay, publishes wait for the disk, and claims and acks do not.
    connection = await asyncpg.connect(URL, server_settings={"synchronous_commit": "off"})
    manager = QueueManager(Queries.from_asyncpg_connection(connection))

    @manager.entrypoint("handle")
    async def handle(job):
        record(json.loads(job.payload))

    await manager.run(dequeue_timeout=timedelta(milliseconds=100), batch_size=PREFETCH)


async def install():
    await Queries.from_asyncpg_connection(await asyncpg.connect(URL)).install()


if __name__ == "__main__":
    uvloop.run(install() if sys.argv[1:] == ["install"] else work())
