"""`Limit` and `Throttled`, on the virtual clock wherever that can show it."""

import asyncio
import logging
import time
from collections import Counter
from datetime import timedelta

import pytest

from mqdelay import InvalidArgument, Limit, Outgoing, Retry, Throttled, Worker
from mqdelay._worker import allowance
from mqdelay.backends.memory.subscription import MemoryDelivery
from mqdelay.testing import VirtualClient
from tests.support import eventually


def limited(limit, handler=None, **options):
    async def nothing(message): ...

    worker = Worker("a")
    worker.on("order", limit=limit, **options)(handler or nothing)
    return worker


def customer(message):
    return message.body[0]


def starts(mq, start):
    return [(run.started_at - start).total_seconds() for run in mq.runs]


@pytest.fixture
def stored_again(monkeypatch):
    counts, replace = Counter(), MemoryDelivery.replace

    def counting(delivery, successor):
        counts[successor.id] += 1
        return replace(delivery, successor)

    monkeypatch.setattr(MemoryDelivery, "replace", counting)
    return counts


@pytest.mark.parametrize(
    ("rate", "seconds_apart"),
    [
        ("20/s", 0.05),
        ("600/m", 0.1),
        ("100/15m", 9),
        (" 2 / sec ", 0.5),
        ("30 per Minute", 2),
        ("1,800/h", 2),
        ("0.5/s", 2),
        ("1/d", 86_400),
    ],
)
async def test_starts_are_spaced_evenly(rate, seconds_apart, stored_again):
    async with VirtualClient(limited(Limit(rate=rate))) as mq:
        start = mq.now
        await mq.publish_many(Outgoing("order", n) for n in range(200))
        await mq.advance("200d")
    assert starts(mq, start) == pytest.approx([n * seconds_apart for n in range(200)])
    assert [run.body for run in mq.runs] == list(range(200))
    assert {(run.attempt, run.due_at, run.first_due_at) for run in mq.runs} == {(1, start, start)}
    assert not stored_again


@pytest.mark.parametrize(("rate", "count"), [("3/s", 30), ("5000/s", 5000)])
async def test_a_rate_that_is_no_whole_number_of_milliseconds_does_not_drift(rate, count):
    async with VirtualClient(limited(Limit(rate=rate))) as mq:
        start = mq.now
        await mq.publish_many(Outgoing("order", n) for n in range(count + 1))
        await mq.advance("1m")
    assert starts(mq, start)[-1] == count / int(rate[:-2])


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "needs rate=, at_once= or both"),
        ({"rate": 20}, "write it as '20/s'"),
        ({"rate": "20"}, "write it as '20/s'"),
        ({"rate": "1,5/s"}, "not a rate"),
        ({"rate": "-1/s"}, "not a rate"),
        ({"rate": "0/s"}, "mqdelay pause"),
        ({"rate": "5/0s"}, "has a zero"),
        ({"rate": "5/M"}, "minutes or months"),
        ({"rate": "5/month"}, "count days"),
        ({"at_once": 0}, "whole number"),
        ({"at_once": 1, "per": "customer"}, "plain function"),
        ({"at_once": 1, "per": asyncio.sleep}, "plain function"),
        ({"at_once": 1, "per": lambda: 1}, "one argument"),
    ],
)
def test_a_wrong_limit_is_refused_with_its_cause(options, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        Limit(**options)


def test_a_rate_in_place_of_a_limit_is_refused():
    with pytest.raises(InvalidArgument, match=r"limit=Limit\(rate="):
        limited("20/s")


async def test_retries_count_as_starts():
    async def fail_once(message):
        if message.attempt == 1:
            raise Retry

    async with VirtualClient(limited(Limit("1/s"), fail_once, retry=["0s"])) as mq:
        start = mq.now
        await mq.publish_many(Outgoing("order", n) for n in range(3))
        await mq.advance("1m")
    assert starts(mq, start) == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("per", [None, customer])
async def test_messages_that_are_cancelled_or_expire_while_they_wait_use_no_turn(per, caplog):
    caplog.set_level(logging.INFO, "mqdelay")
    async with VirtualClient(limited(Limit("1/s", per=per))) as mq:
        await mq.publish("order", "a first")
        await mq.publish("order", "a cancelled", key="1")
        await mq.publish("order", "a expired", expires="500ms")
        await mq.publish("order", "a last")
        caplog.clear()
        assert [run.body for run in await mq.advance("100ms")] == ["a first"]
        assert not caplog.records
        await mq.cancel("order", key="1")
        runs = await mq.advance("900ms")
    assert [(run.body, run.outcome) for run in runs] == [("a expired", "expired"), ("a last", "done")]


async def test_each_customer_has_an_allowance_and_the_overflow_keeps_its_times(stored_again):
    async with VirtualClient(limited(Limit("1/s", per=customer))) as mq:
        start = mq.now
        await mq.publish_many(Outgoing("order", ["big", n]) for n in range(600))
        await mq.publish_many(Outgoing("order", [f"small {n}"]) for n in range(600))
        assert len(await mq.advance("0s")) == 601
        await mq.advance("10m")
    big = [run for run in mq.runs if run.body[0] == "big"]
    assert [(run.started_at - start).total_seconds() for run in big] == pytest.approx(range(600))
    assert {(run.attempt, run.due_at, run.first_due_at) for run in big} == {(1, start, start)}
    assert set(stored_again.values()) == {1}


async def test_all_of_several_limits_hold():
    limits = [Limit("10/s"), Limit("1/s", per=customer), Limit("2/s", per=lambda message: message.body[1])]
    async with VirtualClient(limited(limits)) as mq:
        await mq.publish_many(Outgoing("order", [n % 13, n % 7]) for n in range(1500))
        await mq.advance("1h")
    assert len(mq.runs) == 1500
    for group_of, least in [(lambda _: 0, 0.1), (lambda body: body[0], 1), (lambda body: body[1], 0.5)]:
        last = {}
        for run in mq.runs:
            if before := last.get(group_of(run.body)):
                assert run.started_at - before >= timedelta(seconds=least - 0.001)
            last[group_of(run.body)] = run.started_at


@pytest.mark.parametrize(("limit", "peak"), [(Limit(at_once=100), 100), (Limit(at_once=1, per=customer), 3)])
async def test_at_once_is_reached_and_not_passed(limit, peak):
    running, peaks = [], []

    async def handler(message):
        running.append(customer(message))
        await asyncio.sleep(0)
        peaks.append(len(running))
        assert not limit.per or len(set(running)) == len(running)
        running.remove(customer(message))

    async with VirtualClient(limited(limit, handler)) as mq:
        await mq.publish_many(Outgoing("order", [n % 3]) for n in range(3000))
        await mq.advance("1m")
    assert (len(peaks), max(peaks)) == (3000, peak)


@pytest.mark.parametrize("body", [{}, [["unhashable"]]])
async def test_a_per_function_that_fails_costs_only_that_attempt(body):
    async with VirtualClient(limited(Limit(at_once=1, per=customer), retry=["1s"])) as mq:
        await mq.publish_many([Outgoing("order", body), Outgoing("order", ["fine"])])
        runs = await mq.advance("1m")
    assert [run.outcome for run in runs] == ["retry", "done", "dead"]
    assert isinstance(runs[0].error, KeyError | TypeError)


@pytest.mark.parametrize("limit", [Limit(at_once=1, per=customer), Limit("1/d", per=customer)])
async def test_what_is_known_of_past_customers_is_bounded(limit, monkeypatch):
    monkeypatch.setattr(allowance, "_MOST_RESTING", 100)
    worker = limited(limit)
    async with VirtualClient(worker) as mq:
        await mq.publish_many(Outgoing("order", [n]) for n in range(5000))
        assert len(await mq.advance("0s")) == 5000
        limiter = worker._consumers[0]._limiter
        [allowances] = limiter._limits
        assert not limiter._passages and not allowances.active and len(allowances._resting) < 1200


@pytest.mark.parametrize("limit", [None, Limit("100/s"), Limit(at_once=1, per=customer)])
async def test_a_throttle_holds_back_the_topic_or_the_customer(limit):
    refusals = ["30s"]

    async def handler(message):
        if refusals:
            raise Throttled(refusals.pop())

    async with VirtualClient(limited(limit, handler, retry=[])) as mq:
        await mq.publish_many(Outgoing("order", body) for body in ["a1", "a2", "b1"])
        await mq.publish("order", "a3", delay="10s")
        during = [run.body for run in await mq.advance("29999ms")]
        assert during == (["a1", "b1"] if limit and limit.per else ["a1"])
        await mq.advance("1s")
    done = [run for run in mq.runs if run.outcome == "done"]
    assert sorted((run.body, run.attempt) for run in done) == [("a1", 1), ("a2", 1), ("a3", 1), ("b1", 1)]


def test_plain_handlers_are_limited_too():
    with VirtualClient(limited(Limit("1/m"), lambda message: None)) as mq:
        mq.publish_many(Outgoing("order", n) for n in range(5))
        assert len(mq.advance("2m")) == 3


async def test_a_hanging_customers_messages_are_stored_again_only_a_few_times_an_hour(stored_again):
    """`advance` would wait for the handlers, so this moves the clock itself."""
    others = []

    async def handler(message):
        if customer(message) == "hangs":
            await asyncio.Event().wait()
        others.append(message.body)

    async with VirtualClient(limited(Limit(at_once=3, per=customer), handler)) as mq:
        [subscription] = mq._stepped.subscriptions
        await mq.publish_many(Outgoing("order", ["hangs"]) for _ in range(2000))
        for second in range(3600):
            await mq.publish("order", ["other", second])
            while mq._timers.fire_next():
                pass
            while len(others) <= second:
                subscription.fetch()
                await asyncio.sleep(0)
            mq._now_ms += 1000
        assert len(subscription.held) <= 3 + 16
        assert max(stored_again.values()) <= 6
        assert sum(stored_again.values()) <= 5.5 * 2000


@pytest.mark.targets("memory")
async def test_in_real_time_no_period_has_too_many_starts_even_after_a_block(site, mq):
    times = []

    async def handler(message):
        times.append(time.monotonic())
        if message.body == 30:
            time.sleep(0.3)

    await site.run(limited(Limit("100/s"), handler))
    await mq.publish_many(Outgoing("order", n, key=n) for n in range(180))
    await eventually(lambda: len(times) == 180)
    assert min(late - early for early, late in zip(times, times[100:], strict=False)) >= 1
