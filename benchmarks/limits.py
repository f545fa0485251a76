"""Limits, with three worker processes: python -m benchmarks.limits [SERVER ...]

It exits with 1 if a figure misses its target.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine
from benchmarks.servers import Servers
from mqdelay import BlockingClient, Client, Limit, Outgoing, Worker
from mqdelay._client.client import session_of

SERVERS = ("rabbitmq", "redis", "postgres")
RATE, BURST, HELD = 200, 6000, 10_000


class Event(NamedTuple):
    at: float
    pid: int
    kind: str
    detail: str


async def serve(url, journal):
    worker, file = Worker("bench"), os.open(journal, os.O_WRONLY | os.O_APPEND)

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


class Run(ExitStack):
    def __init__(self, url, folder):
        super().__init__()
        self.journal = Path(tempfile.mkstemp(dir=folder)[1])
        self.mq = self.enter_context(BlockingClient(url, timeout="60s"))
        command = [sys.executable, "-m", __spec__.name, "--serve", url, self.journal]
        self.workers = {}
        for _ in range(3):
            process = self.enter_context(subprocess.Popen(command))
            self.callback(process.kill)
            self.workers[process.pid] = process

    def events(self, kind, at_least=0):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            lines = (line.split(" ") for line in self.journal.read_text().split("\n")[:-1])
            found = sorted(Event(float(at), int(pid), *rest) for at, pid, *rest in lines if rest[0] == kind)
            if len(found) >= at_least:
                return found
            time.sleep(0.5)
        raise TimeoutError(f"{len(found)} of {at_least} events of the kind {kind!r} came")

    def burst(self, topic, bodies):
        due = datetime.now(UTC) + timedelta(seconds=8)
        self.mq.publish_many(Outgoing(topic, body, at=due) for body in bodies)
        time.sleep(max(0, due.timestamp() - time.time()))


def measure(run, seconds):
    """Yields each figure's name, its value, and whether that meets the target."""
    run.events("ready", 3)
    run.burst("rate", range(BURST))
    times = [event.at for event in run.events("start", BURST)]
    busiest = max(bisect_left(times, at + 1) - n for n, at in enumerate(times))
    yield "most starts in any second", busiest, busiest <= RATE
    used = (len(times) - 1) / (times[-1] - times[0]) / RATE
    yield "allowance used", f"{used:.1%}", used >= 0.95

    run.burst("rate", range(5 * RATE))
    leader = run.events("start", BURST + RATE)[-1].pid
    run.workers[leader].kill()
    killed_at = time.time()
    gap = next(one.at for one in run.events("start", BURST + 5 * RATE) if one.pid != leader) - killed_at
    yield "starts resume after a kill", f"{gap:.1f} s", gap <= 15

    run.burst("hooks", ["hangs"] * HELD)
    for n in range(10 * seconds):
        run.mq.publish("hooks", f"customer {n % 50}")
        time.sleep(0.1)
    late = [float(event.detail) for event in run.events("other", 10 * seconds)]
    yield "others' greatest lateness, from when the 10,000 fall due", f"{max(late):.2f} s", max(late) <= 2
    fetches = Counter(event.detail for event in run.events("held", HELD))
    mean, most = fetches.total() / HELD, max(fetches.values())
    yield f"times that a held message was fetched in {seconds} s", f"mean {mean:.1f}, most {most}", most <= 6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"By default {', '.join(SERVERS)}.")
    parser.add_argument("--seconds", type=int, default=60, help="How long one customer hangs.")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return asyncio.run(serve(*options.serve))
    print(machine.describe(), flush=True)
    missed = False
    with Servers() as servers, tempfile.TemporaryDirectory() as folder:
        for kind in options.servers or SERVERS:
            with servers.empty(kind, folder) as (url, _), Run(url, folder) as run:
                for name, value, is_met in measure(run, options.seconds):
                    print(f"{kind}: {name}: {value}{'' if is_met else ' (MISSED)'}", flush=True)
                    missed |= not is_met
    sys.exit(missed)


if __name__ == "__main__":
    main()
