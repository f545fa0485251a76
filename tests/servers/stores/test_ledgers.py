"""The key records that `?keys=URL` gives a broker."""

import asyncio
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest

from mqdelay._contract.address import Address
from mqdelay._contract.ledger import HORIZON_MS, NEVER, Record
from mqdelay._model.clock import Clock
from mqdelay._model.limits import DAY_MS
from mqdelay.backends.registry import open_backend
from mqdelay.backends.sql.database import Statement

pytestmark = pytest.mark.targets("sqlite", "postgres", "redis")


@pytest.fixture
def new_ledger(site):
    def open_one(suffix=""):
        url = site.url.partition("&")[0] + suffix
        ledger = open_backend(Address(f"amqp://broker?keys={quote(url)}"), 10, Clock()).ledger
        site.push_async_callback(ledger.close)
        return ledger

    return open_one


async def commit(ledger, version, key="7"):
    await ledger.write("order", Record("commit", key, version, "id", 1))


async def publish(ledger, key="7"):
    version = await ledger.write("order", Record("begin", key))
    await commit(ledger, version, key)
    return version


async def current(ledger, *versions):
    return [await ledger.held_until("order", "7", version) != NEVER for version in versions]


async def test_racing_clients_agree_on_an_identity_that_is_their_namespaces_alone(new_ledger):
    identities = await asyncio.gather(*(new_ledger().identity() for _ in range(6)))
    assert len(set(identities)) == 1
    assert identities[0].isalnum()
    assert await new_ledger("x").identity() != identities[0]


async def test_a_publish_withdraws_earlier_ones_only_when_it_commits(new_ledger):
    one, other = new_ledger(), new_ledger()
    first = await publish(one)
    second, third = (
        await other.write("order", Record("begin", "7")),
        await one.write("order", Record("begin", "7")),
    )
    assert await current(one, first, second, third) == [True, True, True]
    await commit(one, third)
    await commit(other, second)
    assert await current(other, first, second, third) == [False, False, True]


async def test_a_cancel_withdraws_what_has_begun_and_nothing_later(new_ledger):
    ledger = new_ledger()
    await ledger.write("order", Record("cancel", "7"))
    begun = await ledger.write("order", Record("begin", "7"))
    await ledger.write("other", Record("cancel", "7"))
    assert await current(ledger, begun) == [True]
    await ledger.write("order", Record("cancel", "7"))
    await commit(ledger, begun)
    assert await current(ledger, begun) == [False]
    assert await current(ledger, await publish(ledger)) == [True]


async def test_concurrent_calls_keep_their_order_and_never_share_a_version(new_ledger):
    async def begin_many(ledger, keys):
        return await asyncio.gather(*(ledger.write("order", Record("begin", key)) for key in keys * 200))

    keys = ["a", "é'%s :b? @now", "c"]
    forwards, backwards = await asyncio.gather(
        begin_many(new_ledger(), keys), begin_many(new_ledger(), keys[::-1])
    )
    ours, theirs = forwards[::3], backwards[2::3]
    assert ours == sorted(ours, key=int)
    assert len({*ours, *theirs}) == 400


async def test_a_record_expires_and_its_versions_are_not_used_again(new_ledger, target):
    ledger = new_ledger()
    old = await publish(ledger)
    if target.name == "redis":
        server = ledger._store._server
        key = f"{server.prefix}key:order 7"
        assert HORIZON_MS - 60_000 < await server.call("PTTL", key) <= HORIZON_MS
        await server.call("PEXPIRE", key, 0)
    else:
        database = ledger._store._db
        age = f"UPDATE {database.keys} SET expires_ms = expires_ms - {HORIZON_MS + 1}"
        await database.run([Statement(age)], "write")
    await publish(ledger, "another")
    assert await ledger.held_until("order", "7", old) is None

    await asyncio.sleep(0.01)
    new = await ledger.write("order", Record("begin", "7"))
    assert await ledger.held_until("order", "7", old) is None
    await commit(ledger, new)
    assert await current(ledger, old, new) == [False, True]


async def test_a_ticks_state_lasts_only_a_day_past_its_time(new_ledger, target):
    ledger, tick = new_ledger(), f"{datetime.now(UTC) + timedelta(days=2):%Y-%m-%dT%H:%M:%SZ}"
    await ledger.write("every.a.job", Record("begin", tick))
    if target.name == "redis":
        server = ledger._store._server
        life_ms = await server.call("PTTL", f"{server.prefix}key:every.a.job {tick}")
    else:
        [(life_ms,)] = await ledger._store._db.read(f"SELECT expires_ms - @now FROM {ledger._store._db.keys}")
    assert 3 * DAY_MS - 60_000 < life_ms < 3 * DAY_MS + 60_000


async def test_a_cancel_by_prefix_that_the_store_has_lost_withdraws_nothing_later(new_ledger, target):
    """It goes after 400 days, or with a restore from a backup. A new client then never hears of it."""
    worker = new_ledger()
    await worker.write("order", Record("cancel-prefix", "7"))
    await worker.write("order", Record("cancel", "7"))
    if target.name == "redis":
        await worker._store._server.call("DEL", worker._store._prefixes)
    else:
        await worker._store._db.run([Statement(f"DELETE FROM {worker._store._db.prefixes}")], "write")
    version = await publish(new_ledger())
    assert await current(worker, version) == [True]
    await new_ledger().write("order", Record("cancel-prefix", "7"))
    assert await current(worker, version) == [False]


@pytest.mark.targets("sqlite", "postgres")
async def test_a_key_that_had_no_message_at_the_upgrade_is_listed_once_it_has_one(new_ledger):
    ledger = new_ledger()
    await publish(ledger)
    await ledger._store._db.run([Statement(f"UPDATE {ledger._store._db.keys} SET topic = ''")], "write")
    await publish(ledger)
    assert [entry.key for entry in await ledger.entries("order", (0, ""), 1, 9)] == ["7"]
