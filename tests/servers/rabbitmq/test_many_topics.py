"""A worker with enough topics to declare, subscribe to and sweep several at once."""

import asyncio
from contextlib import aclosing

import pytest

from mqdelay import ConfigurationError, Outgoing, Reject
from mqdelay._client.client import session_of
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.recovery import sweeper
from tests.servers.rabbitmq.support import outsider
from tests.support import Recorder, eventually, wait_for_dead
from tests.targets.rabbitmq import LADDERS

TOPICS = [f"t{n}" for n in range(12)]


@pytest.mark.targets(*LADDERS)
async def test_each_topic_gets_what_was_parked_and_what_lost_its_binding(site, mq, monkeypatch):
    monkeypatch.setattr(sweeper, "_LOOK_EVERY_SECONDS", 0.3)
    monkeypatch.setattr(sweeper, "_QUEUES_IN_A_LOOK", 4)
    await mq.publish_many(Outgoing(topic, topic) for topic in TOPICS)
    seen = await site.record("a", TOPICS)
    assert sorted(await seen.wait_for(12)) == sorted(TOPICS)

    await asyncio.sleep(1.5)  # The first looks take in every queue, and later ones go by turns.
    async with outsider(site) as channel:
        await (await channel.get_queue("mqdelay.ready.a:t7")).unbind("mqdelay.topics", "t7")
    await mq.publish("t7", "unclaimed")
    assert (await seen.wait_for(13))[-1] == "unclaimed"


@pytest.mark.targets("rabbitmq-4.3")
async def test_letters_among_empty_topics_are_found_though_another_reader_is_holding_them(site, mq):
    def reject(_):
        raise Reject("no stock")

    seen = await site.record("a", TOPICS, act=reject)
    await mq.publish_many(Outgoing(topic, 1) for topic in ("t3", "t10"))
    for topic in ("t3", "t10"):
        await wait_for_dead(mq, 1, topic=topic)

    other = session_of(await site.client()).use().admin
    async with aclosing(other.dead_letters(Inbox("a", "t10"))) as pages:
        await anext(pages)
        listing = asyncio.create_task(Admin(mq).dead_letters(seen.worker))
        await asyncio.wait([listing], timeout=0.5)
    assert [letter.topic for letter in await listing] == ["t3", "t10"]


@pytest.mark.targets("rabbitmq-4.3")
async def test_losses_that_park_nothing_are_mended_too(site, server, monkeypatch):
    monkeypatch.setattr(sweeper, "_LOOK_EVERY_SECONDS", 0.2)
    monkeypatch.setattr(sweeper, "_REDECLARE_EVERY_SECONDS", 0.2)
    await site.record("a", TOPICS[:8])

    def bindings():
        listed = server.api("GET", f"bindings/{site.url.rpartition('/')[2]}")
        return sorted((one["source"], one["destination"]) for one in listed if "scratch" not in str(one))

    whole = bindings()
    async with outsider(site) as channel:
        await (await channel.get_queue("mqdelay.ready.a:t3")).unbind("mqdelay.topics", "t3")
        await eventually(lambda: bindings() == whole)
        for queue in ["dead.a:t5", "unclaimed.t6"]:
            await channel.queue_delete(f"mqdelay.{queue}")
            await eventually(lambda: bindings() == whole)


@pytest.mark.targets("rabbitmq-4.3")
async def test_one_topic_that_cannot_be_declared_stops_the_start_with_its_own_error(site, mq):
    async with outsider(site) as channel:
        await channel.declare_queue("mqdelay.dead.a:t1", durable=True)
    with pytest.raises(ConfigurationError, match=r"mqdelay\.dead\.a:t1"):
        async with Recorder("a", TOPICS).worker.running(mq):
            pytest.fail("it started")
