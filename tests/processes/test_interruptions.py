"""Workers that die, lose their connection or block their loop while they hold messages."""

import asyncio
from collections import Counter

import pytest

from harness import Proxy
from mqdelay import Outgoing
from tests.support import dead_letters, declare, eventually, wait_for_dead
from tests.targets import on_each_version

pytestmark = pytest.mark.targets(where=lambda target: target.crosses_processes)
one_of_each_kind = pytest.mark.targets("rabbitmq-4.3", "postgres", "redis", "rocketmq")


@pytest.mark.timeout(400)
@on_each_version
async def test_a_message_that_kills_the_process_dies_alone(site, mq):
    await declare(mq, "a", "order")
    await declare(mq, "a", "other")
    good = [Outgoing("order" if n % 4 else "other", {"n": n, "sleep": 0.05}) for n in range(100)]
    await mq.publish_many([*good[:30], Outgoing("order", {"kill": True}), *good[30:]])

    workers = [site.process("run", "tests.apps.journal:worker")]

    async def supervise():
        if workers[-1].poll() is not None:
            workers.append(site.process("run", "tests.apps.journal:worker"))
        return len({entry["body"]["n"] for entry in site.journal("end")}) == 100 and await dead_letters(mq)

    await eventually(supervise, 360)
    [letter] = await wait_for_dead(mq, 1)
    assert (letter.body, "worker died" in letter.error) == (b'{"kill":true}', True)
    assert await dead_letters(mq, "a", "other") == []


@pytest.mark.parametrize("kills", [2, 4])
@pytest.mark.targets("rabbitmq-4.3", "sqlite")
async def test_after_kills_healthy_messages_all_run_at_once_and_hold_no_topic_up(site, mq, kills):
    await declare(mq, "a", "order")
    await mq.publish_many(Outgoing("order", {"n": n, "sleep": 600}) for n in range(64))

    async def start_and_fill():
        worker = site.process("run", "tests.apps.journal:wide_worker")
        await eventually(lambda: sum(entry["pid"] == worker.pid for entry in site.journal("start")) == 64)
        return worker

    for _ in range(kills):
        (await start_and_fill()).kill()
    await start_and_fill()
    await mq.publish("other", {})
    await eventually(lambda: site.journal("end"))
    assert await dead_letters(mq) == []


@pytest.mark.parametrize(
    "deadly",
    [{3: {"kill": True}, 11: {"kill": True}}, {0: {"kill": True, "block": 1.5}}],
    ids=["two", "blocking"],
)
@pytest.mark.targets("rabbitmq-4.0")
@pytest.mark.timeout(400)
async def test_slow_deadly_messages_take_no_neighbour_with_them(site, mq, deadly):
    await declare(mq)
    messages = [{"n": n, "sleep": 0.3, **deadly.get(n, {})} for n in range(14)]
    await mq.publish_many(Outgoing("order", body) for body in messages)
    workers = [site.process("run", "tests.apps.journal:worker")]

    async def supervise():
        if workers[-1].poll() is not None:
            workers.append(site.process("run", "tests.apps.journal:worker"))
        ended = {entry["body"]["n"] for entry in site.journal("end")}
        return len(ended) + len(await dead_letters(mq)) >= 14

    await eventually(supervise, 360)
    assert [b'"kill":true' in letter.body for letter in await dead_letters(mq)] == [True] * len(deadly)


@pytest.mark.targets("rabbitmq-3.10", "rabbitmq-4.0", "rabbitmq-4.3", "postgres", "redis")
async def test_lost_connections_neither_repeat_nor_convict_what_is_running(site, mq):
    proxy, finish = site.enter_context(Proxy(site.url)), asyncio.Event()
    seen = await site.record(url=proxy.url, act=lambda message: finish.wait(), concurrency=10)
    await mq.publish_many(Outgoing("order", n) for n in range(15))
    await seen.wait_for(10)
    for _ in range(8):
        proxy.cut()
        await asyncio.sleep(0.2)
        await eventually(lambda: seen.worker.healthy)
        await asyncio.sleep(0.3)
    assert len(seen.bodies) == 10

    finish.set()
    await seen.wait_for(15)
    assert sorted(await seen.up_to_now(mq)) == list(range(15))
    assert await dead_letters(mq) == []


@one_of_each_kind
async def test_a_handler_that_ends_during_an_outage_does_not_run_again(site, mq):
    proxy, finish = site.enter_context(Proxy(site.url)), asyncio.Event()
    seen = await site.record(url=proxy.url, act=lambda message: finish.wait())
    await mq.publish("order", "once")
    await seen.wait_for(1)
    proxy.refuse()
    await eventually(lambda: not seen.worker.healthy)
    finish.set()
    await asyncio.sleep(0.1)
    proxy.heal()
    assert await seen.up_to_now(mq, "1s") == ["once"]


@pytest.mark.parametrize(("count", "seconds"), [(30, 0.2), (1, 5)])
@pytest.mark.targets("sqlite", "postgres", "redis")
async def test_handlers_that_block_the_loop_for_longer_than_a_lease_run_once(site, mq, count, seconds):
    await declare(mq)
    await mq.publish_many(Outgoing("order", {"n": n, "block": seconds}) for n in range(count))
    site.process("run", "tests.apps.journal:wide_worker")
    await eventually(lambda: len(site.journal("start")) == count)
    rival = await site.record()
    await eventually(lambda: len(site.journal("end")) >= count)
    assert rival.bodies == []
    assert set(Counter(entry["id"] for entry in site.journal("start")).values()) == {1}


@pytest.mark.targets("rabbitmq-4.3", "rocketmq")
async def test_a_batch_of_blocking_handlers_keeps_its_place_on_a_broker(site, mq, target):
    await declare(mq)
    count = 64 if target.name == "rocketmq" else 30  # Past the lease, or past two heartbeats.
    await mq.publish_many(Outgoing("order", {"n": n, "block": 0.2}) for n in range(count))
    url = site.url if target.name == "rocketmq" else f"{site.url}?heartbeat=1"
    site.process("run", "tests.apps.journal:wide_worker", url=url)
    await eventually(lambda: len(site.journal("start")) == count)
    rival = await site.record()
    await eventually(lambda: len(site.journal("end")) >= count)
    assert rival.bodies == []


@pytest.mark.targets("rabbitmq-3.10")
@pytest.mark.timeout(400)
async def test_once_the_culprit_is_found_its_neighbours_run_side_by_side(site, mq):
    await declare(mq)
    await mq.publish_many(Outgoing("order", {"kill": not n, "sleep": 600 if n else 2.5}) for n in range(4))
    workers = [site.process("run", "tests.apps.journal:worker")]

    async def supervise():
        if workers[-1].poll() is not None:
            workers.append(site.process("run", "tests.apps.journal:worker"))
        return await dead_letters(mq)

    assert len(await eventually(supervise, 300)) == 1
    await eventually(lambda: sum(entry["pid"] == workers[-1].pid for entry in site.journal("start")) == 3)
