"""Limits that three workers share. Run as a program, this is one of the workers."""

import asyncio
import os
import time
from bisect import bisect_left
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from benchmarks.rig.processes import RunFailed
from benchmarks.rig.stage import Stage
from mqdelay import BlockingClient, Client, Limit, Outgoing, Worker
from mqdelay._client.client import session_of

RATE, HELD, WORKERS = 200, 10_000, 3
EVENTS = "events"


class Event(NamedTuple):
    at: float
    pid: int
    kind: str
    detail: str


def limits(stage: Stage, starts: int, hang_seconds: int) -> dict:
    (stage.folder / EVENTS).touch()
    with BlockingClient(stage.url, timeout="60s") as mq:
        stage.workers = [stage.spawn("worker", f"python -m {__name__}") for _ in range(WORKERS)]
        _events(stage, "ready", WORKERS)
        return _rate(stage, mq, stage.scaled(starts)) | _hanging_customer(stage, mq, hang_seconds)


def _rate(stage: Stage, mq: BlockingClient, count: int) -> dict:
    """The burst has some to spare, so that messages still wait when their worker is killed."""
    _burst(mq, "rate", range(count + 2 * RATE))
    starts = _events(stage, "start", count)[:count]
    [leader] = (worker for worker in stage.workers if worker.pid == starts[-1].pid)
    stage.workers.remove(leader)
    leader.kill()
    killed_at = time.time()
    everything = _events(stage, "start", len(_events(stage, "start", 0)) + 1)
    times = [event.at for event in everything]
    return {
        "busiest": max(bisect_left(times, at + 1) - n for n, at in enumerate(times)),
        "used_percent": (count - 1) / (starts[-1].at - starts[0].at) / RATE * 100,
        "resume_s": next(one.at for one in everything if one.at > killed_at) - killed_at,
    }


def _hanging_customer(stage: Stage, mq: BlockingClient, seconds: int) -> dict:
    held, others = stage.scaled(HELD), stage.scaled(10 * seconds)
    _burst(mq, "hooks", ["hangs"] * held)
    for n in range(others):
        mq.publish("hooks", f"customer {n % 50}")
        time.sleep(0.1)
    late_s = max(float(event.detail) for event in _events(stage, "other", others))
    fetches = Counter(event.detail for event in _events(stage, "held", held))
    return {"others_late_s": late_s, "fetches": max(fetches.values())}


def _burst(mq: BlockingClient, topic: str, bodies) -> None:
    due = datetime.now(UTC) + timedelta(seconds=3)
    mq.publish_many(Outgoing(topic, body, at=due) for body in bodies)
    time.sleep(max(0, due.timestamp() - time.time()))


def _events(stage: Stage, kind: str, at_least: int) -> list[Event]:
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        lines = (line.split(" ") for line in (stage.folder / EVENTS).read_text().split("\n")[:-1])
        found = [Event(float(at), int(pid), *rest) for at, pid, *rest in lines if rest[0] == kind]
        if len(found) >= at_least:
            return sorted(found)
        for worker in stage.workers:
            worker.check_alive()
        time.sleep(0.25)
    raise RunFailed(f"{len(found)} of {at_least} events of the kind {kind!r} came")


async def serve(url):
    worker, file = Worker("bench"), os.open(EVENTS, os.O_WRONLY | os.O_APPEND)

    def note(kind, detail=""):
        os.write(file, f"{time.time()} {os.getpid()} {kind} {detail}\n".encode())

    @worker.on("rate", limit=Limit(rate=f"{RATE}/s"))
    async def count(message):
        note("start")

    @worker.on("hooks", limit=Limit(at_once=3, per=lambda message: message.body))
    async def deliver(message):
        if message.body == "hangs":
            await asyncio.Event().wait()
        note("other", time.time() - message.first_due_at.timestamp())

    # No hook shows a message that is stored again, but it does come back to the backend's subscriber.
    backend = session_of(mq := Client(url)).backend
    subscribe = backend.subscribe

    def count_deliveries(inbox, capacity, deliver):
        def counted(delivery):
            if b"hangs" in delivery.envelope.body:
                note("held", delivery.envelope.id)
            deliver(delivery)

        return subscribe(inbox, capacity, counted if inbox.topic == "hooks" else deliver)

    backend.subscribe = count_deliveries
    async with mq, worker.running(mq):
        note("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(os.environ["BENCH_URL"]))
