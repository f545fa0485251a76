"""The operator's API, on every backend."""

import asyncio
from datetime import UTC, datetime

import pytest

from mqdelay import BlockingClient, ConfigurationError, InvalidArgument, Unsupported
from mqdelay.admin import BlockingAdmin, Tally
from tests.servers.operations.helpers import at_level, counting, kill, reject
from tests.support import Recorder, declare, eventually, wait_for_dead


def counts(stats):
    return [(group.group, group.topic, group.ready, group.dead) for group in stats.groups]


@counting
async def test_stats_count_each_state_and_disturb_nothing(target, mq, admin):
    await kill(mq, [1, 2])
    await mq.publish("order", "ready")
    await mq.publish("other", "parked")
    for delay in ["30m", "30m", "2d"]:
        await mq.publish("order", "waiting", delay=delay)

    async def settled():
        stats = await admin.stats()
        return stats if (stats.parked, counts(stats)) == (1, [("a", "order", 1, 2)]) else None

    stats = await eventually(settled)
    assert stats.waiting == 3 or (target.name == "plugin" and stats.waiting in (None, 0))
    if stats.waiting_by_time_left:
        assert list(stats.waiting_by_time_left.values()) == [0, 0, 2, 0, 1, 0]
    assert counts(await admin.stats("a", "order")) == [("a", "order", 1, 2)]
    assert counts(await admin.stats("b")) == []


@pytest.mark.targets(where=lambda target: target.name == "rocketmq")
async def test_what_cannot_be_counted_is_unknown(admin):
    stats = await admin.stats()
    assert (stats.waiting, stats.parked, stats.groups) == (None, None, None)
    with pytest.raises(Unsupported, match="deleteSubGroup"):
        await admin.unsubscribe("a", "order")


async def test_a_replay_starts_again_for_the_group_that_failed(site, mq, admin):
    other = await site.record("b")
    [id] = await kill(mq, ["x"], act=lambda message: 1 / 0, retry=["10ms"])
    [letter] = await admin.dead_letters("a", "order")
    assert (letter.id, letter.group, letter.topic, letter.body) == (id, "a", "order", b'"x"')
    assert (letter.attempts, letter.error) == (2, "ZeroDivisionError: division by zero")

    fixed, before = await site.record("a"), datetime.now(UTC).replace(microsecond=0)
    assert await admin.replay(fixed.worker) == Tally(1)
    await fixed.wait_for(1)
    assert [(message.id, message.attempt) for message in fixed.messages] == [(id, 1)]
    assert fixed.messages[0].due_at >= before
    assert await admin.dead_letters("a", "order") == []
    await other.wait_for(1)
    assert await other.up_to_now(mq) == ["x"]


async def test_letters_are_chosen_by_id_and_limit_and_a_dry_run_changes_nothing(mq, admin):
    await kill(mq, range(5))
    ids = [letter.id for letter in await admin.dead_letters("a", "order")]
    assert await admin.replay("a", "order", dry_run=True) == Tally(5)
    assert await admin.drop("a", "order", limit=3, dry_run=True) == Tally(3)
    assert await admin.drop("a", "order", id=[]) == Tally(0)
    assert await admin.drop("a", "order", id=ids[2]) == Tally(1)

    left = [letter.id for letter in await admin.dead_letters("a", "order")]
    assert sorted(left) == sorted(set(ids) - {ids[2]})
    assert await admin.drop("a", "order", limit=3) == Tally(3)
    assert len(await admin.dead_letters("a", "order")) == 1


@counting
async def test_letters_are_chosen_by_key(mq, admin):
    async with Recorder(act=reject).worker.running(mq):
        receipts = [await mq.publish("order", 1, key=key) for key in ["7", "77", "8", None]]
        await wait_for_dead(mq, 4)

    async def keys(**choice):
        return {letter.key for letter in await admin.dead_letters("a", **choice)}

    assert await keys(key=7) == {"7"}
    assert await keys(key="77", limit=1) == {"77"}
    assert await keys(key=["7", 8, "9"]) == {"7", "8"}
    assert await keys(key="8", id=receipts[0].id) == await keys(key=[]) == set()
    assert await admin.replay("a", key="7") == await admin.drop("a", key=8) == Tally(1)
    assert await keys() == {"77", None}
    with pytest.raises(InvalidArgument, match="key must be"):
        await admin.drop("a", key=b"77")


async def test_a_letter_whose_key_was_withdrawn_is_marked_and_left(site, mq, admin):
    async with Recorder(act=reject).worker.running(mq):
        for key in ["kept", "cancelled", "replaced"]:
            await mq.publish("order", key, key=key)
        await wait_for_dead(mq, 3)
    await mq.cancel("order", key="cancelled")
    await mq.publish("order", "later", key="replaced", delay="1h")

    assert await admin.replay("a", "order", dry_run=True) == Tally(1, withdrawn=2)
    assert await admin.replay("a", "order") == Tally(1, withdrawn=2)
    left = await admin.dead_letters("a", "order")
    assert {letter.key: letter.withdrawn for letter in left} == {"cancelled": True, "replaced": True}
    assert await admin.drop("a", "order", where=lambda letter: letter.withdrawn) == Tally(2)
    fixed = await site.record()
    await fixed.wait_for(1)
    assert await fixed.up_to_now(mq) == ["kept"]


async def test_an_interrupted_replay_loses_nothing(site, mq, admin):
    ids = await kill(mq, range(10))
    replaying = asyncio.ensure_future(admin.replay("a", "order", progress=lambda _: replaying.cancel()))
    await asyncio.wait([replaying])
    assert replaying.cancelled()

    await admin.replay("a", "order")
    fixed = await site.record()
    await eventually(lambda: {message.id for message in fixed.messages} == set(ids))


async def test_a_replay_ends_though_the_handler_still_fails(site, mq, admin):
    await kill(mq, range(3))
    await site.record(act=reject)
    assert await admin.replay("a", "order") == Tally(3)


@counting
async def test_a_misspelt_name_is_an_error_rather_than_no_dead_letters(mq, admin):
    await kill(mq, [1])
    assert [letter.group for letter in await admin.dead_letters(topic="order")] == ["a"]
    for group, topic in [("b", None), ("a", "odrer"), (None, "odrer")]:
        with pytest.raises(InvalidArgument, match="subscribed to"):
            await admin.dead_letters(group, topic)
    with pytest.raises(InvalidArgument, match="limit"):
        await admin.drop(limit=0)


@counting
async def test_unsubscribing_retires_one_group_and_leaves_the_rest(site, mq, admin):
    other = await site.record("b")
    await kill(mq, ["dead"])
    await declare(mq, "a", "other")

    [had] = await admin.unsubscribe("a", "order", dry_run=True)
    assert (had.topic, had.dead) == ("order", 1)
    assert [had.topic for had in await admin.unsubscribe("a")] == ["order", "other"]
    await other.wait_for(1)
    assert await other.up_to_now(mq) == ["dead"]
    stats = await admin.stats()
    assert ([group.group for group in stats.groups], stats.parked) == (["b"], 0)

    again = await site.record("a")
    assert await again.up_to_now(mq) == []
    assert await admin.dead_letters("a") == []


@counting
async def test_a_group_that_is_seen_running_is_not_unsubscribed(site, admin):
    await site.record()
    [group] = (await admin.stats()).groups
    if group.consumers is None:
        assert len(await admin.unsubscribe("a", dry_run=True)) == 1
    else:
        with pytest.raises(ConfigurationError, match="stop its workers"):
            await admin.unsubscribe("a")


async def test_two_doctors_at_once_find_no_fault_and_leave_nothing(target, site, admin, admin_at, url):
    seen = await site.record()
    for findings in await asyncio.gather(admin.doctor(), admin_at(url).doctor()):
        assert at_level(findings, "fault") == []
        assert all(finding.fix for finding in findings if finding.level == "warning")
        assert ("No canary" if target.name == "rocketmq" else "arrived after") in findings[-1].text
    if target.name != "rocketmq":
        stats = await admin.stats()
        assert (stats.waiting or 0, stats.parked, counts(stats)) == (0, 0, [("a", "order", 0, 0)])
    assert seen.messages == []


@counting
async def test_the_doctor_finds_a_backlog_dead_letters_and_a_missing_subscription(mq, admin):
    await kill(mq, [1])
    await mq.publish("order", 2)

    async def is_unattended():
        [group] = (await admin.stats()).groups
        return group.ready and group.consumers == 0

    await eventually(is_unattended)
    assert at_level(await admin.doctor("mistyped"), "fault") == [
        "Group mistyped is not subscribed to any topic"
    ]
    findings = await admin.doctor(Recorder("a", ["order", "other"]).worker)
    [backlog] = [
        finding for finding in findings if "order has 1 " in finding.text and "dead" not in finding.text
    ]
    assert backlog.level == "fault"
    assert "mqdelay unsubscribe a order" in backlog.fix
    assert "Group a is not subscribed to other" in at_level(findings, "fault")
    assert "Group a on order has 1 dead letter" in at_level(findings, "warning")


@pytest.mark.targets("memory", "rabbitmq-4.3")
async def test_plain_code_has_the_same_tools(mq, url):
    await kill(mq, [1, 2])

    def tidy_up():
        with BlockingClient(url) as blocking:
            admin = BlockingAdmin(blocking)
            return admin.drop("a", limit=1), len(admin.dead_letters()), admin.stats().groups[0].dead

    assert await asyncio.to_thread(tidy_up) == (Tally(1), 1, 1)
