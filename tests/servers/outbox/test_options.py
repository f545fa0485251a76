"""`expires=`, `replace=False`, `reschedule` and a past `at=`, from the table to a handler."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import pytest

from mqdelay import Client, InvalidArgument, Outgoing
from mqdelay.admin import Admin
from mqdelay.outbox import Outbox, Relay, _flow
from tests.support import Recorder, eventually


@pytest.fixture
def mq(memory):
    return memory


@pytest.fixture
def connection(database):
    return database.connect()


async def relay_all(database, connection, mq):
    connection.commit()
    async with Relay(database.url).running(mq), Relay(database.url).running(mq):
        await eventually(lambda: not database.waiting())


async def test_a_message_keeps_its_first_due_time_and_its_expiry(database, connection, mq):
    at = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=3)
    Outbox(connection).publish("order", "stale", at=at, expires="1h")
    receipt = Outbox(connection).publish("order", "late", at=at, expires="4h", headers={"a": "b\n"})
    await relay_all(database, connection, mq)
    seen = Recorder()
    async with seen.worker.running(mq):
        assert await seen.up_to_now(mq, "1ms") == ["late"]
    message = seen.messages[0]
    assert (message.first_due_at, message.due_at, message.headers) == (at, receipt.due_at, {"a": "b\n"})


@pytest.mark.parametrize("sent_before", [False, True])
async def test_a_keys_rows_end_as_it_would_with_a_client(database, connection, mq, sent_before):
    """Every sequence of up to four operations, each under a key of its own."""
    sequences = [""]
    for sequence in sequences:
        sequences += [sequence + step for step in "pkcr" if len(sequence) < 4]
    outbox, expected, start = Outbox(connection), {}, datetime.now(UTC).replace(microsecond=0)
    for key in sequences[1:]:
        if sent_before:
            at = start + timedelta(hours=9)
            expected[key] = (await mq.publish("order", 0, at=at, key=key)).id, at
        for hours, step in enumerate(key, 1):
            at = start + timedelta(hours=hours)
            if step == "c":
                outbox.cancel("order", key=key)
                expected.pop(key, None)
            elif step == "r":
                outbox.reschedule("order", key=key, at=at)
                if key in expected:
                    expected[key] = expected[key][0], at
            else:
                receipt = outbox.publish("order", 1, at=at, key=key, replace=step == "p")
                if step == "p" or key not in expected:
                    expected[key] = receipt.id, at
    await relay_all(database, connection, mq)
    waiting = await Admin(mq).waiting("order", limit=1000)
    assert sorted((one.key, (one.id, one.due_at)) for one in waiting) == sorted(expected.items())


@pytest.mark.parametrize("replace", [True, False])
async def test_an_extension_holds_though_the_old_time_passed_in_an_outage(database, connection, mq, replace):
    def at_minute(minute):
        return Outbox(connection, clock=lambda: time.time_ns() + (minute - 60) * 60 * 10**9)

    extended = at_minute(0).publish("order", "extended", delay="10m", key=1, replace=replace)
    for minute in range(5, 40, 5):
        at_minute(minute).reschedule("order", key=1, delay="10m")
    at_minute(40).reschedule("order", key=1, at=(later := extended.due_at + timedelta(days=1)))
    at_minute(0).publish("order", "extended too late", delay="10m", key=2, replace=replace)
    at_minute(11).reschedule("order", key=2, at=later)
    await relay_all(database, connection, mq)
    seen = Recorder()
    async with seen.worker.running(mq):
        assert await seen.up_to_now(mq, "1ms") == ["extended too late"]
    waiting = await mq.get("order", key=1)
    assert (waiting.id, waiting.due_at) == (extended.id, later)


async def test_after_an_outage_there_is_one_digest_for_each_period(database, connection, mq):
    now_ns = time.time_ns()
    for minute in range(12):
        outbox = Outbox(connection, clock=lambda minute=minute: now_ns + (minute - 60) * 60 * 10**9)
        outbox.publish_many([Outgoing("order", minute, delay="4m30s", key=7, replace=False)] * 50)
    await relay_all(database, connection, mq)
    seen = Recorder()
    async with seen.worker.running(mq):
        assert sorted(await seen.up_to_now(mq, "1ms")) == [0, 5, 10]


def test_keeping_the_first_needs_a_key(sqlite):
    with pytest.raises(InvalidArgument, match="give key= too"):
        Outbox(sqlite.connect()).publish("order", 1, replace=False)


@pytest.mark.parametrize("companions", [0, 25])
async def test_a_backlog_under_one_key_goes_in_order_without_a_scan_for_each_row(
    database, connection, mq, monkeypatch, companions
):
    monkeypatch.setattr(_flow, "_MOST_COMPANIONS", companions)
    scans, scan = [], _flow.Source.wait_ms
    monkeypatch.setattr(_flow.Source, "wait_ms", lambda source: scans.append(1) or scan(source))
    monkeypatch.setattr(_flow, "_REST_BETWEEN_SCANS", 10**6)
    Outbox(connection).publish_many(Outgoing("order", n, key=7, replace=False) for n in range(60))
    connection.commit()
    seen = Recorder()
    async with seen.worker.running(mq), Relay(database.url).running(mq):
        await eventually(lambda: len(seen.messages) == 60)
    assert [message.body for message in seen.messages] == list(range(60))
    assert len(scans) < 10 and not database.waiting()


async def test_overdue_rows_of_one_key_share_their_claims_and_the_last_still_waits(
    database, connection, mq, monkeypatch
):
    claims, claim = [], _flow.Source.claim
    monkeypatch.setattr(_flow.Source, "claim", lambda *a, **k: claims.append(1) or claim(*a, **k))
    outbox = Outbox(connection)
    outbox.publish_many(Outgoing("order", n, key=7, replace=False) for n in range(300))
    waits = outbox.publish("order", "waits", key=7, delay="1h", replace=False)
    outbox.publish("order", "turned down", key=7, replace=False)
    moved = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=2)
    outbox.reschedule("order", key=7, at=moved)
    await relay_all(database, connection, mq)
    seen = Recorder()
    async with seen.worker.running(mq):
        assert await seen.up_to_now(mq, "1ms") == list(range(300))
    waiting = await mq.get("order", key=7)
    assert (waiting.id, waiting.due_at) == (waits.id, moved)
    assert len(claims) < 150


async def test_rows_of_one_key_go_few_at_a_time_to_a_backend_that_is_slow_for_its_timeout(
    sqlite, monkeypatch
):
    in_flight, most, send = set(), [], _flow.Flow._send

    async def slowly(flow, claim):
        in_flight.add(claim.ordinal)
        most.append(len(in_flight))
        await asyncio.sleep(0.3)
        await send(flow, claim)
        in_flight.remove(claim.ordinal)

    monkeypatch.setattr(_flow.Flow, "_send", slowly)
    connection = sqlite.connect()
    Outbox(connection).publish_many(Outgoing("order", n, key=7, replace=False) for n in range(30))
    async with Client("memory://", timeout="5s") as mq:
        connection.commit()
        async with Relay(sqlite.url).running(mq):
            await eventually(lambda: not sqlite.waiting())
    assert max(most) <= 5


async def test_a_backlog_under_one_key_does_not_hold_up_other_rows(database, connection, mq, monkeypatch):
    monkeypatch.setattr(_flow, "_MOST_COMPANIONS", 0)  # Or the backlog could be gone too soon.
    Outbox(connection).publish_many(Outgoing("order", n, key=7, replace=False) for n in range(1000))
    connection.commit()
    seen = Recorder()
    async with seen.worker.running(mq), Relay(database.url).running(mq):
        await eventually(lambda: seen.messages)
        Outbox(connection).publish("order", "other")
        connection.commit()
        await eventually(lambda: "other" in [message.body for message in seen.messages])
    assert database.waiting()
