"""Publishes, replaces and cancels at a steady rate, whatever the server is doing."""

import asyncio
import time
from datetime import timedelta

from chaos.history import Cancel, Outcome
from chaos.processes.stage import TOPIC, Stage, perform
from chaos.processes.traffic import Traffic
from mqdelay import Client, NotSent, Outgoing, PublishError, PublishManyError, Refused, Unavailable

KEYED_SHARE = 0.1
KEY_STORIES = (
    ["publish"],
    ["publish", "cancel"],
    ["publish", "publish"],
    ["cancel", "publish"],
    ["publish", "cancel", "publish"],
)


def outcome_of(result: object) -> Outcome:
    if isinstance(result, PublishError):
        return {NotSent: "not sent", Refused: "refused"}.get(type(result), "unknown")
    return "confirmed"


async def publisher(stage: Stage) -> None:
    traffic = Traffic(stage)

    async def publish_batch(size: int) -> None:
        drafts = [traffic.draft() for _ in range(size)]
        try:
            results = await mq.publish_many(
                Outgoing(TOPIC, body, delay=timedelta(seconds=delay), id=id) for id, delay, body in drafts
            )
        except PublishManyError as error:
            results = error.outcomes
        for draft, result in zip(drafts, results, strict=True):
            traffic.answer(draft.id, outcome_of(result))

    async def publish(key: str) -> None:
        id, delay, body = traffic.draft(key)
        try:
            result = await mq.publish(TOPIC, body, delay=timedelta(seconds=delay), key=key, id=id)
        except PublishError as error:
            result = error
        traffic.answer(id, outcome_of(result))

    async def cancel(key: str) -> None:
        id = traffic.new_id()
        stage.record(Cancel(time.time(), id, key))
        try:
            await mq.cancel(TOPIC, key=key)
        except Unavailable:
            traffic.answer(id, "unknown")
        else:
            traffic.answer(id, "confirmed")

    async def use_a_key() -> None:
        key = traffic.new_id()
        for step in traffic.random.choice(KEY_STORIES):
            await (publish if step == "publish" else cancel)(key)
            # Some withdrawals race the delivery, and some meet a pending retry.
            await asyncio.sleep(traffic.random.choice((0, 0.05, 0.3, 1, 1.5)))

    # It connects with its first message, so that a slow start is one more outcome to record.
    mq = Client(stage.orders.url, timeout=stage.orders.timeout, clock=stage.clock)
    async with asyncio.TaskGroup() as calls:
        async for count in traffic.ticks():
            keyed = sum(traffic.random.random() < KEYED_SHARE for _ in range(count))
            calls.create_task(publish_batch(count - keyed))
            for _ in range(keyed):
                calls.create_task(use_a_key())
    await mq.close()


if __name__ == "__main__":
    perform(publisher)
