"""What an earlier release stored is handled whole, and its workers can run beside today's."""

import asyncio
import json
import os
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from mqdelay import Retry
from mqdelay.admin import Admin
from mqdelay.outbox import Relay
from tests.processes.upgrade import released
from tests.processes.upgrade.released import HEADERS, RAW
from tests.support import Recorder, eventually

pytestmark = pytest.mark.targets(
    where=lambda target: target.crosses_processes and target.name not in ("valkey", "redis-expiry")
)


async def run_on(release, program, url):
    command = [sys.executable, released.__file__, program, url]
    where = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}}
    return json.loads(await asyncio.to_thread(subprocess.check_output, command, timeout=150, **where))


async def test_messages_in_every_state_are_handled_whole(site, release):
    receipts = await run_on(release, "leave_data", site.url)
    mq = await site.client()
    await mq.cancel("order", key="cancelled later")
    await mq.publish("order", "newer", key="replaced later")
    letters = await Admin(mq).dead_letters("a", "order")
    assert sorted((d.key, d.id, d.error, d.headers) for d in letters) == [
        (key, receipts[key][0], "Reject: out of stock", HEADERS) for key in ("dead", "dead, then cancelled")
    ]
    await Admin(mq).replay("a", "order")

    a, b = await site.record("a", ["order", RAW]), await site.record("b")
    current = ["dead", "kept", "newer", "ready", "replacement", "retrying", "waiting"]
    await asyncio.gather(a.wait_for(len(current) + 1), b.wait_for(len(current)))
    assert sorted(await a.up_to_now(mq), key=str) == [b"\xff\nparked", *current]
    assert sorted(await b.up_to_now(mq)) == current
    for message in b.messages:
        if message.body in receipts:
            assert [message.id, message.due_at.isoformat()] == receipts[message.body]
            assert (message.headers, message.attempt) == (HEADERS, 1)
    [retry] = [message for message in a.messages if message.body == "retrying"]
    assert (retry.id, retry.headers) == (receipts["retrying"][0], HEADERS)
    assert retry.attempt > 1


@pytest.mark.names(topics=["order", "every.a.job"])
@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
@pytest.mark.targets("sqlite", "postgres", "redis", "rabbitmq-4.3", "rocketmq")
async def test_postponements_options_and_a_periodic_job_go_on(site, release):
    due_at = datetime.fromisoformat(await run_on(release, "leave_options_and_a_tick", site.url))
    await asyncio.sleep((due_at - datetime.now(UTC)).total_seconds() + 0.5)
    seen, ticks, started = Recorder(), [], datetime.now(UTC)
    seen.worker.every("2s", name="job")(lambda message: ticks.append(message.first_due_at))
    await site.run(seen.worker)
    await seen.wait_for(2)
    assert sorted(await seen.up_to_now(await site.client())) == ["first", "postponed"]
    assert [message.due_at for message in seen.messages if message.body == "postponed"] == [due_at]
    await eventually(lambda: len(ticks) >= 2)
    assert min(ticks) < started < max(ticks) and len(set(ticks)) == len(ticks)


# In SQL, where RocketMQ's keys are too, the format is newer. test_sql_tables.py sees a release refuse it.
@pytest.mark.targets(where=lambda target: target.name not in ("sqlite", "postgres", "rocketmq"))
async def test_a_released_worker_handles_what_is_stored_today(site, mq, release):
    def fail(message):
        raise Retry("2s")

    failing = Recorder(act=fail, retry=["1s"] * 5)
    async with failing.worker.running(mq):
        await mq.publish("order", "retried", headers=HEADERS)
        await failing.wait_for(1)
    for key in ("kept", "cancelled"):
        await mq.publish("order", key, key=key, delay="100ms")
    await mq.cancel("order", key="cancelled")
    await mq.publish("order", "stop", delay="5s")
    attempt = len(failing.messages) + 1
    assert await run_on(release, "handle", site.url) == [["kept", 1, {}], ["retried", attempt, HEADERS]]


@pytest.mark.targets("sqlite", "postgres")
async def test_outbox_rows_are_relayed(site, mq, release):
    database = site.url.partition("&")[0]  # Its namespace is this test's own.
    receipt = await run_on(release, "leave_outbox_rows", database)
    seen = await site.record()
    async with Relay(database).running(mq):
        await eventually(lambda: len(seen.messages) >= 2)
        assert sorted(await seen.up_to_now(mq)) == ["plain", "replacement"]
    [plain] = [message for message in seen.messages if message.body == "plain"]
    assert ([plain.id, plain.due_at.isoformat()], plain.headers) == (receipt, HEADERS)
