"""procrastinate, polling every 100 ms instead of 5 s, with 100 jobs at once."""

import asyncio
from contextlib import asynccontextmanager

from procrastinate import App, PsycopgConnector

from benchmarks.contenders import PREFETCH, URL, as_datetime, record

POOL_SIZE = 8

app = App(connector=PsycopgConnector(conninfo=URL, min_size=POOL_SIZE))


@app.task(name="handle")
async def handle(payload):
    record(payload)


@asynccontextmanager
async def sender():
    def send(payload, due_ms):
        return handle.configure(schedule_at=as_datetime(due_ms)).defer_async(payload=payload)

    async with app.open_async():
        yield send


async def work():
    # As with mqdelay, publishes wait for the disk, and claims and acks do not.
    options = {"options": "-c synchronous_commit=off"}
    with app.replace_connector(PsycopgConnector(conninfo=URL, min_size=POOL_SIZE, kwargs=options)):
        async with app.open_async():
            await app.run_worker_async(
                concurrency=PREFETCH, fetch_job_polling_interval=0.1, listen_notify=False
            )


if __name__ == "__main__":
    asyncio.run(work())
