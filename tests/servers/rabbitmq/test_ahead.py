"""`?ahead=`: the broker lets go of a message early, and the worker waits out the rest."""

import asyncio
import random
import time
from datetime import UTC, datetime

import aio_pika
import pytest

from mqdelay import Client, ConfigurationError, Outgoing, Retry
from tests.servers.rabbitmq.support import depth, outsider, wait_for_depth
from tests.support import Recorder, declare, eventually

on_rabbitmq = pytest.mark.targets("rabbitmq-4.3")


def ahead(site, value):
    return f"{site.url}{'&' if '?' in site.url else '?'}ahead={value}"


class StoppedClock:
    """Keeps a message 900 ms from its due time, for as long as a test needs."""

    def __init__(self):
        self.now_ns = time.time_ns()

    def __call__(self):
        return self.now_ns


async def held_by_a_worker(site, seen, **options):
    """Leaves `seen`'s worker holding a message that is not due until the clock moves."""
    clock = StoppedClock()
    mq = await site.client(ahead(site, "1s"), clock=clock)
    await declare(mq)
    await mq.publish("order", "early", delay="900ms", **options)
    await wait_for_depth(site, "mqdelay.ready.a:order", 1)
    running = seen.worker.running(await site.client(clock=clock), grace="1s")
    await site.enter_async_context(running)
    await wait_for_depth(site, "mqdelay.ready.a:order", 0)
    return mq, clock


@on_rabbitmq
async def test_no_handler_is_early_and_no_wait_takes_a_10ms_rung(site):
    def retry_once(message):
        if message.attempt == 1:
            raise Retry("230ms")

    url, chance = ahead(site, "100ms"), random.Random(1)
    seen, mq = await site.record(act=retry_once, url=url, concurrency=4), await site.client(url)
    await mq.publish_many(Outgoing("order", n, delay=f"{chance.randrange(1200)}ms") for n in range(200))

    assert sorted(await seen.wait_for(400)) == sorted([*range(200)] * 2)
    assert {await depth(site, f"mqdelay.wait.{ms}ms") for ms in range(10, 100, 10)} == {None}


@on_rabbitmq
async def test_a_message_that_is_held_takes_no_handlers_slot(site):
    seen = Recorder(concurrency=1)
    mq, clock = await held_by_a_worker(site, seen)
    await mq.publish_many([*[Outgoing("order", "early", delay="900ms")] * 20, Outgoing("order", "now")])
    assert await seen.wait_for(1) == ["now"]

    await asyncio.sleep(1)
    clock.now_ns += 10**9
    assert await seen.wait_for(22) == ["now", *["early"] * 21]
    assert {message.attempt for message in seen.messages} == {1}


@on_rabbitmq
async def test_a_message_can_be_cancelled_while_it_is_held(site):
    seen = Recorder()
    mq, clock = await held_by_a_worker(site, seen, key="7")
    await mq.publish("order", "kept", delay="900ms", key="8")
    await mq.cancel("order", key="7")

    await asyncio.sleep(1)
    clock.now_ns += 10**9
    await seen.wait_for(1)
    assert await seen.up_to_now(mq, "0s") == ["kept"]


@on_rabbitmq
async def test_a_worker_that_stops_gives_back_what_it_holds(site):
    first, clock = Recorder(), StoppedClock()
    mq = await site.client(ahead(site, "1s"), clock=clock)
    async with first.worker.running(await site.client(clock=clock)):
        await mq.publish_many([Outgoing("order", "early", delay="900ms"), Outgoing("order", "now")])
        await eventually(lambda: first.bodies)

    second = await site.record()
    assert (first.bodies, await second.wait_for(1)) == (["now"], ["early"])
    assert second.messages[0].attempt == 1 and second.messages[0].due_at <= datetime.now(UTC)


@on_rabbitmq
async def test_a_busy_worker_gives_back_what_it_took_ahead(site):
    clock, gate = StoppedClock(), asyncio.Event()
    mq = await site.client(ahead(site, "1s"), clock=clock)
    busy = Recorder(act=lambda _: gate.wait(), concurrency=1)
    await site.run(busy.worker, clock=clock)
    await mq.publish_many(Outgoing("order", n, delay="900ms") for n in range(50))
    await mq.publish_many([Outgoing("order", "stuck"), Outgoing("order", "kept waiting")])
    await busy.wait_for(1)

    free = await site.record()
    assert len(await free.wait_for(50)) >= 50 and busy.bodies == ["stuck"]
    gate.set()


@on_rabbitmq
async def test_a_message_that_may_kill_its_worker_is_not_released_ahead(site):
    await declare(await site.client())
    async with outsider(site) as channel:
        topics = await channel.get_exchange("mqdelay.topics")
        for _ in range(2):  # Only one prime suspect runs at a time, and the other takes a turn of a second.
            await topics.publish(aio_pika.Message(b"1", headers={"mqdelay-interruptions": 5}), "order")

    gate = asyncio.Event()
    await site.record(act=lambda _: gate.wait(), url=ahead(site, "1s"))

    async def has_waited_in_a_rung():
        return await depth(site, "mqdelay.wait.1s") is not None

    await eventually(has_waited_in_a_rung)
    gate.set()


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("amqp://localhost?ahead=100ms&exchange=orders", "would get messages early"),
        ("amqp://localhost?exchange=&ahead=100ms", "would get messages early"),
        ("amqp://localhost?ahead=100", "takes a duration"),
        ("amqp://localhost?ahead=2s", "up to 1s"),
        ("amqp://localhost?ahead=15ms", "multiple of 10ms"),
        ("amqp://localhost?ahead=-10ms", "ahead= cannot be negative"),
        ("memory://?ahead=100ms", "no option 'ahead'"),
    ],
)
def test_it_is_refused_where_it_cannot_work(url, reason):
    with pytest.raises(ConfigurationError, match=reason):
        Client(url)
