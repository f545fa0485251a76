"""Celery's native delayed delivery, which a quorum queue on a topic exchange turns on."""

from contextlib import asynccontextmanager

from celery import Celery
from kombu import Exchange, Queue

from benchmarks.contenders import PREFETCH, URL, ms_until, record

QUEUE = Queue("bench", Exchange("bench", "topic"), "bench", queue_arguments={"x-queue-type": "quorum"})

app = Celery(broker=URL)
app.conf.update(
    broker_transport_options={"confirm_publish": True},
    task_queues=[QUEUE],
    task_default_queue=QUEUE.name,
    task_acks_late=True,
    task_ignore_result=True,
    worker_concurrency=1,
    worker_prefetch_multiplier=PREFETCH,
    worker_enable_remote_control=False,
)


@app.task(name="handle")
def handle(payload):
    record(payload)


@asynccontextmanager
async def sender():
    async def send(payload, due_ms):
        wait_ms = ms_until(due_ms)
        # It raises on a countdown between 0 and 1 s.
        handle.apply_async([payload], countdown=max(1, wait_ms / 1000) if wait_ms else None)

    yield send
