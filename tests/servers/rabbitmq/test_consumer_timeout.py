"""Handlers, and key streams, on a broker that takes back what stays unacked for a few seconds."""

import asyncio
from contextlib import contextmanager

import pytest

from mqdelay import Outgoing
from tests.servers.rabbitmq.support import wait_for_depth
from tests.support import eventually
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.targets(*LADDERS)


@contextmanager
def short_consumer_timeout(server):
    """Channels read these settings as they open."""
    setting = "application:set_env([{{rabbit, [{{consumer_timeout, {}}}, {{channel_tick_interval, {}}}]}}])."
    server.ctl("eval", setting.format(4000, 500))
    try:
        yield
    finally:
        server.ctl("eval", setting.format(1_800_000, 60_000))


async def test_a_long_handler_runs_once_among_quick_ones(site, mq, server, caplog):
    finished = []

    async def act(message):
        if message.body == "long":
            await asyncio.sleep(7)
        finished.append(message.body)

    with short_consumer_timeout(server):
        workers = [await site.record(act=act) for _ in range(2)]
        await mq.publish("order", "long", key="7")
        await mq.publish_many(Outgoing("order", n, delay=f"{n}s") for n in range(1, 6))
        await eventually(lambda: "long" in finished)
    assert sorted((body for seen in workers for body in seen.bodies), key=str) == [1, 2, 3, 4, 5, "long"]
    assert "Cannot read" not in caplog.text and "PRECONDITION_FAILED" not in caplog.text
    assert "acknowledgement on channel" not in server.logs()


async def test_what_is_held_for_long_comes_back_if_its_worker_dies(site, mq):
    worker = site.process("run", "tests.apps.journal:worker")
    await mq.publish_many([Outgoing("order", {"sleep": 600}), Outgoing("order", {"sleep": 3})])
    await eventually(lambda: site.journal("end"))
    await asyncio.sleep(0.5)
    worker.kill()
    await wait_for_depth(site, "mqdelay.ready.a:order", 1)
    assert await (await site.record()).wait_for(1) == [{"sleep": 600}]
