import asyncio
from datetime import timedelta

import pytest
from prometheus_client import CollectorRegistry

from harness import Proxy
from mqdelay import Client, NotSent, Reject, Snooze, Worker
from mqdelay.prometheus import Metrics
from mqdelay.testing import VirtualClient
from tests.support import eventually

INBOX = {"group": "a", "topic": "order"}


@pytest.fixture
def registry():
    return CollectorRegistry()


async def test_each_outcome_is_counted_once_however_often_the_hook_is_given(registry):
    worker, endings = Worker("a", hooks=[Metrics(registry)]), [OSError(), Snooze("1m"), None, Reject()]

    @worker.on("order")
    async def handle(message):
        assert registry.get_sample_value("mqdelay_running", INBOX) == 1
        if ending := endings.pop(0):
            raise ending

    async with VirtualClient(worker, hooks=[Metrics(registry)]) as mq:
        await mq.publish("order", 1)
        await mq.publish("order", 2, delay="1h")
        await mq.advance("1h")

    value = registry.get_sample_value
    for outcome in ("retry", "snooze", "done", "dead"):
        assert value("mqdelay_runs_total", {**INBOX, "outcome": outcome}) == 1
    assert value("mqdelay_publishes_total", {"topic": "order", "outcome": "stored"}) == 2
    assert value("mqdelay_publish_duration_seconds_count", {"topic": "order"}) == 2
    assert value("mqdelay_running", INBOX) == 0
    assert (value("mqdelay_lateness_seconds_count", INBOX), value("mqdelay_lateness_seconds_sum", INBOX)) == (
        4,
        0,
    )


async def test_the_first_use_of_a_topic_starts_its_failures_at_zero(registry):
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    async with VirtualClient(worker, hooks=[Metrics(registry)]) as mq:
        await mq.publish("order", 1)
        await mq.advance("0s")
    for outcome in ("not_sent", "refused", "unknown"):
        assert (
            registry.get_sample_value("mqdelay_publishes_total", {"topic": "order", "outcome": outcome}) == 0
        )
    assert registry.get_sample_value("mqdelay_runs_total", {**INBOX, "outcome": "dead"}) == 0


@pytest.mark.targets("memory")
async def test_lateness_and_duration_are_what_the_handler_saw(registry, site, mq):
    worker, seen = Worker("a", hooks=[Metrics(registry)]), []

    @worker.on("order")
    async def handle(message):
        await asyncio.sleep(0.05)
        seen.append(message)

    receipt = await mq.publish("order", 1)
    a_minute_on = receipt.due_at + timedelta(minutes=1)
    await site.run(worker, clock=lambda: round(a_minute_on.timestamp() * 1000) * 1_000_000)
    await eventually(lambda: seen)
    assert registry.get_sample_value("mqdelay_lateness_seconds_sum", INBOX) == 60
    assert registry.get_sample_value("mqdelay_run_duration_seconds_sum", INBOX) >= 0.049


@pytest.mark.targets("rabbitmq-4.3")
async def test_a_failed_publish_is_counted_as_what_it_was(registry, site):
    proxy = site.enter_context(Proxy(site.url))
    proxy.refuse()
    mq = Client(proxy.url, timeout="200ms", hooks=[Metrics(registry)])
    site.push_async_callback(mq.close)
    with pytest.raises(NotSent):
        await mq.publish("order", 1)
    assert (
        registry.get_sample_value("mqdelay_publishes_total", {"topic": "order", "outcome": "not_sent"}) == 1
    )


async def test_an_expired_message_is_counted(registry):
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    async with VirtualClient(worker, hooks=[Metrics(registry)]) as mq:
        await mq.publish("order", 1, at=mq.now - timedelta(hours=3), expires="1h")
        await mq.advance("0s")
    assert registry.get_sample_value("mqdelay_runs_total", {**INBOX, "outcome": "expired"}) == 1
