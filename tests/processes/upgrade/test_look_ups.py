"""Keys that an earlier release stored. Those of 0.1.0 hold no id or due time."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from harness import Postgres, Redis
from mqdelay import Client, ConfigurationError, Unsupported
from mqdelay._contract.setup import Plan
from mqdelay.admin import Admin
from tests.processes.upgrade.test_upgrade import run_on
from tests.servers.stores.test_sql import administer
from tests.support import dead_letters, declare
from tests.targets import with_options

on_a_broker = pytest.mark.targets("rabbitmq-4.3")
only_the_last_release = pytest.mark.parametrize("release", ["0.2.0"], indirect=True)


def with_keys(site, store):
    return with_options(site.url, keys=quote(store))


async def use_keys_on(release, program, url):
    command = [sys.executable, Path(__file__).with_name("old_key_user.py"), program, url]
    where = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}}
    return json.loads(await asyncio.to_thread(subprocess.check_output, command, timeout=150, **where))


@pytest.fixture
def url(keys, site, shared_server):
    if keys in ("stream", "sqlite"):
        return site.url if keys == "stream" else with_keys(site, f"sqlite:///{site.folder}/k.db")
    store = shared_server(keys, Redis if keys == "redis" else Postgres)
    return with_keys(site, with_options(store.url, namespace=f"n{os.urandom(4).hex()}"))


@pytest.mark.targets("sqlite", "postgres", "redis")
async def test_a_store_finds_and_moves_what_was_stored_before(site, release):
    await run_on(release, "use_keys", site.url)
    mq = await site.client()
    pending = await mq.get("order", key="old")
    assert await Admin(mq).waiting() == [pending]
    assert (await mq.publish("order", "new", key="old", replace=False)).id == pending.id
    assert (await mq.reschedule("order", key="old", delay="0s")).id == pending.id
    assert sorted(await (await site.record()).wait_for(2)) == ["old", "old and due"]


@on_a_broker
@pytest.mark.parametrize("keys", ["stream", "sqlite", "postgres", "redis"])
async def test_a_brokers_key_records_open_whole(site, release, url):
    receipts = await use_keys_on(release, "leave_keys", url)
    mq = await site.client(url)
    assert await mq.get("order", key="cancelled") is None
    found = {p.key: [p.id, p.due_at.isoformat()] for p in await Admin(mq).waiting("order")}
    if "postponed" in receipts:
        assert found == receipts
        assert (await mq.publish("order", 2, key="offered", delay="1h", replace=False)).id == found[
            "offered"
        ][0]
        assert (await mq.reschedule("order", key="again", delay="5h")).id == found["again"][0]
    else:
        assert found == {}
        with pytest.raises(Unsupported, match=r"earlier release.*publish it again"):
            await mq.get("order", key="again")
    await mq.cancel("order", key="again")
    assert await mq.get("order", key="again") is None
    assert "again" not in [pending.key for pending in await Admin(mq).waiting("order")]

    seen = await site.record(url=url)
    await seen.wait_for(1)
    assert await seen.up_to_now(mq, "1s") == ["due"]
    assert await dead_letters(mq) == []


@on_a_broker
@only_the_last_release
async def test_an_old_stream_is_read_in_full_only_once(site, release):
    await use_keys_on(release, "leave_history", site.url)
    counts = []
    for _ in range(2):
        async with Client(site.url) as mq:
            read = []
            assert [pending.key for pending in await Admin(mq).waiting("order", progress=read.append)] == [
                "0"
            ]
            counts.append(sum(read))
    assert counts == [1500 * 3 - 1, 0]


@on_a_broker
@only_the_last_release
async def test_ticks_from_before_their_own_stream_are_found_and_cancelled(site, mq, release):
    topic, (kept, cancelled, waiting) = "every.a.job", (f"{y}-01-01T00:00:00Z" for y in (2001, 2002, 2003))
    await declare(mq, topic=topic)
    await use_keys_on(release, "leave_ticks", site.url)
    assert [await mq.get(topic, key=waiting)] == await Admin(mq).waiting(topic)
    for key in (cancelled, waiting):
        await mq.cancel(topic, key=key)
    assert (await mq.get(topic, key=waiting), await Admin(mq).waiting(topic)) == (None, [])
    seen = await site.record(topics=[topic])
    await seen.wait_for(1)
    await seen.up_to_now(mq, topic=topic)
    assert [message.key for message in seen.messages if message.key] == [kept]


@on_a_broker
@only_the_last_release
@pytest.mark.parametrize("keys", ["stream", "redis"])
async def test_an_old_worker_loses_nothing_that_is_stored_today(site, release, url, keys):
    mq = await site.client(url)
    await declare(mq)
    for body, key in [("replaced", "1"), ("kept", "1"), ("cancelled", "2")]:
        await mq.publish("order", body, key=key)
    await mq.cancel("order", key="2")
    await mq.publish("order", "last")
    handled = await use_keys_on(release, "handle_for_a_while", url)
    if keys == "redis":  # It cannot read the new state, so it leaves the messages to a new worker.
        assert handled == ["last"]
        seen = await site.record(url=url)
        await seen.wait_for(1)
        handled += await seen.up_to_now(mq, "1s")
    assert sorted(handled) == ["kept", "last"]


@on_a_broker
@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
async def test_a_sql_user_who_cannot_add_the_new_tables_is_told_the_way_out(site, release, shared_server):
    postgres = shared_server("postgres", Postgres)
    owner = with_options(postgres.url, namespace="upgraded")
    await run_on(release, "use_keys", with_keys(site, owner))
    administer(postgres, "CREATE USER upgraded PASSWORD 'p' IN ROLE pg_read_all_data, pg_write_all_data")
    mq = await site.client(with_keys(site, f"postgresql://upgraded:p@{owner.partition('@')[2]}"))
    with pytest.raises(ConfigurationError, match=r"mqdelay setup.*broker's URL.*upgraded_prefixes"):
        await mq.publish("order", 1, key="old", delay="1h")

    await (await site.client(with_keys(site, owner)))._session.backend.setup.apply(Plan())
    receipt = await mq.publish("order", 1, key="old", delay="1h")
    assert (await mq.get("order", key="old")).id == receipt.id
