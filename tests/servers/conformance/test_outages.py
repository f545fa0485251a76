"""Servers that go away, and connections that break or fall silent."""

import asyncio
import os
import time

import pytest

from harness import Proxy
from mqdelay import (
    Client,
    NotSent,
    OutcomeUnknown,
    Outgoing,
    PublishError,
    PublishManyError,
    Topic,
    Unavailable,
)
from tests.support import Recorder, eventually, insist
from tests.targets import on_each_kind, on_each_timer, on_each_version

pytestmark = pytest.mark.targets(where=lambda target: target.server_key)


@pytest.fixture
def proxy(site):
    return site.enter_context(Proxy(site.url))


@on_each_kind
async def test_what_was_reported_not_sent_never_goes_out(site, mq, proxy):
    seen = await site.record()
    proxy.refuse()
    cut_off = Client(proxy.url, timeout="2s")
    site.push_async_callback(cut_off.close)
    with pytest.raises(NotSent):
        await cut_off.publish("order", "never")

    proxy.heal()
    await insist(lambda: cut_off.publish("order", "later"))
    await seen.wait_for(1)
    assert set(await seen.up_to_now(mq)) == {"later"}


@pytest.mark.parametrize("fault", ["refuse", "stall"])
@on_each_kind
async def test_connecting_to_a_dead_server_fails_rather_than_hangs(proxy, fault):
    getattr(proxy, fault)()
    with pytest.raises(Unavailable):
        async with Client(proxy.url, timeout="1s"):
            pass


@on_each_kind
async def test_a_silent_server_leaves_the_outcome_unknown(site, mq, proxy):
    seen = await site.record()
    stalled = await site.client(proxy.url, timeout="2s")
    await insist(lambda: stalled.publish("order", "before"))
    proxy.stall()
    with pytest.raises(OutcomeUnknown) as failure:
        await stalled.publish("order", "unknown")

    proxy.cut()
    proxy.heal()
    await mq.publish("order", "unknown", id=failure.value.id)
    await eventually(lambda: failure.value.id in [message.id for message in seen.messages])


@on_each_kind
async def test_a_failed_batch_gives_each_outcome(site, proxy):
    stalled = await site.client(proxy.url, timeout="2s")
    await insist(lambda: stalled.publish("order", "before"))
    proxy.stall()
    with pytest.raises(PublishManyError) as failure:
        await stalled.publish_many(Outgoing("order", n, id=str(n)) for n in range(5000))

    outcomes = failure.value.outcomes
    assert [outcome.id for outcome in outcomes] == [str(n) for n in range(5000)]
    assert all(isinstance(outcome, PublishError) for outcome in outcomes)
    assert (type(outcomes[0]), type(outcomes[-1])) == (OutcomeUnknown, NotSent)


@on_each_version
async def test_a_cut_in_mid_handler_brings_the_same_id_again(site, mq, proxy):
    def act(message):
        if len(seen.messages) == 1:
            proxy.refuse()

    seen = await site.record(url=proxy.url, act=act)
    receipt = await mq.publish("order", "twice")
    await seen.wait_for(1)
    await eventually(lambda: not seen.worker.healthy)
    other = await site.record()
    await other.wait_for(1)
    assert [(m.id, m.attempt) for m in seen.messages + other.messages] == [(receipt.id, 1)] * 2

    proxy.heal()
    await eventually(lambda: seen.worker.healthy)


@on_each_timer
async def test_a_worker_resumes_after_a_silent_stall(site, mq, proxy):
    seen = await site.record(url=proxy.url)
    proxy.stall()
    await mq.publish("order", "during", delay="100ms")
    await asyncio.sleep(1.5)
    proxy.heal()
    assert (await seen.wait_for(1))[0] == "during"


@pytest.mark.targets(where=lambda target: target.keeps_confirmed_through_a_kill)
@pytest.mark.timeout(400)
async def test_killing_the_server_loses_nothing(site, mq, server):
    seen = await site.record()
    await mq.publish_many(Outgoing("order", n, delay=f"{2000 + 10 * n}ms") for n in range(100))
    await asyncio.to_thread(server.kill)
    await asyncio.to_thread(server.start_again)

    await eventually(lambda: set(seen.bodies) == set(range(100)), 240)
    assert not seen.early
    await mq.publish("order", "after")
    await eventually(lambda: "after" in seen.bodies)


@pytest.mark.targets("rabbitmq-4.3", "postgres", "redis", "rocketmq")
async def test_a_batch_of_large_bodies_crosses_a_slow_link(site):
    slow = site.enter_context(Proxy(site.url, bytes_per_second=12_500_000))
    mq = await site.client(slow.url, timeout="4s")
    await insist(lambda: mq.publish("order", "first", delay="1h"))
    # The whole batch takes longer than the deadline.
    batch = [Outgoing(Topic("order", bytes), os.urandom(500_000), delay="1h") for _ in range(120)]
    assert len(await mq.publish_many(batch)) == 120


@pytest.mark.targets("rabbitmq-4.3", "postgres", "redis", "rocketmq")
async def test_stopping_takes_the_grace_and_one_timeout_whatever_the_server_does(site, mq, proxy):
    stuck = Recorder(act=lambda message: asyncio.Event().wait())
    client = await site.client(proxy.url, timeout="4s")
    async with stuck.worker.running(client, grace="1s"):
        await mq.publish("order", 1)
        await stuck.wait_for(1)
        proxy.stall()
        began = time.monotonic()
    # Two waits in a row would take 9s.
    assert time.monotonic() - began < 7
    proxy.heal()
