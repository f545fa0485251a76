"""PostgreSQL under load: beside an open transaction, and with large records."""

import os

import psycopg
import pytest

from mqdelay import Outgoing, PublishManyError, Refused, Topic
from mqdelay._client.client import session_of
from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.store import Request
from mqdelay.backends.sql import floors, postgres_connection
from mqdelay.backends.sql.statements import Statement
from tests.support import declare

pytestmark = pytest.mark.targets("postgres")


@pytest.fixture
def always_slow(monkeypatch):
    monkeypatch.setattr(floors, "_SLOW_MS", -1)
    monkeypatch.setattr(floors, "_REST_BETWEEN_FULL_LOOKS", 10**9)


def store_of(mq):
    return session_of(mq).backend._store


@pytest.fixture
def rows_passed(mq, monkeypatch):
    """For each transaction, how many entries it has read in the index that claims use."""
    counts, run = [], postgres_connection.Connection.run
    index = store_of(mq)._db.table("bytime")
    count = Statement(f"SELECT pg_stat_get_xact_tuples_returned(CAST('{index}' AS regclass))")

    async def counting(connection, statements, mode):
        if mode != "write":
            return await run(connection, statements, mode)
        [(before,)], *results, [(after,)] = await run(connection, [count, *statements, count], mode)
        counts.append(after - before)
        return results

    monkeypatch.setattr(postgres_connection.Connection, "run", counting)
    return counts


@pytest.mark.parametrize("groups", ["a", "ab"])
async def test_claims_do_not_pass_over_handled_rows_while_a_snapshot_is_open(
    server, mq, always_slow, rows_passed, monkeypatch, groups
):
    monkeypatch.setattr(floors, "LONGEST_SLEEP_MS", 10**9)
    monkeypatch.setattr(floors, "_TIME_TO_COMMIT_MS", 0)
    for group in groups:
        await declare(mq, group)
    with psycopg.connect(server.url) as backup:
        backup.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        backup.execute("SELECT 1")
        await mq.publish_many(Outgoing("order", n) for n in range(3000))
        for group in groups:
            acks, claimed = [], 0
            while claimed < 3000:
                request = Request(Inbox(group, "order"), acks, claims=100, lease_ms=600_000)
                acks = [copy.lease for copy in (await store_of(mq).exchange(request)).claimed]
                assert acks
                claimed += len(acks)
            assert 100 <= rows_passed[-1] < 1000


async def test_a_row_that_appears_behind_the_floor_is_delivered(site, mq, always_slow, monkeypatch):
    monkeypatch.setattr(floors, "LONGEST_SLEEP_MS", 500)
    seen = await site.record()
    await mq.publish("order", "first")
    await mq.publish("order", "slow commit", delay="1d")
    await seen.wait_for(1)
    db = store_of(mq)._db
    await db.run(
        [
            Statement(
                f"UPDATE {db.messages} SET wake_ms = 1, record = :record WHERE wake_ms > @now + 3600000",
                {"record": b'{"id":"7","due":1,"type":"application/json"}\n"slow commit"'},
            ),
            *db.announce({"order": 0}),
        ],
        "durable",
    )
    assert await seen.wait_for(2) == ["first", "slow commit"]


async def test_a_message_beyond_a_narrow_look_is_not_missed(site, mq, always_slow):
    seen = await site.record()
    await mq.publish_many(Outgoing("order", n, delay=f"{n * 300}ms") for n in range(4))
    assert await seen.wait_for(4) == [0, 1, 2, 3]


@pytest.mark.parametrize("keyed", [False, True])
async def test_large_records_arrive_whole_beside_small_ones(site, mq, keyed):
    topic = Topic("order", bytes)
    bodies = [b"", os.urandom(100_000), b"%s ? :a \\ '\0" * 50_000, b"small"]
    seen = await site.record("a", [topic])
    await mq.publish_many(Outgoing(topic, body, key=n if keyed else None) for n, body in enumerate(bodies))
    assert sorted(await seen.wait_for(4)) == sorted(bodies)


async def test_a_large_record_that_the_server_declines_is_refused_alone(site, mq):
    db = store_of(mq)._db
    await db.run([Statement(f"ALTER TABLE {db.messages} ADD CHECK (topic <> 'banned')")], "durable")
    seen = await site.record()
    with pytest.raises(PublishManyError) as failure:
        await mq.publish_many(Outgoing(topic, "x" * 20_000) for topic in ("order", "banned", "order"))
    assert [isinstance(outcome, Refused) for outcome in failure.value.outcomes] == [False, True, False]
    await seen.wait_for(2)
    assert len(await seen.up_to_now(mq)) == 2
