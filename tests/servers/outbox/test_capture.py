"""`VirtualClient(capture=True)` gets what the application's own clients and outboxes publish."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from sqlalchemy import create_engine, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from mqdelay import BlockingClient, Client, ConfigurationError, Worker
from mqdelay.outbox import Outbox, Relay
from mqdelay.testing import VirtualClient
from tests.servers.outbox.drivers import RollBack, done

START = datetime(2040, 1, 1, tzinfo=UTC)


@pytest.fixture
def worker():
    worker = Worker("a")
    worker.on("order")(lambda message: None)
    return worker


@pytest.fixture
def unused_url(tmp_path):
    """Any connection to it would create the file."""
    yield f"sqlite:///{tmp_path}/unused.db"
    assert not (tmp_path / "unused.db").exists()


def bodies(runs):
    return [run.body for run in runs]


def test_clients_made_beforehand_publish_from_any_thread_or_loop(worker, unused_url):
    plain, client = BlockingClient(unused_url), Client(unused_url)
    for _ in range(2):
        with VirtualClient(worker, start=START, capture=True) as mq, ThreadPoolExecutor(4) as threads:
            receipt = plain.publish("order", -1, delay="30d")
            list(threads.map(lambda n: plain.publish("order", n, delay="1h", key=n), range(20)))
            list(threads.map(lambda n: asyncio.run(client.cancel("order", key=n)), range(2, 20)))
            assert receipt.due_at == START + timedelta(days=30)
            assert mq.advance("59m") == []
            assert sorted(bodies(mq.advance("30d"))) == [-1, 0, 1]


def test_an_app_that_runs_its_own_client_worker_and_relay_starts_for_each_test(worker, unused_url):
    client = Client(unused_url)
    blocking = client.blocking

    @asynccontextmanager
    async def lifespan(app):
        async with client, worker.running(client), Relay(unused_url).running(client):
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/async")
    async def awaiting():
        await client.publish("order", "async")

    @app.post("/plain")
    async def waiting():
        await asyncio.to_thread(blocking.publish, "order", "plain", delay="1h")

    for _ in range(2):
        with VirtualClient(worker, capture=True) as mq, TestClient(app) as web:
            web.post("/async").raise_for_status()
            web.post("/plain").raise_for_status()
            assert bodies(mq.advance("1h")) == ["async", "plain"]


async def test_a_handlers_own_client_is_captured_within_the_same_advance(worker, unused_url):
    plain = BlockingClient(unused_url)
    worker.on("first")(lambda message: plain.publish("order", "second", delay="1h"))
    async with VirtualClient(worker, capture=True) as mq:
        plain.publish("first", "first", delay="1h")
        assert bodies(await mq.advance("2h")) == ["first", "second"]


async def test_a_connected_client_goes_back_to_its_own_server(worker, tmp_path):
    async with Client(f"sqlite:///{tmp_path}/real.db") as client:
        async with VirtualClient(worker, capture=True) as mq:
            await client.publish("order", "captured", delay="1h", key="inside")
            assert bodies(await mq.advance("1h")) == ["captured"]
        async with VirtualClient(worker) as mq:
            await client.publish("order", "real", delay="1h", key="outside")
            assert await mq.advance("1h") == []
    with closing(sqlite3.connect(tmp_path / "real.db")) as real:
        assert real.execute("SELECT count(*) FROM mqdelay_messages").fetchall() == [(1,)]


def test_a_client_made_meanwhile_needs_no_url(worker, monkeypatch):
    monkeypatch.delenv("MQDELAY_URL", raising=False)
    with VirtualClient(worker, capture=True) as mq:
        BlockingClient().publish("order", 1)
        asyncio.run(Client().publish("order", 2))
        assert bodies(mq.advance("0s")) == [1, 2]


def test_one_client_captures_at_a_time_and_never_another_virtual_one(worker, unused_url):
    with VirtualClient(worker, capture=True) as mq:
        with pytest.raises(ConfigurationError, match="is capturing"), VirtualClient(capture=True):
            pass
        with VirtualClient() as other:
            other.publish("order", "other")
        BlockingClient(unused_url).publish("order", "captured")
        assert bodies(mq.advance("0s")) == ["captured"]


async def test_only_what_an_outbox_commits_arrives(app, worker):
    async with VirtualClient(worker, start=START, capture=True) as mq:
        async with app.transaction():
            await app.publish("order", "rolled back")
            assert await mq.advance("0s") == []
            raise RollBack
        async with app.transaction():
            await app.publish("order", "committed", delay="1h")
            await app.publish("order", "cancelled", delay="1h", key=1)
            await app.publish("order", "cancelled by a client", delay="1h", key=2)
            async with app.savepoint():
                await app.publish("order", "released", delay="2h")
            async with app.savepoint():
                await done(app.outbox.cancel("order", key=3))
                async with app.savepoint():
                    await app.publish("order", "undone")
                raise RollBack
            assert await mq.advance("0s") == []
        async with app.transaction():
            await done(app.outbox.cancel("order", key=1))
            await app.publish("order", "extended", delay="1m", key=4)
            await done(app.outbox.reschedule("order", key=4, delay="3h"))
        await app.aclose()
        await mq.cancel("order", key=2)
        assert await mq.advance("59m") == []
        assert bodies(await mq.advance("1d")) == ["committed", "released", "extended"]
    assert app.database.waiting() == []


def test_sqlite_in_memory_from_the_test_and_from_a_handler(worker):
    @worker.on("first")
    def chain(message):
        with db:
            Outbox(db).publish("order", "second", delay="1h")

    with closing(sqlite3.connect(":memory:")) as db, VirtualClient(worker, capture=True) as mq:
        with suppress(RollBack), db:
            Outbox(db).publish("order", "rolled back")
            raise RollBack
        with db:
            Outbox(db).publish("first", "first")
        assert bodies(mq.advance("1h")) == ["first", "second"]


@pytest.mark.parametrize("mode", ["create_savepoint", "rollback_only"])
def test_a_sessions_commit_counts_inside_a_tests_own_transaction(worker, mode):
    engine = create_engine("sqlite://")
    with engine.connect() as connection, VirtualClient(worker, capture=True) as mq:
        connection.exec_driver_sql("BEGIN")
        with Session(connection, join_transaction_mode=mode) as session:
            Outbox(session).publish("order", "committed")
            session.commit()
            Outbox(session).publish("order", "never committed")
        assert bodies(mq.advance("0s")) == ["committed"]
    engine.dispose()


@pytest.mark.parametrize("open", [Session, lambda engine: engine.connect()], ids=["Session", "Connection"])
def test_a_commit_that_fails_sends_nothing(worker, open):
    engine = create_engine("sqlite://")
    with open(engine) as connection, VirtualClient(worker, capture=True) as mq:
        connection.execute(text("PRAGMA foreign_keys = ON"))
        connection.execute(
            text("CREATE TABLE t (a UNIQUE, b REFERENCES t (a) DEFERRABLE INITIALLY DEFERRED)")
        )
        connection.execute(text("INSERT INTO t VALUES (1, 2)"))
        Outbox(connection).publish("order", 1)
        with pytest.raises(IntegrityError):
            connection.commit()
        assert mq.advance("0s") == []
    engine.dispose()
