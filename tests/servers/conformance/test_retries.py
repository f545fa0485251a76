"""Retries, snoozes and dead letters."""

import asyncio
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from mqdelay import Outgoing, Reject, Retry, Snooze, Topic, Unavailable
from mqdelay.admin import Admin
from mqdelay.hooks import Hook
from tests.support import Recorder, dead_letters, eventually, wait_for_dead
from tests.targets import on_each_kind, on_each_timer, on_each_version


def fail_until(attempt):
    def act(message):
        if message.attempt < attempt and message.body == "flaky":
            raise RuntimeError("not yet")

    return act


def reject(message):
    raise Reject(f"no {message.body}")


async def test_a_retry_reaches_only_the_group_that_failed(site, mq):
    failing = await site.record("a", act=fail_until(4), retry=["50ms"] * 3)
    other = await site.record("b")
    receipt = await mq.publish("order", "flaky", headers={"tenant": "t"})

    await failing.wait_for(4)
    expected = [(receipt.id, attempt, {"tenant": "t"}) for attempt in (1, 2, 3, 4)]
    assert [(m.id, m.attempt, m.headers) for m in failing.messages] == expected
    await other.wait_for(1)
    assert await other.up_to_now(mq) == ["flaky"]


async def test_five_retries_with_the_same_wait_all_arrive(site, mq):
    seen = await site.record(act=fail_until(6), retry=["100ms"] * 5)
    await mq.publish("order", "flaky", delay="100ms")
    await seen.wait_for(6)
    assert [message.attempt for message in seen.messages] == [1, 2, 3, 4, 5, 6]


@on_each_timer
async def test_a_retry_waits_as_long_as_it_asks(site, mq):
    failed_at = []

    def act(message):
        failed_at.append(datetime.now(UTC))
        if message.attempt == 1:
            raise Retry(after="500ms")

    seen = await site.record(act=act, retry=["1d"])
    await mq.publish("order", 1, delay="1s")
    await seen.wait_for(2)
    assert failed_at[0] + timedelta(milliseconds=500) <= seen.messages[1].due_at <= failed_at[1]


@on_each_kind
async def test_a_snooze_uses_no_attempt(site, mq):
    def act(message):
        if len(seen.messages) < 4:
            raise Snooze("50ms")

    seen = await site.record(act=act, retry=[])
    await mq.publish("order", 1)
    await seen.wait_for(4)
    assert [message.attempt for message in seen.messages] == [1, 1, 1, 1]


@on_each_version
async def test_the_last_failure_goes_to_dead_letters_and_stays(site, mq):
    await site.record("a", act=fail_until(99), retry=["20ms"])
    other = await site.record("b")
    receipt = await mq.publish("order", "flaky", headers={"tenant": "t"})

    [letter] = await wait_for_dead(mq, 1)
    assert (letter.id, letter.body, letter.headers) == (receipt.id, b'"flaky"', {"tenant": "t"})
    assert (letter.attempts, letter.error) == (2, "RuntimeError: not yet")
    await other.wait_for(1)
    assert await dead_letters(mq, "b") == []
    assert await wait_for_dead(mq, 1) == [letter]


@on_each_version
async def test_any_error_text_can_be_stored(site, mq, caplog):
    caplog.set_level("CRITICAL", "mqdelay")  # pytest-xdist cannot report a log with a lone surrogate.

    def act(message):
        raise Reject("\0\udc80" + "é" * 500_000)

    await site.record(act=act)
    await mq.publish("order", 1)
    [letter] = await wait_for_dead(mq, 1)
    assert letter.error.startswith("Reject: ") and letter.error.endswith("éé")


@on_each_kind
async def test_a_handler_that_overruns_its_timeout_has_failed(site, mq):
    await site.record(act=lambda message: asyncio.sleep(600), timeout="50ms", retry=[])
    await mq.publish("order", 1)
    [letter] = await wait_for_dead(mq, 1)
    assert letter.error == "TimeoutError: the handler ran past its timeout of 0.05s"


@on_each_kind
async def test_unreadable_payloads_are_kept_intact_and_the_next_one_runs(site, mq):
    seen = await site.record("a", [Topic("order", int)])
    bad = [b"{not json", b'"a string"', b"\xff\xfe", b"[" * 100_000]
    for body in [*bad, b"7"]:
        await mq.publish(Topic("order", bytes), body)

    assert await seen.wait_for(1) == [7]
    letters = await wait_for_dead(mq, len(bad))
    assert sorted(letter.body for letter in letters) == sorted(bad)
    assert all("does not fit topic 'order'" in letter.error and letter.attempts == 1 for letter in letters)


@on_each_version
async def test_a_dead_letter_is_dropped_replayed_to_its_group_or_left(site, mq):
    broken = True
    seen = await site.record("a", act=lambda message: reject(message) if broken else None)
    other = await site.record("b")
    for body in ["drop", "replay", "leave"]:
        await mq.publish("order", body)
    await wait_for_dead(mq, 3)

    broken = False
    ids = {letter.body: letter.id for letter in await Admin(mq).dead_letters("a", "order")}
    await Admin(mq).drop("a", "order", id=ids[b'"drop"'])
    await Admin(mq).replay("a", "order", id=ids[b'"replay"'])

    await eventually(lambda: seen.bodies.count("replay") == 2)
    assert [letter.body for letter in await wait_for_dead(mq, 1)] == [b'"leave"']
    await other.wait_for(3)
    assert sorted(await other.up_to_now(mq)) == ["drop", "leave", "replay"]


@pytest.mark.parametrize("error", [RuntimeError("boom"), Reject("boom")])
@on_each_kind
async def test_a_failure_after_replacing_its_own_key_is_reported_as_withdrawn(site, mq, caplog, error):
    runs = []

    class Watch(Hook):
        @contextmanager
        def handling(self, run):
            yield
            runs.append((run.outcome, run.error))

    async def act(message):
        await message.client.publish("order", "next", key="7", delay="1h")
        raise error

    await site.run(Recorder(act=act).worker, hooks=[Watch()])
    await mq.publish("order", "first", key="7")
    assert await eventually(lambda: runs) == [("withdrawn", error)]
    assert "boom" in caplog.text and "was withdrawn" in caplog.text and "runs again" not in caplog.text
    assert await dead_letters(mq) == []


@on_each_kind
async def test_the_first_due_time_survives_a_retry_a_snooze_and_a_replay(site, mq):
    endings = [Retry("20ms"), Snooze("20ms"), Reject()]

    def act(message):
        if endings:
            raise endings.pop(0)

    told = []
    seen = await site.record(act=act, on_dead=lambda message, error: told.append(message))
    at = datetime(1969, 7, 20, 20, 17, tzinfo=UTC)
    await mq.publish("order", 1, at=at)
    await wait_for_dead(mq, 1)
    await Admin(mq).replay("a", "order")
    await seen.wait_for(4)
    assert [message.first_due_at for message in [*seen.messages, *told]] == [at] * 5


@on_each_kind
async def test_a_stale_message_is_dropped_however_it_got_late(site, mq, caplog):
    def act(message):
        if message.body == "snoozed":
            raise Snooze("20ms" if len(seen.messages) == 1 else "1h")

    seen = await site.record(act=act)
    await mq.publish("order", "stale", at=datetime.now(UTC) - timedelta(hours=3), expires="1h")
    await mq.publish("order", "snoozed", delay="20ms", expires="1h")
    await eventually(lambda: sum(getattr(one, "outcome", "") == "expired" for one in caplog.records) == 2)
    assert seen.bodies == ["snoozed"] * 2
    assert await dead_letters(mq) == []


@pytest.mark.targets("memory")
async def test_the_first_due_time_survives_the_workers_own_put_backs(site, mq, monkeypatch):
    async def out_of_reach(delivery):
        monkeypatch.undo()
        raise Unavailable("the key records are down")

    seen = Recorder()
    await site.enter_async_context(seen.worker.running(mq))
    session = mq._session
    monkeypatch.setattr(session.backend.keys, "is_current", out_of_reach)
    due_at = (await mq.publish("order", "keyed", key="7")).due_at
    for _ in range(2):  # The quarantine starts one suspect, and puts the other back.
        await session.send(replace(session.seal(Outgoing("order", "suspect", at=due_at)), interruptions=5))
    await seen.wait_for(3)
    assert [message.first_due_at for message in seen.messages] == [due_at] * 3
    assert sum(message.due_at >= due_at + timedelta(seconds=1) for message in seen.messages) == 2
