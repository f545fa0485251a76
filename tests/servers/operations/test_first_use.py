"""What a new namespace gets, and what the application's log gets."""

import asyncio
import logging
import time

import pytest

from mqdelay import Client, Outgoing
from tests.servers.operations.helpers import add_user, kill, ladders, newest_rabbitmq, queue_names
from tests.support import Recorder


@newest_rabbitmq
@pytest.mark.parametrize(("delay", "key"), [("30s", "7"), ("1m", "7"), ("30s", None)])
async def test_a_first_publish_creates_only_the_rung_of_its_delay(site, server, url, delay, key):
    # The clock stands still until the client starts to connect, as it nearly does on an idle machine.
    stopped_at = [time.time_ns()]
    mq = Client(url, clock=lambda: stopped_at[0] if stopped_at else time.time_ns())
    asyncio.get_running_loop().call_later(0.005, stopped_at.clear)
    site.push_async_callback(mq.close)
    await mq.publish("order", 1, delay=delay, key=key)
    assert queue_names(server, site, "wait.") == [f"mqdelay.wait.{delay}"]


@newest_rabbitmq
async def test_an_odd_delay_is_not_chased_through_new_rungs(site, server, mq):
    await mq.publish("order", 1, delay="29.37s")
    assert len(queue_names(server, site, "wait.")) <= 4


@ladders
async def test_ordinary_work_puts_nothing_from_pika_in_the_log(site, server, url, admin, admin_at, caplog):
    async with Client(url) as mq:
        await mq.publish_many(Outgoing("order", n, key=str(n)) for n in range(1000))
        await mq.cancel("order", key="0")
        seen = Recorder()
        async with seen.worker.running(mq):  # It stops with a backlog, and deliveries on their way.
            await seen.wait_for(1)
        await kill(mq, [1], topic="other")
    async with Client(add_user(server, site, configure="^$")) as restricted:
        await restricted.publish("order", 1)
    await admin_at(site.url).stats("a", "order")
    await admin.replay()
    await admin.doctor()
    await admin.unsubscribe("a", "other")
    assert [r.getMessage() for r in caplog.records if "pika" in r.name and r.levelno >= logging.WARNING] == []
