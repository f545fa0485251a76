"""Attempts that do not end: how they show, and how `timeout=` cures them."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import pytest

from mqdelay import Limit, Outgoing, Unavailable, Worker
from mqdelay._worker import stalls
from mqdelay.monitoring._gauges import Gauges, Sample
from tests.support import Recorder, eventually, wait_for_dead

in_memory = pytest.mark.targets("memory")
one_of_each_kind = pytest.mark.targets("memory", "rabbitmq-4.3", "sqlite")


@pytest.fixture
def soon_stuck(monkeypatch):
    monkeypatch.setattr(stalls, "STUCK_SECONDS", 0.2)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def stuck_reports(caplog):
    return [record.getMessage() for record in caplog.records if "is still running" in record.msg]


async def call_the_bank():
    await asyncio.Event().wait()


@in_memory
async def test_a_stuck_attempt_is_logged_once_with_its_stack(site, mq, soon_stuck, release, caplog):
    worker = Worker("a")

    @worker.on("order")
    async def awaits(message):
        await call_the_bank()

    @worker.on("other")
    def waits(message):
        release.wait()

    async with worker.running(mq, grace="0s"):
        assert worker.oldest_attempts == {"order": 0, "other": 0}
        await mq.publish_many([Outgoing("order", 1), Outgoing("other", 1)])
        await eventually(lambda: min(worker.oldest_attempts.values()) > 0.4)
        await eventually(lambda: len(stuck_reports(caplog)) >= 2)
        assert worker.healthy
        release.set()
    first, second = sorted(stuck_reports(caplog))
    assert "in awaits" in first and "in call_the_bank" in first
    assert "in waits" in second and "release.wait()" in second


@in_memory
async def test_an_attempt_that_blocks_the_loop_is_logged_meanwhile(site, mq, soon_stuck, caplog):
    def block(message):
        deadline = time.monotonic() + 60
        while not stuck_reports(caplog) and time.monotonic() < deadline:
            time.sleep(0.01)

    seen = await site.record(act=block)
    await mq.publish("order", 1)
    await seen.wait_for(1)
    [report] = stuck_reports(caplog)
    assert "in block" in report


@one_of_each_kind
async def test_stuck_slots_are_unhealthy_only_while_messages_wait(site, mq, soon_stuck, caplog):
    finish = asyncio.Event()
    seen = await site.record(act=lambda message: finish.wait(), concurrency=2)
    await mq.publish_many(Outgoing("order", n) for n in range(2))
    await eventually(lambda: seen.worker.oldest_attempts["order"] > 0.4)
    assert seen.worker.healthy

    await mq.publish_many(Outgoing("order", n) for n in range(98))
    await eventually(lambda: not seen.worker.healthy)
    assert not seen.worker.needs_restart
    finish.set()
    await seen.wait_for(100)
    assert seen.worker.healthy
    assert caplog.text.count("a:order is stalled: all 2 of its slots") == 1


@in_memory
async def test_messages_that_wait_inside_the_worker_count_towards_a_stall(site, mq, soon_stuck):
    finish, limit = asyncio.Event(), Limit(at_once=1, per=lambda message: message.body)
    seen = await site.record(act=lambda message: finish.wait(), concurrency=2, limit=limit)
    await mq.publish_many(Outgoing("order", n) for n in range(100))
    await eventually(lambda: not seen.worker.healthy, 10)
    finish.set()
    await seen.wait_for(100)
    assert seen.worker.healthy


@in_memory
async def test_a_count_that_fails_does_not_hide_a_stall(site, mq, soon_stuck, monkeypatch):
    async def time_out(*args, **kwargs):
        raise Unavailable("the count took too long")

    monkeypatch.setattr(type(mq._session.backend.admin), "stats", time_out)
    seen = Recorder(act=lambda message: call_the_bank(), concurrency=1)
    async with seen.worker.running(mq, grace="0s"):
        await mq.publish_many(Outgoing("order", n) for n in range(2))
        await eventually(lambda: not seen.worker.healthy, 10)


@in_memory
async def test_an_attempt_within_its_timeout_is_not_stuck(site, mq, soon_stuck, caplog):
    seen = Recorder(act=lambda message: call_the_bank(), concurrency=1, timeout="1h")
    async with seen.worker.running(mq, grace="0s"):
        await mq.publish_many(Outgoing("order", n) for n in range(2))
        await eventually(lambda: seen.worker.oldest_attempts["order"] > 0.4)
        assert seen.worker.healthy
    assert not stuck_reports(caplog)


@in_memory
async def test_a_plain_handler_that_times_out_fails_and_frees_its_slot(site, mq, release, caplog):
    worker, done = Worker("a"), []

    @worker.on("order", concurrency=1, timeout="200ms", retry=[])
    def handle(message):
        if message.body == "hangs":
            release.wait()
        done.append(message.body)

    async with worker.running(mq):
        await mq.publish_many(Outgoing("order", body) for body in ("hangs", "quick"))
        [letter] = await wait_for_dead(mq, 1)
        await eventually(lambda: done == ["quick"])
        assert letter.error == "TimeoutError: the handler ran past its timeout of 0.2s"
        assert "release.wait()" in caplog.text
        assert worker.healthy
        release.set()


@one_of_each_kind
async def test_abandoned_threads_are_bounded_and_cost_other_messages_no_attempt(site, mq, release, caplog):
    worker, started = Worker("a"), []

    @worker.on("order", concurrency=4, timeout="100ms", retry=[])
    def handle(message):
        started.append(message.body)
        release.wait()

    async with worker.running(mq):
        await mq.publish_many(Outgoing("order", n) for n in range(30))
        await eventually(lambda: worker.needs_restart)
        assert not worker.healthy
        assert Sample("mqdelay_abandoned_threads", 20, "a", "order") in Gauges([worker]).read(False)
        rival = Recorder()
        async with rival.worker.running(mq):
            await rival.wait_for(10)
        assert sorted(started + rival.bodies) == list(range(30))
        assert sum(thread.name.startswith("mqdelay a:order") for thread in threading.enumerate()) == 20
        assert caplog.text.count("needs a restart") == 1
        release.set()
        await eventually(lambda: worker.healthy)


@pytest.mark.parametrize("ends", [True, False])
@in_memory
async def test_the_lifespan_waits_one_timeout_for_a_thread_past_its_grace(site, release, caplog, ends):
    events = []

    @asynccontextmanager
    async def lifespan():
        yield
        events.append("closed")

    worker = Worker("a", lifespan=lifespan)

    @worker.on("order")
    def handle(message):
        events.append("started")
        release.wait(0.5 if ends else None)
        events.append("ended")

    mq = await site.client(timeout="1m" if ends else "200ms")
    async with worker.running(mq, grace="0s"):
        await mq.publish("order", 1)
        await eventually(lambda: events)
    assert events == (["started", "ended", "closed"] if ends else ["started", "closed"])
    assert ("1 threads still in its handler" in caplog.text) != ends


@in_memory
async def test_a_stalled_leader_leaves_a_rate_limited_topic_to_another(site, mq, soon_stuck):
    finish = asyncio.Event()
    stuck = await site.record(act=lambda message: finish.wait(), concurrency=1, limit=Limit("100/s"))
    standby = await site.record(limit=Limit("100/s"))
    await mq.publish_many(Outgoing("order", n) for n in range(5))
    assert await standby.wait_for(4) == [1, 2, 3, 4]
    assert stuck.bodies == [0]
    finish.set()
