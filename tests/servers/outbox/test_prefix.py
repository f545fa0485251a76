"""A cancel by prefix keeps its place among an outbox's rows."""

import asyncio

import pytest

from mqdelay import Client, InvalidArgument, Unsupported, Worker
from mqdelay.admin import Admin
from mqdelay.outbox import Outbox, Relay
from mqdelay.outbox._sources import open_source
from mqdelay.testing import VirtualClient
from tests.servers.outbox.test_rows import insert
from tests.support import Recorder, eventually


async def waiting(mq):
    return {pending.key: pending.body for pending in await Admin(mq).waiting("order", limit=None)}


async def test_after_an_outage_earlier_rows_never_run_and_later_ones_do(database, memory):
    database.create_table()
    for key in ["é_:old", "é_:kept", "éx:old"]:
        await memory.publish("order", "old", key=key, delay="1h")
    outbox = Outbox(connection := database.connect())
    for key in ["é_:", "é_:due", "é_:\U0010ffff", "É_:due", "éx:due", "é_"]:
        outbox.publish("order", key, key=key)
    outbox.publish("other", "other", key="é_:due")
    outbox.publish("order", "earlier", key="é_:kept", delay="1h")
    outbox.cancel("order", prefix="é_:")
    outbox.cancel("order", prefix="another length")
    outbox.publish("order", "later", key="é_:kept", delay="1h", replace=False)
    outbox.publish("order", "later", key="é_:", delay="1h")
    connection.commit()

    seen = Recorder(topics=["order", "other"])
    async with seen.worker.running(memory), Relay(database.url).running(memory):
        await eventually(lambda: not database.waiting())
        assert sorted(await seen.up_to_now(memory)) == ["other", "É_:due", "é_", "éx:due"]
    assert await waiting(memory) == {"é_:kept": "later", "é_:": "later", "éx:old": "old"}


async def test_it_waits_for_the_rows_that_it_covers_and_holds_up_no_others(database):
    database.create_table()
    outbox = Outbox(connection := database.connect())
    source = open_source(database.url, 10)

    async def claim():
        connection.commit()
        claims = await source.claim(100, 60_000)
        return claims, [one.row.message_key for one in claims]

    try:
        outbox.publish("order", 1, key="c:\U0010ffffz")
        outbox.publish("order", 1, key="d:1")
        (on_its_way, _), _ = await claim()
        outbox.cancel("order", prefix="c:")
        for key in ["c:2", "c:", "c", "C:2"]:
            outbox.publish("order", 1, key=key)
        assert (await claim())[1] == ["c", "C:2"]
        await source.settle([(on_its_way, None)])
        [cancel], keys = await claim()
        assert (keys, (await claim())[1]) == (["c:"], [])
        longer = await source.extend(cancel, 1000)
        assert await source.extend(cancel, 2000) is None
        await source.settle([(longer, None)])
        assert (await claim())[1] == ["c:2", "c:"]
    finally:
        await source.aclose()


async def test_a_row_with_an_empty_prefix_is_set_aside_and_cancels_nothing(database, memory):
    database.create_table()
    outbox = Outbox(connection := database.connect())
    outbox.publish("order", "earlier", key="a", delay="1h")
    connection.commit()
    insert(database, operation="cancel-prefix", message_key="")
    outbox.publish("order", "later", key="b", delay="1h")
    with pytest.raises(InvalidArgument, match="would match every key"):
        outbox.cancel("order", prefix="")
    connection.commit()
    async with Relay(database.url).running(memory):
        await eventually(lambda: database.waiting("refused") == [1])
    assert await waiting(memory) == {"a": "earlier", "b": "later"}


async def test_a_cancel_that_outlasts_its_claim_is_neither_given_up_nor_taken_over(sqlite, monkeypatch):
    calls = []

    async def slow(topic, prefix):
        calls.append(prefix)
        await asyncio.sleep(7)

    Outbox(connection := sqlite.connect()).cancel("order", prefix="c:")
    connection.commit()
    async with Client("memory://", timeout="4s") as mq:
        monkeypatch.setattr(mq._session.backend.keys, "cancel_prefix", slow)
        async with Relay(sqlite.url).running(mq), Relay(sqlite.url).running(mq):
            await eventually(lambda: not sqlite.waiting())
    assert calls == ["c:"]


@pytest.mark.parametrize("unconnected_app", ["asyncpg"], indirect=True)
@pytest.mark.xdist_group("postgres")
async def test_an_async_outbox_writes_one_too(app):
    async with app.transaction():
        await app.outbox.cancel("order", prefix="c:")
    assert app.database.waiting("operation") == ["cancel-prefix"]


def test_a_capture_applies_it_at_the_commit_or_refuses_like_its_backend(sqlite):
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    outbox = Outbox(connection := sqlite.connect())
    with VirtualClient(worker, capture=True) as mq:
        for key in ["c:1", "d:1"]:
            mq.publish("order", key, key=key, delay="1h")
        outbox.cancel("order", prefix="d:")
        connection.rollback()
        outbox.cancel("order", prefix="c:")
        outbox.publish("order", "c:2", key="c:2", delay="2h")
        connection.commit()
        assert [run.body for run in mq.advance("2h")] == ["d:1", "c:2"]
    with VirtualClient(worker, capture=True, like="rocketmq://"), pytest.raises(Unsupported):
        outbox.cancel("order", prefix="c:")
