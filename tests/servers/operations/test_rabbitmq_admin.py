"""Counting, dead letters and unsubscribing, where RabbitMQ makes them hard."""

import asyncio
import json

import pika
import pytest

from mqdelay import Outgoing, PublishError, Retry, Unavailable, Unsupported
from mqdelay.admin import Tally
from tests.servers.operations.helpers import (
    add_user,
    at_level,
    bury,
    command,
    kill,
    ladders,
    newest_rabbitmq,
    plain_channel,
    reject,
    vhost,
)
from tests.support import Recorder, declare, eventually


@ladders
async def test_looking_creates_nothing(site, server, admin, admin_at):
    for looker in [admin, admin_at(site.url)]:
        stats = await looker.stats("a", "order")
        assert (stats.waiting, stats.groups) == (0, [])
    assert await admin.dead_letters() == []
    assert server.api("GET", f"queues/{vhost(site)}") == []
    assert not [e for e in server.api("GET", f"exchanges/{vhost(site)}") if "mqdelay" in e["name"]]


@ladders
async def test_without_the_management_api_names_are_enough(site, mq, admin_at):
    admin, worker = admin_at(site.url), Recorder().worker
    await kill(mq, [1])
    await mq.publish_many([Outgoing("order", 2, delay="30m")] * 2)

    stats = await admin.stats()
    assert (stats.waiting, sum(stats.waiting_by_rung.values())) == (2, 2)
    assert (stats.groups, stats.parked, stats.waiting_by_time_left) == (None, None, None)
    assert "?management=" in stats.note
    with pytest.raises(Unsupported, match="app:worker"):
        await admin.dead_letters("a")
    assert [group.dead for group in (await admin.stats(worker)).groups] == [1]
    assert len(await admin.dead_letters(worker)) == 1
    assert len(await admin.unsubscribe(worker)) == 1
    assert (await admin.stats(worker)).groups == []


async def listed(admin, limit=None):
    return [letter.id for letter in await admin.dead_letters(limit=limit)]


@ladders
async def test_thousands_keep_their_order_and_are_all_there_straight_after_a_listing(site, mq, admin):
    ids = await bury(site, mq, 2500)

    for limit in [5, None, 5, 300, None]:
        assert await listed(admin, limit) == ids[:limit]
    assert await admin.drop(id=ids[:2200:2]) == Tally(1100)
    assert await admin.replay(limit=100) == Tally(100)
    assert await listed(admin) == ids[201:2200:2] + ids[2200:]
    assert await admin.drop() == Tally(1300)
    assert [(group.ready, group.dead) for group in (await admin.stats()).groups] == [(100, 0)]


@ladders
async def test_letters_keep_their_order_on_a_slow_disk(site, server, mq, admin):
    ids = await bury(site, mq, 1400)
    with server.slow_disk():
        assert await admin.drop(id=ids[1300::2]) == Tally(50)
    assert await listed(admin) == ids[:1300] + ids[1301::2]


@ladders
async def test_a_busy_queue_is_not_taken_for_empty(site, server, mq, admin):
    ids = await bury(site, mq, 3)
    with server.busy_queue(vhost(site), "mqdelay.dead.a:order"):
        for _ in range(3):
            assert [group.dead for group in (await admin.stats("a", "order")).groups] == [3]
        assert await listed(admin) == ids


@newest_rabbitmq
async def test_a_queue_that_stays_busy_is_unknown_and_is_not_deleted(site, server, url, admin_at):
    await site.record()
    admin = admin_at(url, timeout="5s")
    with server.frozen_queue(vhost(site), "mqdelay.ready.a:order"):
        [group] = (await admin.stats("a", "order")).groups
        assert (group.ready, group.consumers) == (None, None)
        with pytest.raises(Unavailable, match="may still be consuming"):
            await admin.unsubscribe("a", "order")


@newest_rabbitmq
async def test_a_dead_queue_with_no_leader_is_not_taken_for_empty(site, server, mq, admin):
    await bury(site, mq, 1)
    with server.leaderless_queue(vhost(site), "mqdelay.dead.a:order"), pytest.raises(Unavailable):
        await listed(admin)


@ladders
async def test_a_queue_with_no_leader_is_unknown_with_or_without_the_api(site, server, mq, admin, admin_at):
    await bury(site, mq, 1)
    await mq.publish("order", 1, delay="1h")
    with (
        server.leaderless_queue(vhost(site), "mqdelay.dead.a:order"),
        server.leaderless_queue(vhost(site), "mqdelay.wait.1h"),
    ):
        for looker in [admin, admin_at(site.url)]:
            stats = await looker.stats("a", "order")
            assert (stats.waiting, stats.groups[0].ready, stats.groups[0].dead) == (None, 0, None)
        unknowns = "\n".join(at_level(await looker.doctor("a", "order"), "unknown"))
        assert "its dead letters could not be counted" in unknowns and "counted: waiting" in unknowns
        with pytest.raises(PublishError, match=r"mqdelay\.wait\.1h has no leader"):
            await (await site.client(timeout="3s")).publish("order", 1, delay="1h")


@newest_rabbitmq
async def test_a_zero_that_the_user_may_not_check_is_unknown(site, server, mq, admin_at):
    await declare(mq)
    [group] = (await admin_at(add_user(server, site, read="^$")).stats("a", "order")).groups
    assert (group.ready, group.dead) == (None, None)


# Later versions list a queue as down only when its nodes are.
@pytest.mark.targets("rabbitmq-3.10")
async def test_a_queue_that_is_down_is_unknown_and_a_fault(site, server, mq, admin):
    async def dead_counts_are(counts):
        return [group.dead for group in (await admin.stats()).groups] == counts

    await bury(site, mq, 1)
    with server.leaderless_queue(vhost(site), "mqdelay.dead.a:order"):
        await eventually(lambda: dead_counts_are([None]))
        faults = at_level(await admin.doctor(), "fault")
    assert any("no leader" in fault and fault.endswith(": mqdelay.dead.a:order") for fault in faults)
    await eventually(lambda: dead_counts_are([1]))


@ladders
async def test_an_unreadable_letter_is_listed_kept_whole_by_a_replay_and_dropped(site, admin):
    await site.record()
    headers = {"mqdelay-due": "tomorrow", "tenant": "t"}
    with plain_channel(site) as channel:
        channel.basic_publish("mqdelay.topics", "order", b"\xff", pika.BasicProperties(headers=headers))

    [letter] = await eventually(lambda: admin.dead_letters())
    assert (letter.body, letter.headers, letter.replayable) == (b"\xff", {"tenant": "t"}, False)
    assert "mqdelay-due" in letter.error and letter.failed_at
    assert await admin.replay() == Tally(0, skipped=1)
    assert await admin.dead_letters(id=letter.id) == [letter]
    assert await admin.drop(id=letter.id) == Tally(1)
    assert await admin.dead_letters() == []


@ladders
async def test_a_letter_that_the_broker_dead_lettered_is_explained_and_replayed(site, mq, admin):
    await declare(mq)
    await mq.publish("order", 7)
    with plain_channel(site) as channel:
        channel.basic_reject(channel.basic_get("mqdelay.ready.a:order")[0].delivery_tag, requeue=False)

    [letter] = await eventually(lambda: admin.dead_letters())
    assert letter.error == "The broker dead-lettered it: rejected"
    assert await admin.replay() == Tally(1)
    assert await (await site.record()).wait_for(1) == [7]


@newest_rabbitmq
async def test_another_publishers_properties_are_shown_and_replayed(site, mq, url, admin):
    properties = pika.BasicProperties("application/json", correlation_id="c-1", reply_to="answers")
    async with Recorder(act=reject).worker.running(mq):
        with plain_channel(site) as channel:
            channel.basic_publish("mqdelay.topics", "order", b"1", properties)
        [letter] = await eventually(lambda: admin.dead_letters())
    assert letter.properties == {"correlation_id": "c-1", "reply_to": "answers"}
    [as_json] = json.loads((await command(url, "dead", "show", letter.id, "--json")).stdout)
    assert as_json["properties"] == letter.properties

    await admin.replay()
    with plain_channel(site) as channel:
        assert channel.basic_get("mqdelay.ready.a:order")[1].correlation_id == "c-1"


def retry_later(message):
    raise Retry(after="3s")


@ladders
async def test_a_retired_groups_retries_are_discarded_rather_than_parked(site, mq, admin):
    failing = Recorder(act=retry_later)
    async with failing.worker.running(mq):
        await mq.publish("order", 1)
        await failing.wait_for(1)
    await admin.unsubscribe("a")
    await mq.close()  # Its sweeper would keep a parked message on the move.

    async def nothing_waits():
        # No rung counts a message that is between two, so one look is not enough.
        for _ in range(8):
            if (await admin.stats()).waiting:
                return False
            await asyncio.sleep(0.25)
        return True

    await asyncio.sleep(3)
    await eventually(nothing_waits)
    assert (await admin.stats()).parked == 0
    assert await (await site.record()).up_to_now(await site.client()) == []


@newest_rabbitmq
async def test_nothing_is_discarded_once_the_group_is_back(site, server, mq, admin):
    def discarded():
        bindings = server.api("GET", f"queues/{vhost(site)}/mqdelay.discard/bindings")
        return sorted(b["arguments"]["mqdelay-to"] for b in bindings if b["source"])

    await declare(mq)
    await admin.unsubscribe("a")
    assert discarded() == ["dead.a:order", "ready.a:order"]
    await site.record()
    assert discarded() == []
