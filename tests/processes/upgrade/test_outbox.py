"""Format 1's rows move to today's table, and the processes that still run on it lose nothing."""

import asyncio
import os
import secrets
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest

from mqdelay import ConfigurationError
from mqdelay.outbox import Outbox, Relay, _flow
from tests.servers.outbox.conftest import SERVERS, database, memory, postgres, sqlite  # noqa: F401
from tests.servers.outbox.drivers import LANE
from tests.support import Recorder, eventually

# ruff: noqa: F811
on_both = pytest.mark.parametrize("database", ["sqlite", SERVERS[0]], indirect=True)
on_the_last = pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
AT = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=3)
PLAIN = """
outbox.publish("order", "plain", id="plain", headers={"a": "é\\n", "n": 2**40})
outbox.publish("order", "cancelled by the old", key="1")
outbox.cancel("order", key="1")
outbox.publish("order", "cancelled by the new", key="2")
outbox.publish("order", "waiting", delay="1h", key="3", id="waiting")
"""
OPTIONS = f"""
at = datetime.fromisoformat("{AT.isoformat()}")
outbox.publish("order", "stale", at=at, expires="1h")
outbox.publish("order", "late", at=at, expires="4h")
outbox.publish("order", "second", delay="1h", key="3", replace=False)
outbox.publish("order", "first", delay="1h", key="4", replace=False, id="first")
outbox.publish("order", "second", delay="1h", key="4", replace=False)
"""


def start(release, *arguments, **options):
    where = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}}
    return subprocess.Popen(
        [sys.executable, *arguments], text=True, stderr=subprocess.PIPE, **where, **options
    )


def old_writer(release, url):
    return start(release, Path(__file__).with_name("old_outbox.py"), url, stdin=subprocess.PIPE)


def write(release, url, calls):
    """Returns what it wrote to stderr."""
    return old_writer(release, url).communicate(calls)[1]


@on_both
@pytest.mark.parametrize("first", ["writer", "relay"])
async def test_rows_keep_their_options_and_their_order(database, memory, release, first):
    has_options = "0.1.0" not in release.name
    assert not write(release, database.url, PLAIN + OPTIONS * has_options)
    if first == "relay":
        async with Relay(database.url).running(memory):
            await eventually(lambda: not database.waiting())
    connection = database.connect()
    Outbox(connection).cancel("order", key="2")
    connection.commit()
    assert "upgrade mqdelay" in write(release, database.url, PLAIN)

    async with Relay(database.url).running(memory):
        await eventually(lambda: not database.waiting())
    seen = Recorder()
    async with seen.worker.running(memory):
        assert sorted(await seen.up_to_now(memory, "1ms")) == ["late"] * has_options + ["plain"]
    got = {message.body: message for message in seen.messages}
    assert (got["plain"].id, got["plain"].headers) == ("plain", {"a": "é\n", "n": 2**40})
    assert (await memory.get("order", key=3)).id == "waiting"
    if has_options:
        assert got["late"].first_due_at == AT
        assert (await memory.get("order", key=4)).id == "first"


@on_both
async def test_a_running_old_relay_stops_and_takes_no_new_row(database, release, tmp_path):
    assert not write(release, database.url, "outbox.publish('order', 1)")
    command = ["-m", "mqdelay", "relay", "--from", database.url, "--to", f"sqlite:///{tmp_path}/backend.db"]
    with start(release, *command) as relay:
        try:
            await eventually(lambda: database.column("SELECT count(*) FROM mqdelay_outbox") == [0])
            connection = database.connect()
            Outbox(connection).publish("order", 1, delay="1h", key=7)
            Outbox(connection).reschedule("order", key=7, delay="2h")
            connection.commit()
            assert await asyncio.to_thread(any, ("cannot use" in line for line in relay.stderr))
        finally:
            relay.terminate()
    assert database.waiting("next_try_ms") == [0, 0]


@LANE("postgres")
@on_the_last
async def test_the_tables_of_every_schema_are_taken_over_with_their_grants(
    postgres, memory, release, monkeypatch
):
    def write_as(schema):
        postgres.admin.execute(f'CREATE SCHEMA "{schema}"')
        url = f"{postgres.url}?options=-csearch_path%3D%22{schema}%22"
        assert not write(release, url, f"outbox.publish('order', 1, delay='1h', key='{schema}')")

    write_as("Acme")
    write_as("mqdelay")
    role = f"r{secrets.token_hex(4)}"
    postgres.admin.execute(f"""CREATE ROLE {role} LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA mqdelay TO {role};
        GRANT SELECT, UPDATE, DELETE ON "Acme".mqdelay_outbox TO {role}""")
    limited = Relay(postgres.url.replace("postgres:postgres", f"{role}:x"))
    with pytest.raises(ConfigurationError, match="create_table"):
        async with limited.running(memory):
            pass
    with postgres.connect() as migration:
        migration.execute("SET mqdelay.merge_outboxes = on")
        Outbox(migration).create_table()
    async with limited.running(memory):
        await eventually(lambda: not postgres.waiting())

    monkeypatch.setattr(_flow, "_PREPARE_EVERY", 0)
    monkeypatch.setattr(_flow, "_LONGEST_SLEEP_MS", 50)
    async with Relay(postgres.url).running(memory):
        await asyncio.to_thread(write_as, "later")
        for key in ("Acme", "mqdelay", "later"):
            await eventually(lambda key=key: memory.get("order", key=key))
    tables = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE tablename LIKE 'mqdelay%' ORDER BY 1"
    assert postgres.column(tables) == [postgres.table, f"{postgres.table}_info"]


@LANE("postgres")
@on_the_last
async def test_another_applications_rows_are_not_taken_unasked(postgres, memory, release):
    postgres.admin.execute("CREATE SCHEMA billing")
    billing = f"{postgres.url}?options=-csearch_path%3Dbilling"
    for url in (billing, postgres.url):
        assert not write(release, url, "outbox.publish('order', 1)")

    refusal = r"billing\.mqdelay_outbox.*namespace.*merge_outboxes"
    with pytest.raises(ConfigurationError, match=refusal), postgres.connect() as writer:
        Outbox(writer).publish("order", 2)
    with pytest.raises(ConfigurationError, match=refusal):
        async with Relay(postgres.url).running(memory):
            pass
    assert not write(release, billing, "outbox.publish('order', 3)")
    assert postgres.column("SELECT count(*) FROM billing.mqdelay_outbox") == [2]


@LANE("postgres")
@on_the_last
async def test_the_upgrade_waits_for_an_old_transaction_and_never_uses_a_stale_snapshot(postgres, release):
    assert not write(release, postgres.url, "outbox.create_table()")
    stale = postgres.connect()
    stale.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with pytest.raises(ConfigurationError, match="READ COMMITTED"):
        Outbox(stale).publish("order", 1)
    stale.rollback()

    def waiting_for_locks():
        return postgres.column("SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'")[0]

    postgres.admin.execute("SELECT pg_advisory_lock(1)")
    calls = "outbox.publish('order', 1, id='slow', key=1); connection.execute('SELECT pg_advisory_lock(1)')"
    writing = asyncio.create_task(asyncio.to_thread(write, release, postgres.url, calls))
    await eventually(lambda: waiting_for_locks() == 1)
    upgrades = asyncio.gather(*(asyncio.to_thread(postgres.create_table) for _ in range(2)))
    await eventually(lambda: waiting_for_locks() == 3)
    postgres.admin.execute("SELECT pg_advisory_unlock(1)")
    assert not await writing
    await upgrades
    assert postgres.waiting() == ["slow"]
