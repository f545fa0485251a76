"""What is particular to keys on a broker: streams, `?keys=`, and the ways in which they can fail."""

import asyncio
import time

import pytest

from harness import Proxy, Redis
from mqdelay import ConfigurationError, Outgoing, Unsupported
from mqdelay._contract.ledger import Record
from mqdelay._model.limits import DAY_MS
from tests.servers.rabbitmq.support import depth, outsider
from tests.support import Recorder, dead_letters, declare, eventually, wait_for_dead
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.targets(*LADDERS)
on_one_broker = pytest.mark.targets("rabbitmq-4.3")


def days_ahead(days):
    return lambda: time.time_ns() + days * DAY_MS * 10**6


async def test_messages_with_no_key_pay_nothing(site, mq):
    seen = await site.record()
    await mq.publish("order", 1)
    await seen.wait_for(1)
    assert await depth(site, "mqdelay.keys.order") is None


async def test_a_worker_reads_further_back_for_an_older_message(site, mq):
    go = asyncio.Event()
    seen = await site.record(act=lambda message: go.wait(), concurrency=1)
    await mq.publish("order", "recent", key="recent")
    await seen.wait_for(1)
    long_ago = await site.client(clock=days_ahead(-30))
    await long_ago.publish("order", "old and cancelled", key="cancelled")
    await mq.cancel("order", key="cancelled")
    await long_ago.publish("order", "old", key="old")
    go.set()
    await seen.wait_for(2)
    assert await seen.up_to_now(mq) == ["recent", "old"]


@on_one_broker
async def test_reading_further_back_does_not_fail_a_check_in_progress(site, mq, caplog):
    await declare(mq)
    await mq.publish("order", "recent", key="recent")
    await (await site.client(clock=days_ahead(-30))).publish("order", "old", key="old")
    assert sorted(await (await site.record()).wait_for(2)) == ["old", "recent"]
    assert "cannot reach the key records" not in caplog.text


async def test_a_record_is_found_when_every_clock_is_ahead_of_the_brokers(site):
    mq = await site.client(clock=days_ahead(1))
    await mq.publish_many(Outgoing("order", key, key=key) for key in ["kept", "cancelled"])
    await mq.cancel("order", key="cancelled")
    await asyncio.sleep(1.1)  # A stream is searched to the second.

    seen = Recorder()
    await site.run(seen.worker, clock=days_ahead(1))
    await eventually(lambda: seen.bodies)
    await mq.publish("order", "last", key="last")
    await eventually(lambda: "last" in seen.bodies)
    assert seen.bodies == ["kept", "last"]


async def test_a_message_that_outlives_its_records_is_a_dead_letter(site, mq):
    await mq.publish("order", "orphan", key="7")
    async with outsider(site) as channel:
        await channel.queue_delete("mqdelay.keys.order")
    seen = await site.record()
    [letter] = await wait_for_dead(mq, 1)
    assert (letter.key, "no longer has its record" in letter.error, seen.bodies) == ("7", True, [])


async def test_a_cancel_is_not_lost_to_a_deleted_binding(site, mq):
    await mq.publish("order", "cancelled", key="7")
    async with outsider(site) as channel:
        await (await channel.get_queue("mqdelay.keys.order")).unbind("mqdelay.keys", "order")
    await mq.cancel("order", key="7")
    await mq.publish("order", "kept", key="8")
    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["kept"]


async def test_a_stream_that_falls_silent_is_read_anew(site, mq):
    seen = Recorder()
    await site.enter_async_context(seen.worker.running(mq))
    await mq.publish("order", "before", key="1")
    await seen.wait_for(1)
    # After a partition, a broker can stop delivering without a word.
    channel = mq._session.backend.ledger._stream("order", "keys")._main._channel
    await channel.call(channel.pika.basic_cancel, *channel.pika.consumer_tags)

    await mq.publish("order", "cancelled", key="2")
    await mq.cancel("order", key="2")
    await mq.publish("order", "after", key="3")
    await seen.wait_for(2)
    assert await seen.up_to_now(mq) == ["before", "after"]


async def test_a_crash_in_mid_reschedule_loses_neither_message(site, mq, monkeypatch):
    async def crash(*arguments):
        raise SystemError

    ledger = mq._session.backend.ledger
    await mq.publish_many(Outgoing("order", f"old {key}", key=key) for key in "12")
    await ledger.write("order", Record("begin", "1"))
    monkeypatch.setattr(mq._session.backend.keys, "_conclude", crash)
    with pytest.raises(SystemError):
        await mq.publish("order", "new 2", key="2")
    assert sorted(await (await site.record()).wait_for(3)) == ["new 2", "old 1", "old 2"]


@on_one_broker
async def test_what_a_broker_cannot_do_with_keys_raises(site, mq):
    with pytest.raises(Unsupported, match="366 days"):
        await mq.publish("order", 1, key="7", delay="367d")
    outside = await site.client(with_options(site.url, exchange="amq.topic"))
    with pytest.raises(Unsupported, match="do not work with"):
        await outside.publish("order", 1, key="7")
    with pytest.raises(Unsupported, match="do not work with"):
        await outside.cancel("order", key="7")


async def test_clients_that_disagree_on_the_key_store_fail_clearly(site, mq):
    elsewhere = with_options(site.url, keys=f"sqlite:///{site.folder}/keys.db")
    await mq.publish("order", 1, key="7")
    dissenter = await site.client(elsewhere)
    with pytest.raises(ConfigurationError, match=r"same \?keys="):
        await dissenter.cancel("order", key="7")
    with pytest.raises(ConfigurationError, match=r"same \?keys="):
        await dissenter.publish("order", 2, key="7")

    seen = await site.record(url=elsewhere)
    [letter] = await wait_for_dead(mq, 1)
    assert ("same ?keys=" in letter.error, seen.bodies) == (True, [])


@on_one_broker
async def test_keyed_messages_wait_while_the_records_are_out_of_reach(site, own_server, caplog):
    redis = own_server(Redis())
    proxy = site.enter_context(Proxy(redis.url))
    mq = await site.client(with_options(site.url, keys=redis.url))
    await declare(mq)
    await mq.publish_many(Outgoing("order", key, key=key) for key in ["kept", "cancelled"])
    proxy.refuse()

    seen = Recorder(retry=[])
    await site.run(seen.worker, with_options(site.url, keys=proxy.url), timeout="5s")
    await eventually(lambda: "keyed messages wait" in caplog.text)
    assert await seen.up_to_now(mq) == []
    await mq.cancel("order", key="cancelled")
    proxy.heal()
    await eventually(lambda: "kept" in seen.bodies)
    assert await seen.up_to_now(mq, "3s") == ["kept"]
    assert await dead_letters(mq) == []
