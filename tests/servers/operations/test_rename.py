"""Moving a group's messages to its new name."""

import asyncio
from datetime import UTC, datetime

import pika
import pytest

from harness import RabbitMQ
from mqdelay import ConfigurationError, InvalidArgument, MqdelayError, Outgoing, Unsupported
from tests.servers.operations.helpers import command, counting, kill, newest_rabbitmq, plain_channel
from tests.support import Recorder, declare, eventually

one_of_each = pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3")


async def leave_a_retry(mq, body, group="a", delay="2s", **options):
    failing = Recorder(group, act=lambda message: 1 / 0, retry=[delay])
    async with failing.worker.running(mq):
        await mq.publish("order", body, **options)
        await failing.wait_for(1)


async def counts(admin):
    return [(group.group, group.topic, group.ready, group.dead) for group in (await admin.stats()).groups]


async def wait_for_counts(admin, expected):
    async def reached():
        return await counts(admin) == expected

    await eventually(reached)


@counting
async def test_the_new_name_gets_everything_once_and_other_groups_nothing_more(server, site, mq, admin):
    other = await site.record("b")
    await kill(mq, ["dead"])
    [letter] = await admin.dead_letters("a")
    began = datetime.now(UTC)
    await leave_a_retry(mq, "retry")
    await mq.publish("order", "backlog", headers={"tenant": "t"})
    await other.wait_for(3)
    await mq.publish("order", "waiting", delay="1s")

    [had] = await admin.rename("a", "new")
    assert (had.group, had.topic, had.dead) == ("a", "order", 1)
    assert [(group, dead) for group, _, _, dead in await counts(admin)] == [("b", 0), ("new", 1)]
    [moved] = await admin.dead_letters("new")
    assert (moved.id, moved.error, moved.failed_at) == (letter.id, letter.error, letter.failed_at)

    renamed = await site.record("new")
    await eventually(lambda: {"backlog", "retry", "waiting"} <= set(renamed.bodies))
    bodies = await renamed.up_to_now(mq)
    # RabbitMQ cannot swap two bindings at once, so what falls due just then comes twice.
    may_repeat = {"retry", "waiting"} if isinstance(server, RabbitMQ) else set()
    assert sorted([*may_repeat, *(b for b in bodies if b not in may_repeat)]) == [
        "backlog",
        "retry",
        "waiting",
    ]
    got = {message.body: message for message in renamed.messages}
    assert got["backlog"].headers == {"tenant": "t"}
    assert got["retry"].attempt == 2 and (got["retry"].due_at - began).total_seconds() >= 2
    await other.wait_for(4)
    assert sorted(await other.up_to_now(mq)) == ["backlog", "dead", "retry", "waiting"]


@one_of_each
async def test_a_moved_retry_can_still_be_cancelled(site, mq, admin):
    await leave_a_retry(mq, "cancelled", key="7", delay="1s")
    await admin.rename("a", "new")
    await mq.cancel("order", key="7")
    assert await (await site.record("new")).up_to_now(mq, "1s") == []


@one_of_each
async def test_an_interrupted_rename_loses_nothing_and_can_be_finished(site, mq, admin):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(600))
    await declare(mq, "b")  # On a store, this gives the first group its copies.

    interruptions = 0
    while "a" in [group for group, *_ in await counts(admin)]:
        renaming = asyncio.ensure_future(admin.rename("a", "new"))
        await asyncio.wait([renaming], timeout=0.002 * 3**interruptions)
        renaming.cancel()
        [outcome] = await asyncio.gather(renaming, return_exceptions=True)
        assert isinstance(outcome, list | asyncio.CancelledError | MqdelayError)
        interruptions += 1
    renamed = await site.record("new")
    await eventually(lambda: set(renamed.bodies) == set(range(600)))


@one_of_each
async def test_a_group_is_merged_into_one_that_exists(site, mq, admin):
    await kill(mq, ["theirs"], group="new")
    await kill(mq, ["ours"])
    await admin.rename("a", "new")
    assert [group for group, *_ in await counts(admin)] == ["new"]
    assert {letter.body for letter in await admin.dead_letters("new")} == {b'"theirs"', b'"ours"'}


@pytest.mark.targets("memory")
async def test_the_topics_can_be_narrowed_and_a_dry_run_changes_nothing(mq, admin):
    for topic in ["order", "other", "third"]:
        await declare(mq, "a", topic)
    assert len(await admin.rename("a", "new", dry_run=True)) == 3
    await admin.rename("a", "new", "order")
    await admin.rename("a", Recorder("newer", ["other", "unknown"]).worker)
    assert [found[:2] for found in await counts(admin)] == [
        ("a", "third"),
        ("new", "order"),
        ("newer", "other"),
    ]


@pytest.mark.targets("memory")
async def test_a_periodic_job_stays_with_the_name_that_is_in_its_topic(mq, admin):
    worker = Recorder().worker
    worker.every("1h", name="report")(lambda message: None)
    async with worker.running(mq):
        pass
    assert [had.topic for had in await admin.rename(worker, "new")] == ["order"]
    assert [found[:2] for found in await counts(admin)] == [("a", "every.a.report"), ("new", "order")]


@pytest.mark.targets("memory")
async def test_a_mistake_is_refused(site, admin):
    await site.record()
    for old, new, advice in [("a", "a", "already"), ("a", "x y", "valid"), ("b", "a", "not subscribed")]:
        with pytest.raises(InvalidArgument, match=advice):
            await admin.rename(old, new)
    with pytest.raises(InvalidArgument, match="new name"):
        await admin.rename("a", None)
    with pytest.raises(ConfigurationError, match="stop its workers"):
        await admin.rename("a", "new")


@pytest.mark.targets("memory", "sqlite", "redis", "rabbitmq-3.10", "rabbitmq-4.3")
async def test_what_a_stopping_worker_still_holds_is_not_lost(site, mq, admin):
    stop = asyncio.Event()
    stuck = Recorder(act=lambda message: asyncio.Event().wait())

    async def run():
        async with stuck.worker.running(mq, grace="1500ms"):
            await stop.wait()

    running = asyncio.ensure_future(run())
    await mq.publish("order", "held")
    await stuck.wait_for(1)
    stop.set()
    await asyncio.sleep(0.2)
    try:
        await admin.rename("a", "new")
    except ConfigurationError:  # RabbitMQ would delete it with the queue.
        await running
        await admin.rename("a", "new")
    await running
    assert await (await site.record("new")).wait_for(1) == ["held"]


@pytest.mark.targets("rabbitmq-3.10", "rabbitmq-4.3")
async def test_a_retry_follows_its_group_through_several_names(site, mq, admin):
    await leave_a_retry(mq, "retry", delay="6s")
    for old, new in [("a", "b"), ("b", "a"), ("a", "c"), ("c", "d")]:
        await admin.rename(old, new)
    await declare(mq, "c")
    await admin.unsubscribe("c")  # This namesake has nothing to do with the retry.
    assert set(await (await site.record("d")).wait_for(1)) == {"retry"}


@newest_rabbitmq
async def test_a_name_that_is_used_again_keeps_its_own_retries(site, mq, admin):
    await declare(mq)
    await admin.rename("a", "new")
    renamed = await site.record("new")
    again = await site.record("a", act=lambda message: 1 / (message.attempt - 1), retry=["10ms"])
    await mq.publish("order", "x")
    await again.wait_for(2)
    assert await renamed.up_to_now(mq) == ["x"]


@newest_rabbitmq
async def test_unsubscribing_discards_the_retries_of_former_names(mq, admin):
    await leave_a_retry(mq, "retry")
    await admin.rename("a", "new")
    await admin.unsubscribe("new")

    async def has_left_its_rung():
        return (await admin.stats()).waiting == 0

    await eventually(has_left_its_rung)
    await asyncio.sleep(0.3)
    assert (await admin.stats()).parked == 0


@newest_rabbitmq
async def test_other_publishers_messages_move_as_they_are(site, mq, admin):
    await declare(mq)
    with plain_channel(site) as channel:
        for headers in [{}, {"mqdelay-due": "soon"}]:
            properties = pika.BasicProperties(correlation_id="c", headers=headers)
            channel.basic_publish("", "mqdelay.ready.a:order", b"1", properties)
            channel.basic_reject(channel.basic_get("mqdelay.ready.a:order")[0].delivery_tag, requeue=False)
    await wait_for_counts(admin, [("a", "order", 0, 2)])

    def essentials(letters):
        return [(letter.id, letter.error, letter.replayable, letter.properties) for letter in letters]

    before = await admin.dead_letters("a")
    await admin.rename("a", "new")
    assert essentials(await admin.dead_letters("new")) == essentials(before)


@pytest.mark.targets("rocketmq")
async def test_rocketmq_says_what_to_do_instead(admin):
    with pytest.raises(Unsupported, match="Run both groups"):
        await admin.rename("a", "b", "order")


@pytest.mark.targets("sqlite")
async def test_the_command_asks_only_before_a_merge(mq, url, admin):
    await kill(mq, [1])
    assert "would move to group new" in (await command(url, "rename", "a", "new", "--dry-run")).stdout
    assert "Group a on order is now new" in (await command(url, "rename", "a", "new")).stdout
    await declare(mq, "b")
    unasked = await command(url, "rename", "new", "b")
    assert unasked.returncode == 2 and "already subscribed to order" in unasked.stdout
    assert (await command(url, "rename", "new", "b", "--yes")).returncode == 0
    assert await counts(admin) == [("b", "order", 0, 1)]
