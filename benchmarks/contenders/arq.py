"""arq, polling every 10 ms instead of 500, with 100 jobs at once and no results."""

from contextlib import asynccontextmanager

from arq import create_pool, run_worker
from arq.connections import RedisSettings

from benchmarks.contenders import PREFETCH, URL, as_datetime, record

REDIS = RedisSettings.from_dsn(URL)


async def handle(context, payload):
    record(payload)


@asynccontextmanager
async def sender():
    async with await create_pool(REDIS) as pool:
        yield lambda payload, due_ms: pool.enqueue_job("handle", payload, _defer_until=as_datetime(due_ms))


if __name__ == "__main__":
    run_worker(
        {}, functions=[handle], redis_settings=REDIS, poll_delay=0.01, max_jobs=PREFETCH, keep_result=0
    )
