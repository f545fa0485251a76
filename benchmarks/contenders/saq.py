"""saq, with 100 jobs at once and no results. It schedules in whole seconds."""

import asyncio
import math
from contextlib import asynccontextmanager

from redis.asyncio import from_url
from saq import Worker
from saq.queue.redis import RedisQueue

from benchmarks.contenders import PREFETCH, URL, ms_until, record

NO_RESULT = -1

# saq is written for redis-py 7, whose defaults allow a blocked connection for each job.
queue = RedisQueue(
    from_url(URL, protocol=2, max_connections=10 * PREFETCH, socket_timeout=None), max_concurrent_ops=PREFETCH
)


async def handle(context, *, payload):
    record(payload)


@asynccontextmanager
async def sender():
    def send(payload, due_ms):
        scheduled = math.ceil(due_ms / 1000) if ms_until(due_ms) else 0
        return queue.enqueue("handle", payload=payload, scheduled=scheduled, ttl=NO_RESULT)

    yield send


if __name__ == "__main__":
    asyncio.run(Worker(queue, [handle], concurrency=PREFETCH).start())
