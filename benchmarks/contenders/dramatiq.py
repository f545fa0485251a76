"""Dramatiq on Redis, with 8 threads, backing off for 100 ms at most instead of 1 s."""

import os
import threading
from contextlib import asynccontextmanager

from benchmarks.contenders import PREFETCH, URL, ms_until, record

os.environ["dramatiq_queue_prefetch"] = str(PREFETCH)  # noqa: SIM112 - Read on import, in lower case.

import dramatiq
from dramatiq.brokers.redis import RedisBroker

broker = RedisBroker(url=URL)


@dramatiq.actor(broker=broker)
def handle(payload):
    record(payload)


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        handle.send_with_options(args=(payload,), delay=ms_until(due_ms) or None)

    yield send


if __name__ == "__main__":
    broker.emit_after("process_boot")
    dramatiq.Worker(broker, worker_threads=8, worker_timeout=100).start()
    threading.Event().wait()
