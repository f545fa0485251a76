"""`pause` and `resume`, and how the other tools treat a pause."""

import asyncio
import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from mqdelay import InvalidArgument, Limit, Outgoing, Unavailable, Unsupported, Worker
from mqdelay._client.client import session_of
from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin, GroupPause
from mqdelay.backends.rabbitmq.controls import watch
from mqdelay.monitoring._gauges import Gauges, Sample
from mqdelay.testing import VirtualClient
from tests.servers.operations.helpers import add_user, at_level, command, newest_rabbitmq, queue_names, vhost
from tests.support import Recorder, declare, eventually

in_memory = pytest.mark.targets("memory")


@in_memory
async def test_slips_are_refused_and_store_nothing(mq, admin):
    await declare(mq)
    for call, words in [
        (admin.pause("b"), "try a on order"),
        (admin.pause("a", "odrer"), "try a on order"),
        (admin.resume("b"), "try a on order"),
        (admin.pause(None), "name the group"),
        (admin.pause("a", duration="0s"), "above zero"),
        (admin.pause("a", duration=10), "no unit"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            await call
    assert await admin.pauses() == await admin.pauses("b") == await admin.resume("a") == []


@pytest.mark.targets("memory", "rabbitmq-4.3")
async def test_resuming_one_topic_of_a_paused_group_leaves_the_others_paused(mq, admin):
    for topic in ("order", "other", "third"):
        await declare(mq, "a", topic)
    await admin.pause("a", "third")
    await admin.pause("a", duration="1h")
    assert [ended.topic for ended in await admin.resume("a", "order")] == ["order"]

    other, third = await admin.pauses()
    assert (other.topic, third) == ("other", GroupPause("a", "third", None))
    assert timedelta(minutes=59) < other.until - datetime.now(UTC) < timedelta(minutes=61)


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_paused_or_limited_backlog_is_shown_as_such(site, mq, admin):
    seen = await site.record()
    limited = await site.record("b", limit=Limit(rate="1/m"))
    await admin.pause("a")
    await eventually(lambda: seen.worker.paused)
    await mq.publish_many(Outgoing("order", n) for n in range(300))
    await limited.wait_for(1)

    stats, findings = await admin.stats(), await admin.doctor()
    assert [(one.paused, one.limited) for one in stats.groups] == [(True, False), (False, True)]
    assert stats.pauses == [GroupPause("a", None, None)]
    assert at_level(findings, "fault") == []
    assert [text for text in at_level(findings, "warning") if text.startswith("Group")] == [
        "Group a is paused until it is resumed"
    ]
    async with Gauges([seen.worker, limited.worker]) as gauges:
        assert set(gauges.read(ask_server=False)) >= {
            Sample("mqdelay_paused", 1, "a", "order"),
            Sample("mqdelay_paused", 0, "b", "order"),
            Sample("mqdelay_limited", 1, "b", "order"),
        }


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_pause_follows_a_rename_and_ends_with_its_group(site, server, mq, admin):
    for topic in ("order", "other"):
        await declare(mq, "a", topic)
    await admin.pause("a")
    await admin.pause("a", "other")
    await admin.rename("a", "b")
    assert await admin.pauses("a") == []
    assert await admin.pauses("b") == [GroupPause("b", None, None), GroupPause("b", "other", None)]

    await admin.unsubscribe("b", "other")
    assert await admin.pauses("b") == [GroupPause("b", None, None)]
    await admin.unsubscribe("b")
    assert await admin.pauses("b") == []
    assert not server or queue_names(server, site, "pauses") == queue_names(server, site, "notices") == []


@pytest.mark.targets("sqlite")
async def test_the_commands_say_what_holds(site, mq):
    for topic in ("order", "other"):
        await declare(mq, "a", topic)
    assert (await command(site.url, "pause", "a")).stdout == "Group a is paused until it is resumed\n"
    stats = json.loads((await command(site.url, "stats", "--json")).stdout)
    assert stats["pauses"] == [{"group": "a", "topic": None, "until": None, "throttled": False}]
    assert (await command(site.url, "resume", "a", "order")).stdout.splitlines() == [
        "Group a on order is resumed",
        "Group a on other is paused until it is resumed",
    ]
    await command(site.url, "pause", "a", "order", "--for", "10m")
    assert "Group a on order is paused until 20" in (await command(site.url, "stats")).stdout


async def test_a_virtual_client_refuses_pauses_and_limits_where_the_real_backend_does():
    worker = Worker("a")
    async with VirtualClient(like="rocketmq://") as mq:
        with pytest.raises(Unsupported, match=r"\?keys="):
            await Admin(mq).pause("a")
    worker.on("order", limit=Limit(rate="1/s"))(lambda message: None)
    with pytest.raises(Unsupported, match=r"\?keys="):
        async with VirtualClient(worker, like="rocketmq://"):
            pass


@newest_rabbitmq
async def test_without_the_management_api_a_typo_is_still_refused(site, admin_at):
    seen, admin = await site.record(topics=["order", "other"]), admin_at(site.url)
    with pytest.raises(InvalidArgument, match="check its spelling"):
        await admin.pause("b")
    await admin.pause("a")
    with pytest.raises(InvalidArgument, match="resume the whole group"):
        await admin.resume("a", "order")
    await admin.resume(seen.worker, "order")
    assert await admin.pauses("a") == [GroupPause("a", "other", None)]


@newest_rabbitmq
async def test_during_an_alarm_workers_start_and_a_resume_works(site, server, mq, admin, admin_at, url):
    for topic in ("order", "other"):
        await declare(mq, "a", topic)
    await admin.pause("a")
    await mq.publish_many(Outgoing("order", n) for n in range(5))
    await declare(mq, "new", "order")

    server.ctl("set_disk_free_limit", "1000000GB")
    try:
        assert "disk" in server.ctl("eval", "rabbit_alarm:get_alarms().")
        seen = await site.record(limit=Limit(rate="100/s"))
        await site.record("new")
        assert seen.worker.paused == {"order"}
        operator = admin_at(url, timeout="5s")
        with pytest.raises(Unavailable, match="Resuming the whole group stores nothing"):
            await operator.resume("a", "order")
        await operator.resume("a")
        assert sorted(await seen.wait_for(5)) == list(range(5))
    finally:
        server.ctl("set_disk_free_limit", "50MB")
    await mq.publish("order", "after")
    await seen.wait_for(6)
    assert await admin.pauses("a") == []  # What the alarm held up must not arrive now.


@newest_rabbitmq
async def test_a_worker_that_may_create_nothing(site, server, mq, admin, monkeypatch, caplog):
    monkeypatch.setattr(watch, "_SECONDS_AFTER_REFUSAL", 0.2)
    url = add_user(server, site)
    rights = {"configure": "^$", "write": r"^mqdelay\.", "read": r"^mqdelay\."}
    server.api("PUT", f"permissions/{vhost(site)}/{vhost(site)}", rights)
    await declare(mq)
    seen = await site.record(url=url)
    await mq.publish("order", 1)
    assert await seen.wait_for(1) == [1]
    assert seen.worker.healthy and "mqdelay setup" in caplog.text

    await admin.pause("a")
    await eventually(lambda: seen.worker.paused)

    inbox = Inbox("b", "other")
    await session_of(mq).use().setup.apply(Plan([inbox], limited=[inbox]))
    limited = await site.record("b", ["other"], limit=Limit(rate="100/s"), url=url)
    await mq.publish("other", 2)
    assert await limited.wait_for(1) == [2]
    await Admin(await site.client(url)).pause("b")
    await eventually(lambda: limited.worker.paused)


@newest_rabbitmq
async def test_standing_by_and_being_paused_put_nothing_in_the_brokers_log(site, server, mq, admin):
    workers = [Recorder(limit=Limit(rate="1/s")).worker for _ in range(2)]
    for worker in workers:
        await site.run(worker)
    await admin.pause("a")
    await eventually(lambda: all(worker.paused for worker in workers))

    def refusals():
        return len(re.findall(r"\[error].*mqdelay\.(?:lead|pauses|notices|controls)", server.logs()))

    before = refusals()
    await asyncio.sleep(1.5)
    assert 0 < refusals() == before  # Each queue is looked for once, before it is created.
