"""What is particular to look-ups and postponements in a key stream."""

import asyncio
import json
import time
from datetime import timedelta

import aio_pika
import pytest

from mqdelay import Client, ConfigurationError, Outgoing, Unavailable, Unsupported
from mqdelay._model.limits import DAY_MS
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.keys.reader import KeyReader
from tests.servers.operations.helpers import add_user, managed, objects
from tests.servers.rabbitmq.support import outsider
from tests.support import eventually, insist
from tests.targets import with_options

pytestmark = pytest.mark.targets("rabbitmq-4.3")


async def test_looking_creates_nothing(site, server):
    before, mq = objects(server, site), Client(managed(site.url, server))
    site.push_async_callback(mq.close)
    assert set(await asyncio.gather(*(mq.get("order", key=key) for key in range(3000)))) == {None}
    assert await mq.reschedule("order", key=7, delay="1h") is None
    assert await Admin(mq).waiting("order") == await Admin(mq).waiting() == []
    assert objects(server, site) == before


async def test_topics_come_from_the_management_api_and_progress_counts_the_records(site, mq, server):
    await mq.publish_many(Outgoing(topic, "secret", key=7, delay="1h") for topic in ("order", "other"))
    with pytest.raises(Unsupported, match="Name the topic"):
        await Admin(mq).waiting()
    read = []
    found = await Admin(await site.client(managed(site.url, server))).waiting(progress=read.append)
    assert sorted((pending.topic, pending.body) for pending in found) == [("order", None), ("other", None)]
    assert sum(read) == 2 * len(["begin", "commit"])


async def test_a_look_up_in_the_wrong_key_store_fails(site, mq):
    await mq.publish("order", 1, key=7, delay="1h")
    dissenter = await site.client(with_options(site.url, keys=f"sqlite:///{site.folder}/keys.db"))
    with pytest.raises(ConfigurationError, match=r"same \?keys="):
        await dissenter.get("order", key=7)


async def test_a_user_who_may_not_read_the_stream_is_told_so(site, mq, server):
    await mq.publish("order", 1, key=7, delay="1h")
    writer = await site.client(add_user(server, site, configure="^$", read="^$"))
    with pytest.raises(ConfigurationError, match=r"mqdelay\.keys\.order"):
        await writer.get("order", key=7)


async def test_a_first_read_that_outlasts_the_deadline_goes_on(site, mq, monkeypatch):
    receipt = await mq.publish("order", 1, key=7, delay="1h")
    impatient = await site.client(timeout="1s")
    reach, is_long = KeyReader._reach, True

    async def read_on_and_on(reader, goal):
        await reach(reader, goal)
        await eventually(lambda: not is_long)

    monkeypatch.setattr(KeyReader, "_reach", read_on_and_on)

    async def names_the_way_out():
        with pytest.raises(Unavailable) as raised:
            await impatient.get("order", key=7)
        return "still reading" in str(raised.value)

    await eventually(names_the_way_out)
    is_long = False
    assert (await insist(lambda: impatient.get("order", key=7))).id == receipt.id


async def test_malformed_records_are_skipped(site, mq):
    receipt = await mq.publish("order", 1, key=7, delay="1h")
    records = [
        [kind, "7", text] for kind in ("describe", "offer", "postpone", "move") for text in ("", "a b")
    ]
    async with outsider(site) as channel:
        exchange = await channel.get_exchange("mqdelay.keys")
        await exchange.publish(aio_pika.Message(json.dumps(records).encode()), "order")
    assert (await mq.get("order", key=7)).due_at == receipt.due_at


async def test_the_limit_of_a_postponement_counts_from_the_publish(site, mq):
    long_ago = await site.client(clock=lambda: time.time_ns() - 300 * DAY_MS * 10**6)
    await long_ago.publish("order", 1, key=7, delay="301d")
    with pytest.raises(Unsupported, match="366 days after its publish"):
        await mq.reschedule("order", key=7, delay="67d")
    assert await mq.reschedule("order", key=7, delay="65d")


async def test_a_postponement_that_lands_late_gives_no_receipt_then_or_on_a_second_try(site, monkeypatch):
    stopped_at = [time.time_ns()]
    mq = await site.client(clock=lambda: stopped_at[0] if stopped_at else time.time_ns())
    ledger = mq._session.backend.ledger
    write = ledger.write

    async def land_late(topic, record):
        if record.kind == "postpone":
            await seen.wait_for(1)
            stopped_at.clear()
        return await write(topic, record)

    monkeypatch.setattr(ledger, "write", land_late)
    seen = await site.record()
    receipt = await mq.publish("order", 1, key=7, delay="100ms")
    later = receipt.due_at + timedelta(hours=1)
    with pytest.raises(Unavailable, match="fell due while it was being postponed"):
        await mq.reschedule("order", key=7, at=later)
    assert await asyncio.gather(mq.reschedule("order", key=7, at=later), mq.get("order", key=7)) == [
        None,
        None,
    ]
