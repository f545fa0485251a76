"""Rows that another program inserts, and rows that cannot be sent."""

import asyncio
import json
import re
import secrets
import subprocess
import sys
import time

import pytest

from mqdelay import Client, ConfigurationError, Outgoing, Unsupported
from mqdelay.admin import Admin
from mqdelay.outbox import Backlog, Outbox, Relay, _flow
from tests.servers.outbox.conftest import SERVERS
from tests.servers.outbox.drivers import LANE
from tests.support import ROOT, Recorder, eventually
from tests.targets import with_options

PAGE = (ROOT / "docs/how-to/outbox.md").read_text()
INSERT = re.search("```sql\n(INSERT INTO mqdelay_outbox .*)\n", PAGE)[1]
HOUR_MS = 3_600_000


def now_ms():
    return time.time_ns() // 10**6


def run(database, statement, values):
    statement = statement.replace("mqdelay_outbox", database.table)
    database.admin.execute(statement if database.is_sqlite else statement.replace("?", "%s"), values)


def insert(database, **columns):
    columns = {"topic": "order", "body": b'"bad"', **columns}
    marks = ", ".join("?" * len(columns))
    run(database, f"INSERT INTO mqdelay_outbox ({', '.join(columns)}) VALUES ({marks})", [*columns.values()])


async def test_the_documented_insert_publishes_extends_and_cancels(database, memory):
    database.create_table()
    later_ms, body = now_ms() + HOUR_MS, '{"é": 7}'.encode() if database.schema else '{"é": 7}'
    for values in [
        ("publish", "order", None, None, body),
        ("publish", "order", "cancelled", later_ms, body),
        ("publish", "order", "extended", later_ms, body),
    ]:
        run(database, INSERT, values)
    seen = Recorder()
    async with seen.worker.running(memory), Relay(database.url).running(memory):
        await eventually(lambda: not database.waiting())
        run(database, INSERT, ("cancel", "order", "cancelled", None, None))
        run(database, INSERT, ("reschedule", "order", "extended", later_ms + HOUR_MS, None))
        await eventually(lambda: not database.waiting())
        assert await seen.wait_for(1) == [{"é": 7}]
    [waiting] = await Admin(memory).waiting("order")
    assert (waiting.key, round(waiting.due_at.timestamp() * 1000)) == ("extended", later_ms + HOUR_MS)


async def test_a_bad_row_is_reported_and_affects_no_other(database, memory, caplog):
    database.create_table()
    bad = [
        ({"operation": "cancle"}, "operation must be"),
        ({"operation": "Cancel"}, "operation must be"),
        ({"operation": "cancel", "message_key": None}, "message_key must be"),
        ({"operation": "reschedule"}, "due_ms must be"),
        ({"topic": "two words"}, "not a valid topic"),
        ({"message_key": "x" * 256}, "1 to 255 bytes"),
        ({"due_ms": int(time.time()) + 60}, "in milliseconds"),
        ({"due_ms": time.time_ns()}, "in milliseconds"),
        ({"body": None}, "needs a body"),
        ({"body": b"1" * (2**20 + 1)}, "the limit is"),
        ({"headers": "{"}, "JSON object"),
        ({"headers": "[" * 5000}, "JSON object"),
        ({"headers": '{"a": {}}'}, "must be text"),
        ({"headers": '{"x-delay": 1}'}, "steers delivery"),
        ({"expires_ms": 0}, "above 0"),
        ({"id": ""}, "1 to 255 bytes"),
        *([] if database.schema else [({"message_key": b"\xff"}, "lone surrogate")]),
        *([({"due_ms": "tomorrow"}, "in milliseconds")] if database.is_sqlite else []),
    ]
    for number, (columns, _) in enumerate(bad):
        insert(database, message_key=str(number), due_ms=now_ms() + HOUR_MS, body=b'"good"')
        insert(database, **{"message_key": str(number), **columns})
        insert(
            database,
            message_key=str(number),
            due_ms=(moved_ms := 2 * HOUR_MS + now_ms()),
            operation="reschedule",
        )
    relay = Relay(database.url)
    async with relay.running(memory):
        await eventually(lambda: database.waiting("refused") == [1] * len(bad))
        assert relay.healthy

    waiting = await Admin(memory).waiting("order")
    assert [one.body for one in waiting] == ["good"] * len(bad)
    assert all(one.due_at.timestamp() * 1000 > moved_ms - HOUR_MS / 2 for one in waiting)
    for (_, cause), error in zip(bad, database.waiting("error"), strict=True):
        assert cause in error and error in caplog.text
    backlog = await relay.backlog()
    assert (backlog.rows, backlog.refused) == (len(bad), len(bad)) and 0 < backlog.oldest_seconds < 600
    assert {finding.level for finding in await relay.doctor()} == {"fault"}

    run(
        database,
        "UPDATE mqdelay_outbox SET operation = ?, next_try_ms = 0 WHERE operation = ?",
        ("cancel", "cancle"),
    )
    async with relay.running(memory):
        await eventually(lambda: len(database.waiting()) == len(bad) - 1)
    assert not await memory.get("order", key=0)


async def test_keys_and_topics_are_compared_exactly(database, memory):
    keys, connection = ["a", "A", "á", "a ", "😀", "😁", "7", "07"], database.connect()
    for topic in ("order", "Order"):
        Outbox(connection).publish_many(Outgoing(topic, 1, delay="1h", key=key) for key in keys)
    Outbox(connection).cancel("order", key="a")
    connection.commit()
    async with Relay(database.url).running(memory):
        await eventually(lambda: not database.waiting())
    assert {one.key for one in await Admin(memory).waiting("order")} == set(keys[1:])
    assert {one.key for one in await Admin(memory).waiting("Order")} == set(keys)


@pytest.mark.parametrize("database", SERVERS, indirect=True)
async def test_the_relay_and_an_open_transaction_never_wait_for_each_other(database, memory, caplog):
    database.create_table()
    slow, quick = database.connect(), database.connect()
    async with Relay(database.url).running(memory):
        for count in (1, 3, 600):
            Outbox(slow).publish("order", "slow", delay="1h", key="slow")
            Outbox(quick).publish_many([Outgoing("order", 1, delay="1h", key=7, replace=False)] * count)
            Outbox(quick).publish_many(Outgoing("order", 1, delay="1h", key=n) for n in range(count))
            Outbox(slow).publish("order", "slow", delay="1h", key="slow")
            quick.commit()
            await eventually(lambda: not database.waiting())
        slow.commit()
        await eventually(lambda: memory.get("order", key="slow"))
    assert "cannot use" not in caplog.text


@pytest.mark.parametrize("database", SERVERS, indirect=True)
async def test_a_backlog_is_read_onward_and_a_commit_behind_that_is_not_missed(database, memory, monkeypatch):
    onward, claim_after = [], _flow.Source.claim_after

    async def commit_and_claim(*arguments):
        slow.commit()
        onward.extend(claims := await claim_after(*arguments))
        return claims

    monkeypatch.setattr(_flow.Source, "claim_after", commit_and_claim)
    monkeypatch.setattr(_flow, "_REST_BETWEEN_SCANS", 10**6)
    database.create_table()
    slow, quick = database.connect(), database.connect()
    Outbox(slow).publish("order", "slow", delay="1h", key="slow")
    Outbox(quick).publish_many(Outgoing("order", n, delay="1h") for n in range(2000))
    quick.commit()
    async with Relay(database.url).running(memory):
        await eventually(lambda: memory.get("order", key="slow"))
        await eventually(lambda: not database.waiting())
    assert onward and (await Admin(memory).stats()).waiting == 2001


@LANE("mariadb")
async def test_the_documented_rights_are_enough_and_a_wrong_login_is_named(mariadb, memory):
    user, place = f"u{secrets.token_hex(4)}", mariadb.url.rpartition("@")[2]
    mariadb.admin.execute(f"CREATE USER {user} IDENTIFIED BY 'sécret'")
    mariadb.admin.execute(f"GRANT SELECT, UPDATE, DELETE ON mqdelay_outbox TO {user}")
    mariadb.admin.execute(f"GRANT SELECT, INSERT, DELETE ON mqdelay_outbox_info TO {user}")
    insert(mariadb)
    async with Relay(f"mysql+pymysql://{user}:sécret@{place}?charset=utf8mb4").running(memory):
        await eventually(lambda: not mariadb.waiting())
    for url, cause in [
        (f"mysql://{user}:wrong@{place}", "Access denied"),
        (f"{mariadb.url}typo", "Unknown database"),
        (f"mariadb://{user}:sécret@{place}?namespace=other", "denied"),
        (f"{mariadb.url}?ssl_ca=missing.pem", "check ssl_ca"),
    ]:
        with pytest.raises(ConfigurationError, match=cause):
            async with Relay(url).running(memory):
                pass


async def test_an_outbox_that_cannot_be_read_has_an_unknown_backlog(sqlite):
    assert await Relay(sqlite.url).backlog() == Backlog(None, None, None)
    assert "has no table" in (await Relay(sqlite.url).doctor())[0].text
    sqlite.create_table()
    assert await Relay(sqlite.url).backlog() == Backlog(0, 0, 0)
    assert [finding.level for finding in await Relay(sqlite.url).doctor()] == ["ok"]


async def test_doctor_finds_the_rows_of_a_namespace_that_has_no_relay(database):
    database.create_table()
    database.create_table(namespace="shop")
    connection = database.connect()
    Outbox(connection, namespace="shop", clock=lambda: time.time_ns() - 120 * 10**9).publish("order", 1)
    connection.commit()
    [finding] = await Relay(database.url).doctor()
    assert finding.level == "fault" and "namespace=shop" in finding.fix


@pytest.mark.targets("rabbitmq-4.3")
async def test_what_rabbitmq_cannot_take_is_refused_at_the_write_or_shown(sqlite, site, mq):
    connection, relay = sqlite.connect(), Relay(sqlite.url)
    with connection:
        Outbox(connection).publish("order", "before any relay", key="far", delay="450d")
    await mq.publish("order", 1, key="near", delay="1h")
    async with relay.running(mq):
        with connection:
            Outbox(connection).publish("order", "no key", delay="450d")
            for write in (
                Outbox(connection).reschedule,
                lambda topic, **o: Outbox(connection).publish(topic, 1, **o),
            ):
                with pytest.raises(Unsupported, match="at most 366 days"):
                    write("order", key="far", delay="450d")
            Outbox(connection).reschedule("order", key="near", delay="1m")
        await eventually(lambda: sqlite.waiting("refused") == [1, 1])
        with connection:
            Outbox(connection).reschedule("order", key="near", delay="2h")
            Outbox(connection).cancel("order", key="other")
        await eventually(lambda: len(sqlite.waiting()) == 2)
    assert (await mq.get("order", key="near")).due_at.timestamp() > time.time() + 5000
    assert (await relay.backlog()).refused == 2

    command = [sys.executable, "-m", "mqdelay", "doctor", "--json", "--url", site.url, "--outbox", sqlite.url]
    doctor = await asyncio.to_thread(subprocess.run, command, capture_output=True, cwd=ROOT)
    faults = " ".join(one["text"] for one in json.loads(doctor.stdout) if one["level"] == "fault")
    assert doctor.returncode == 1 and "at most 366 days" in faults and "cannot bring it forward" in faults

    async with Client(with_options(site.url, exchange="amq.topic")) as keyless, relay.running(keyless):
        with pytest.raises(Unsupported, match="cannot send a key"), connection:
            Outbox(connection).cancel("order", key=1)
