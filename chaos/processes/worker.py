"""Handles each message as its script says."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from weakref import WeakKeyDictionary

from chaos.history import End, Start
from chaos.processes.stage import TOPIC, URGENT_TOPIC, Stage, perform
from mqdelay import Client, Limit, Message, Reject, Retry, Unavailable, Worker

RETRY_SECONDS = 1
SLOW_SECONDS = 0.3


async def work(stage: Stage, limit: Limit | None = None) -> None:
    name, group, skew = stage.orders.name, stage.orders.group, stage.orders.skew
    worker = Worker(group)
    first_look: WeakKeyDictionary[asyncio.Task, float] = WeakKeyDictionary()

    def clock() -> int:
        # No hook shows a key's check. But a message's task asks the time first, to see if it is due.
        with suppress(RuntimeError):
            if task := asyncio.current_task():
                first_look.setdefault(task, time.time())
        return stage.clock()

    @worker.on(TOPIC, retry=[timedelta(seconds=RETRY_SECONDS)] * 2, limit=limit)
    async def handle(message: Message) -> None:
        id, attempt, script = message.id, message.attempt, message.body["script"]
        stage.record(Start(time.time(), id, group, name, attempt, first_look[asyncio.current_task()], skew))
        if script == "slow":
            await asyncio.sleep(stage.orders.long_seconds or SLOW_SECONDS)
        now = time.time()
        if script == "reject":
            stage.record(End(now, id, group, attempt, "reject"))
            raise Reject("as scripted")
        if script == "retry" and attempt == 1:
            stage.record(End(now, id, group, attempt, "retry", now + skew + RETRY_SECONDS))
            raise Retry()
        stage.record(End(now, id, group, attempt, "done"))

    def handle_plainly(message: Message) -> None:
        now = time.time()
        stage.record(Start(now, message.id, group, name, message.attempt, now, skew))
        time.sleep(0.01)
        stage.record(End(time.time(), message.id, group, message.attempt, "done"))

    if stage.orders.long_seconds:
        worker.on(URGENT_TOPIC)(handle_plainly)

    while not stage.stopping.is_set():
        # Like `mqdelay run`, it waits for a server that is slow to answer at the start.
        with suppress(Unavailable):
            async with Client(stage.orders.url, clock=clock) as mq, worker.running(mq):
                stage.ready()
                await stage.stopping.wait()


if __name__ == "__main__":
    perform(work)
