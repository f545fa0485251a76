"""From a commit to a handler."""

import asyncio
import random
import signal
import time
from functools import partial

import pytest

from harness import Proxy
from mqdelay import Client, ConfigurationError, NotSent, Outgoing, Refused, Topic, Unsupported
from mqdelay._client.client import session_of
from mqdelay.outbox import Outbox, Relay, _flow
from tests.servers.outbox.conftest import SERVERS
from tests.support import Site, eventually
from tests.targets import with_options
from tests.targets.memory import Memory

on_rabbitmq = pytest.mark.targets("rabbitmq-4.3")
on_postgres = pytest.mark.xdist_group("postgres")
on_servers = pytest.mark.parametrize("database", SERVERS, indirect=True)


@pytest.fixture
async def memory_site(tmp_path, no_leaked_tasks):
    """Unlike `site`, it leaves a test free to run with the database's server."""
    with Memory("memory").fresh_url(None, tmp_path, (), ()) as url:
        async with Site(url, tmp_path) as site:
            yield site


def commit(database, work):
    connection = database.connect()
    result = work(Outbox(connection))
    connection.commit()
    return result


async def start_relay(site, source_url, target_url=None, timeout="10s"):
    client, relay = Client(target_url or site.url, timeout=timeout), Relay(source_url, timeout=timeout)
    site.push_async_callback(client.close)
    await site.enter_async_context(relay.running(client))
    return relay


async def emptied(database):
    await eventually(lambda: not database.waiting())


async def test_a_message_arrives_as_it_was_written(database, memory_site):
    seen = await memory_site.record(topics=[Topic("order", bytes)])
    await start_relay(memory_site, database.url)
    body, key = bytes(range(256)), "it's 100% :key? @now é"
    headers = {"text": "é'%s", "flag": True, "large": 2**63 - 1, "ratio": 1.0}
    receipt = commit(
        database,
        lambda outbox: outbox.publish(Topic("order", bytes), body, delay="300ms", key=key, headers=headers),
    )

    await seen.wait_for(1)
    [message] = seen.messages
    assert (message.id, message.due_at, message.key, message.body) == (receipt.id, receipt.due_at, key, body)
    assert repr(message.headers) == repr(headers)
    await emptied(database)


@pytest.mark.parametrize("database", ["sqlite", SERVERS[0]], indirect=True)  # On MySQL it polls.
async def test_an_idle_relay_asks_nothing_until_a_commit_wakes_it(database, memory_site, monkeypatch):
    looks, look = [], _flow.Source.wait_ms
    monkeypatch.setattr(_flow, "_LONGEST_SLEEP_MS", 3_600_000)
    monkeypatch.setattr(_flow.Source, "wait_ms", lambda source: looks.append(1) or look(source))
    seen = await memory_site.record()
    await start_relay(memory_site, database.url)
    await eventually(lambda: looks)
    await asyncio.sleep(0.7)
    assert len(looks) <= 3

    commit(database, lambda outbox: outbox.publish("order", "now"))
    assert await seen.wait_for(1) == ["now"]


async def test_a_backlog_never_runs_what_was_cancelled_or_replaced(database, memory_site):
    def write(outbox):
        outbox.publish("order", "cancelled", key="a")
        outbox.publish("order", "replaced", key="b")
        outbox.publish("other", "same key, other topic", key="a")
        outbox.publish_many(Outgoing("order", "replaced", key="b") for _ in range(1200))
        outbox.cancel("order", key="a")
        outbox.cancel("order", key="b")
        outbox.publish("order", "last", key="b")
        outbox.cancel("order", key="already sent")

    mq = await memory_site.client()
    await mq.publish("order", "cancelled", key="already sent")
    commit(database, write)
    seen = await memory_site.record(topics=["other"])
    await start_relay(memory_site, database.url)
    await emptied(database)
    assert await seen.wait_for(1) == ["same key, other topic"]
    assert await (await memory_site.record("b")).up_to_now(mq, "1ms") == ["last"]


@pytest.mark.parametrize(("failure", "cancels"), [(NotSent, True), (Refused, False)])
async def test_a_publish_that_is_stuck_does_not_let_the_old_message_run(
    sqlite, memory_site, failure, cancels
):
    async def fail(envelope):
        raise failure(envelope.id, "its queue is full")

    stuck = await memory_site.client()
    session_of(stuck).send = fail
    mq = await memory_site.client()
    await mq.publish("order", "old", key="7")
    if cancels:
        commit(sqlite, lambda outbox: outbox.cancel("order", key="7"))
    new = commit(sqlite, lambda outbox: outbox.publish("order", "new", key="7"))
    async with Relay(sqlite.url).running(stuck):
        await eventually(lambda: sqlite.waiting() == [new.id] and all(sqlite.waiting("error")))
    assert await (await memory_site.record()).up_to_now(mq, "1ms") == []


async def test_several_relays_send_each_row_once_and_keep_each_keys_order(database, memory_site):
    sent, in_flight, overlaps = [], set(), []

    async def send_slowly(send, envelope):
        if envelope.key and envelope.key in in_flight:
            overlaps.append(envelope)
        in_flight.add(envelope.key)
        await asyncio.sleep(random.uniform(0, 0.05))
        await send(envelope)
        in_flight.discard(envelope.key)
        sent.append((envelope.key, int(envelope.body)))

    for _ in range(3):
        client = await memory_site.client()
        session_of(client).send = partial(send_slowly, session_of(client).send)
        await memory_site.enter_async_context(Relay(database.url).running(client))
    connection, keys = database.connect(), [None, *"abcdefgh"]

    def write():
        for n in range(60):
            Outbox(connection).publish_many(Outgoing("order", n, key=key) for key in keys)
            connection.commit()
            time.sleep(0.01)

    await asyncio.to_thread(write)
    await emptied(database)
    assert not overlaps
    assert sorted(n for key, n in sent if key is None) == list(range(60))
    for key in keys[1:]:
        numbers = [n for other, n in sent if other == key]
        assert numbers == sorted(set(numbers))
        assert numbers[-1] == 59


@on_postgres
@pytest.mark.parametrize("relay_is_running", [True, False])
async def test_the_transaction_that_commits_last_wins(postgres, memory_site, relay_is_running):
    commit(postgres, Outbox.create_table)
    if relay_is_running:
        await start_relay(memory_site, postgres.url)
    slow = postgres.connect()
    Outbox(slow).publish("order", "written first, committed last", key="7")
    commit(postgres, lambda outbox: outbox.cancel("order", key="7"))
    if relay_is_running:
        await emptied(postgres)
    slow.commit()

    await start_relay(memory_site, postgres.url)
    await emptied(postgres)
    assert await (await memory_site.record()).wait_for(1) == ["written first, committed last"]


async def test_large_bodies_all_arrive(database, memory_site):
    seen = await memory_site.record()
    commit(database, lambda outbox: outbox.publish_many([Outgoing("order", "x" * 1_000_000)] * 12))
    await start_relay(memory_site, database.url)
    assert await seen.wait_for(12) == ["x" * 1_000_000] * 12


async def test_a_namespace_is_an_outbox_of_its_own(database, memory_site):
    database.create_table(namespace="My-app")
    connection, seen = database.connect(), await memory_site.record()
    stays = Outbox(connection).publish("order", "default")
    Outbox(connection, namespace="My-app").publish("order", "mine")
    connection.commit()
    await start_relay(memory_site, with_options(database.url, namespace="My-app"))
    assert await seen.wait_for(1) == ["mine"]
    assert database.waiting() == [stays.id]


async def test_a_relay_on_a_mistyped_namespace_is_unhealthy(database, memory_site, monkeypatch, caplog):
    monkeypatch.setattr(_flow, "_PREPARE_EVERY", 0)
    monkeypatch.setattr(_flow, "_LONGEST_SLEEP_MS", 50)
    database.create_table()
    commit(database, lambda outbox: outbox.publish("order", 1))
    relay = await start_relay(memory_site, with_options(database.url, namespace="mqdealy"))
    assert relay.healthy
    database.admin.execute(f"UPDATE {database.table} SET written_ms = written_ms - 61000")
    await eventually(lambda: not relay.healthy)
    assert "?namespace=mqdelay" in caplog.text

    await start_relay(memory_site, database.url)
    await eventually(lambda: relay.healthy)


@pytest.mark.parametrize("end", ["publish", "gone"])
async def test_a_refused_reschedule_is_kept_only_while_its_message_waits(database, memory, monkeypatch, end):
    async def refuse(*_):
        raise Unsupported("it can only postpone")

    monkeypatch.setattr(session_of(memory), "reschedule", refuse)
    monkeypatch.setattr(_flow, "_PREPARE_EVERY", 0 if end == "gone" else 3600)
    monkeypatch.setattr(_flow, "_LONGEST_SLEEP_MS", 50)
    database.create_table()
    async with Relay(database.url).running(memory):
        for key in ("ends", "waits"):
            await memory.publish("order", 1, key=key, delay="1h")
            commit(database, lambda outbox, key=key: outbox.reschedule("order", key=key, delay="1s"))
        await eventually(lambda: database.waiting("refused") == [1, 1])
        if end == "publish":
            commit(database, lambda outbox: outbox.publish("order", 2, key="ends", delay="2h"))
        else:
            await memory.cancel("order", key="ends")
        await eventually(lambda: database.waiting("message_key") == ["waits"], 10)


async def test_a_newer_table_is_refused(database, memory_site):
    database.create_table()
    database.admin.execute(f"INSERT INTO {database.table}_info VALUES (3, 0, 0, NULL)")
    with pytest.raises(ConfigurationError, match="upgrade mqdelay"):
        await start_relay(memory_site, database.url)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("amqp://user:secret@localhost", "postgresql:// or sqlite://"),
        ("mysql://user:secret@localhost", "name one host and a database"),
        ("sqlite:///{folder}/typo.db", "there is no file"),
        ("sqlite:///{folder}/app.db?lease=1s", "no option 'lease'"),
    ],
)
async def test_a_wrong_source_is_named(memory_site, tmp_path, url, cause):
    with pytest.raises(ConfigurationError, match=cause) as failure:
        await start_relay(memory_site, url.format(folder=tmp_path))
    assert "secret" not in str(failure.value)
    assert not list(tmp_path.glob("*.db"))


@on_servers
async def test_it_rides_out_its_database(database, memory_site):
    seen, proxy = await memory_site.record(), memory_site.enter_context(Proxy(database.url))
    proxy.refuse()
    relay = await start_relay(memory_site, proxy.url, timeout="2s")
    for n in range(2):
        commit(database, lambda outbox, n=n: outbox.publish("order", n))
        await eventually(lambda: not relay.healthy)
        proxy.heal()
        await eventually(lambda n=n: n in seen.bodies and relay.healthy)
        await emptied(database)
        proxy.refuse()
    assert seen.bodies == [0, 1]


@on_rabbitmq
async def test_a_commit_while_the_broker_is_down_loses_nothing(sqlite, site):
    seen, proxy = await site.record(), site.enter_context(Proxy(site.url))
    proxy.refuse()
    relay = await start_relay(site, sqlite.url, proxy.url, timeout="1s")
    commit(sqlite, lambda outbox: outbox.publish("order", "cancelled", key="7"))
    commit(sqlite, lambda outbox: outbox.publish_many(Outgoing("order", n) for n in range(700)))
    await eventually(lambda: not relay.healthy)
    commit(sqlite, lambda outbox: outbox.cancel("order", key="7"))

    proxy.heal()
    await emptied(sqlite)
    await eventually(lambda: set(seen.bodies) == set(range(700)) and relay.healthy)


@on_rabbitmq
async def test_a_killed_relay_loses_nothing(sqlite, site):
    seen, proxy = await site.record(), site.enter_context(Proxy(site.url))
    doomed = site.process("relay", "--from", sqlite.url, "--to", proxy.url, "--timeout", "2s")
    commit(sqlite, lambda outbox: outbox.publish("order", -1))
    await seen.wait_for(1)
    await emptied(sqlite)
    proxy.stall()
    receipts = commit(sqlite, lambda outbox: outbox.publish_many(Outgoing("order", n) for n in range(100)))
    await eventually(lambda: all(sqlite.waiting("next_try_ms")))
    doomed.kill()
    proxy.cut()

    successor = site.process("relay", MQDELAY_OUTBOX_URL=sqlite.url)
    await eventually(lambda: {message.id for message in seen.messages} >= {r.id for r in receipts})
    successor.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(successor.wait) == 0
    assert sqlite.waiting() == []


@on_rabbitmq
async def test_a_row_that_cannot_go_stays_and_holds_up_nothing(sqlite, site, mq, caplog):
    await mq.publish("order", "replaced", key="far")
    held = commit(sqlite, lambda outbox: outbox.publish("order", "far", key="far", delay="500d"))
    commit(sqlite, lambda outbox: outbox.publish("order", "near", key="near"))
    relay = await start_relay(site, sqlite.url)
    await eventually(lambda: sqlite.waiting() == [held.id] and sqlite.waiting("failures") > [1])
    assert "at most 366 days" in sqlite.waiting("error")[0]
    assert caplog.text.count(f"keeps message {held.id!r}") == 1
    assert relay.healthy
    seen = await site.record()
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["near"]

    commit(sqlite, lambda outbox: outbox.publish("order", "corrected", key="far"))
    await eventually(lambda: "corrected" in seen.bodies)
    await emptied(sqlite)


@on_rabbitmq
async def test_keys_wait_for_a_target_that_has_them(sqlite, site):
    def write(outbox):
        outbox.publish("order", "keyed", key="7")
        outbox.cancel("order", key="8")
        outbox.publish("order", "plain")

    commit(sqlite, write)
    async with Client(with_options(site.url, exchange="amq.topic")) as mq, Relay(sqlite.url).running(mq):
        await eventually(lambda: [bool(error) for error in sqlite.waiting("error")] == [True, True])
    assert sqlite.waiting("message_key") == ["7", "8"]

    seen = await site.record()
    await start_relay(site, sqlite.url)
    assert await seen.wait_for(1) == ["keyed"]
    await emptied(sqlite)
