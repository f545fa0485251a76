"""Leases, wake-ups and layouts, on every store."""

import asyncio
import os
import signal
from dataclasses import replace

import pytest

from mqdelay import Client, ConfigurationError, Outgoing, Topic
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.leases.store import BATCH_BYTES, NewMessage, Request, Successor
from mqdelay.backends.sql.database import Statement
from tests.support import declare, eventually, wait_for_dead

pytestmark = pytest.mark.targets("sqlite", "postgres", "redis")
INBOX = Inbox("a", "order")


@pytest.fixture
async def store(mq):
    await declare(mq)
    return mq._session.backend._store


async def claim(store, limit=10, lease_ms=60_000):
    return (await store.exchange(Request(INBOX, claims=limit, lease_ms=lease_ms))).claimed


async def test_a_handler_that_outlasts_its_lease_runs_once(site, mq):
    finished = asyncio.Event()

    async def act(message):
        await asyncio.sleep(4.5)
        finished.set()

    workers = [await site.record(act=act) for _ in range(3)]
    await mq.publish("order", "slow")
    await eventually(finished.is_set)
    assert [body for worker in workers for body in worker.bodies] == ["slow"]


async def test_a_lost_lease_can_neither_ack_nor_replace_nor_renew(mq, store):
    await mq.publish("order", 1)
    [old] = await claim(store, lease_ms=1)
    [new] = await eventually(lambda: claim(store))
    assert (old.interruptions, new.interruptions) == (0, 1)

    stale = Request(INBOX, [old.lease], [Successor(old.lease, 0, True, b"stale")], [old.lease])
    assert (await store.exchange(stale)).lost == [old.lease]
    assert await store.holds([old.lease, new.lease]) == {new.lease}
    await store.exchange(Request(INBOX, renewals=[new.lease]))
    assert [copy.record for copy in await claim(store)] == [new.record]


async def test_repeating_a_replacement_leaves_the_successor_alone(mq, store):
    await mq.publish("order", 1)
    [first] = await claim(store)
    request = Request(
        INBOX, successors=[Successor(first.lease, 0, False, b"next")], claims=9, lease_ms=60_000
    )
    [second] = (await store.exchange(request)).claimed
    assert (second.record, second.interruptions) == (b"next", 0)
    assert (await store.exchange(replace(request, token=request.token + 1))).claimed == []
    assert await store.holds([second.lease]) == {second.lease}


async def test_a_lost_lease_cannot_replace_beside_the_one_that_took_over(mq, store):
    await mq.publish("order", 1)
    [old] = await claim(store, lease_ms=1)
    [new] = await eventually(lambda: claim(store))
    stale = Successor(old.lease, 0, False, b"stale")
    successors = [stale, Successor(new.lease, 0, False, b"next"), stale]
    await store.exchange(Request(INBOX, successors=successors))
    assert [copy.record for copy in await claim(store)] == [b"next"]


async def test_repeating_a_dead_lettering_after_a_cancel_keeps_the_letter(mq, store):
    await mq.publish("order", 1, key="7")
    [copy] = await claim(store)
    request = Request(INBOX, successors=[Successor(copy.lease, 0, True, copy.record)])
    await store.exchange(request)
    await mq.cancel("order", key="7")
    await store.exchange(request)
    assert [group.dead for group in (await Admin(mq).stats()).groups] == [1]

    await store.exchange(Request(INBOX, successors=[Successor(copy.lease, 0, False, copy.record)]))
    assert [(group.ready, group.dead) for group in (await Admin(mq).stats()).groups] == [(0, 0)]


async def test_of_four_workers_one_is_killed_and_nothing_is_lost(site, mq):
    await declare(mq)
    victim = site.process("run", "tests.apps.journal:worker")
    await mq.publish_many(Outgoing("order", {"n": n, "sleep": 600}) for n in range(400))
    await eventually(lambda: len(site.journal("start")) == 8)
    others = [await site.record() for _ in range(3)]
    victim.send_signal(signal.SIGKILL)
    await eventually(lambda: sum(len(other.bodies) for other in others) >= 400)
    assert sorted(body["n"] for other in others for body in other.bodies) == list(range(400))


async def test_a_publish_tells_sleeping_workers_how_long_to_wait(site, mq, store):
    notices = []
    listener = asyncio.create_task(store.listen(lambda *notice: notices.append(notice)))
    try:
        await eventually(lambda: notices == [(None, 0)])
        await (await site.client()).publish("order", 1, delay="8s")
        await eventually(lambda: notices[1:])
    finally:
        listener.cancel()
        await asyncio.gather(listener, return_exceptions=True)
    topic, wait_ms = notices[1]
    assert topic == "order" and 0 < wait_ms <= 8000


async def test_large_messages_are_claimed_a_few_at_a_time(mq, store):
    body = os.urandom(2**20)
    await mq.publish_many(Outgoing(Topic("order", bytes), body) for _ in range(7))
    assert [len(await claim(store)) for _ in range(2)] == [BATCH_BYTES // len(body), 3]


async def test_a_record_that_cannot_be_read_goes_to_dead_letters_whole(site, mq, store):
    await store.write([], [NewMessage("order", None, 0, b"\xff junk")])
    seen = await site.record()
    [letter] = await wait_for_dead(mq, 1)
    assert letter.body == b"\xff junk"
    assert await seen.up_to_now(mq) == []


async def test_counts_follow_a_message_through_each_state(mq, store):
    await mq.publish_many(Outgoing("order", 0, delay=delay) for delay in [None] * 5 + ["30s", "2h", "999d"])
    await mq.publish("other", 0)
    await asyncio.sleep(0.01)
    await declare(mq, "b")
    _, retried, dead = await claim(store, 3)
    successors = [Successor(retried.lease, 300_000, False, b""), Successor(dead.lease, 0, True, b"")]
    await store.exchange(Request(INBOX, successors=successors))

    stats = await Admin(mq).stats()
    assert (stats.waiting, stats.waiting_by_topic) == (4, {"order": 4})
    assert list(stats.waiting_by_time_left.values()) == [1, 1, 0, 1, 0, 1]
    assert (stats.parked, stats.parked_by_topic) == (1, {"other": 1})
    assert [(group.group, group.ready, group.dead) for group in stats.groups] == [("a", 2, 1), ("b", 0, 0)]


async def test_removing_a_group_discards_its_backlog_and_no_one_elses(site, mq, store):
    await mq.publish_many(Outgoing("order", "a's own") for _ in range(1200))
    await asyncio.sleep(0.01)
    await declare(mq, "b")
    await mq.publish_many(Outgoing("order", "shared", key=str(n)) for n in range(600))
    await Admin(mq).unsubscribe(*INBOX)
    assert await mq._session.backend.admin.inboxes() == [Inbox("b", "order")]

    b = await site.record("b")
    await b.wait_for(600)
    assert await b.up_to_now(mq) == ["shared"] * 600
    assert await (await site.record("a")).up_to_now(mq) == []


async def test_a_worker_declares_its_group_again_if_it_is_removed(site, mq):
    seen = await site.record()
    await Admin(mq).unsubscribe(*INBOX)
    await mq.publish("order", "after")
    assert await seen.wait_for(1) == ["after"]


async def test_dead_letters_come_oldest_first_across_batches(mq, store):
    await mq.publish_many(Outgoing("order", n) for n in range(700))
    while copies := await claim(store, 300):
        await store.exchange(
            Request(INBOX, successors=[Successor(c.lease, 0, True, c.record) for c in copies])
        )
    bodies = []
    async for page in mq._session.backend.admin.dead_letters(INBOX):
        for letter in page:
            bodies.append(int(letter.envelope.body))
            if bodies[-1]:
                letter.ack()
            else:
                await letter.replace(replace(letter.envelope, error=None))
    assert bodies == list(range(700))
    [group] = (await Admin(mq).stats()).groups
    assert (group.ready, group.dead) == (1, 0)


async def test_a_cancel_that_races_with_copying_reaches_every_copy(site, mq, store):
    await declare(mq, "b")
    await mq.publish_many(Outgoing("order", n, key=str(n)) for n in range(300))

    async def cancel_all():
        for start in range(0, 300, 10):
            await asyncio.gather(*(mq.cancel("order", key=str(n)) for n in range(start, start + 10)))

    async def claim_all(rival):
        while await claim(rival._session.backend._store):
            pass

    await asyncio.gather(cancel_all(), claim_all(await site.client()), claim_all(await site.client()))
    assert [group.ready for group in (await Admin(mq).stats()).groups] == [0, 0]


async def test_a_newer_format_is_refused(site, store, target):
    if target.name == "redis":
        await store._server.call("HSET", f"{store._server.prefix}meta", "version", 99)
    else:
        await store._db.run([Statement(f"UPDATE {store._db.schema} SET version = 99")], "write")
    with pytest.raises(ConfigurationError, match="upgrade mqdelay"):
        await site.client()


async def test_the_doctor_sees_a_wrong_clock(site, mq):
    assert {finding.level for finding in await mq._session.backend.admin.diagnose()} == {"ok"}
    behind = await site.client(clock=lambda: 0)
    [warning] = [
        finding for finding in await behind._session.backend.admin.diagnose() if finding.level != "ok"
    ]
    assert "ahead of this machine" in warning.text


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("memory://?keys=redis://localhost", "keeps its own keys"),
        ("sqlite:///x.db?keys=redis://localhost", "keeps its own keys"),
        ("sqlite:///x.db?lease=10", "takes a duration"),
        ("sqlite:///x.db?lease=5ms", "at least 1s"),
        ("sqlite://x.db", "name a file"),
        ("sqlite:///:memory:", "use memory://"),
        ("postgresql://localhost/db?ssl=1", "no option 'ssl'"),
        ("redis://localhost/zero", "database's number"),
        ("redis://localhost?wake=poll", "timer or expiry"),
        ("redis://localhost?ssl_cert_reqs=none", "no option 'ssl_cert_reqs'"),
        ("rediss://localhost?ssl_ca_certs=/no/such/file", "a file that exists"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        Client(url)


@pytest.mark.parametrize(
    "record",
    [
        b'{"id":7,"due":0,"type":""}\n1',
        b'{"id":"7","due":1e30,"type":""}\n1',
        b'{"id":"7","due":0,"type":"","attempt":"two"}\n1',
        b'{"id":"7","due":0,"type":"","headers":[]}\n1',
        b"[]",
    ],
)
async def test_a_record_with_a_wrong_field_goes_to_dead_letters_whole(site, mq, store, record):
    await store.write([], [NewMessage("order", None, 0, record)])
    seen = await site.record()
    assert [letter.body for letter in await wait_for_dead(mq, 1)] == [record]
    assert seen.worker.healthy


async def test_a_worker_is_unhealthy_while_a_background_task_crashes_and_then_recovers(
    site, mq, store, monkeypatch, caplog
):
    seen = await site.record()
    with monkeypatch.context() as broken:
        broken.setattr(type(store), "exchange", lambda *_: 1 / 0)
        await mq.publish("order", "kept")
        await eventually(lambda: not seen.worker.healthy)
    assert await seen.wait_for(1) == ["kept"]
    await eventually(lambda: seen.worker.healthy)
    assert caplog.text.count("ZeroDivisionError") == 1


async def test_groups_that_a_wipe_removed_all_get_what_is_published_after_it(site, mq, store, target):
    finish = asyncio.Event()
    quick = await site.record("a")
    busy = await site.record("b", concurrency=1, act=lambda message: finish.wait())
    await mq.publish("order", "before")
    await asyncio.gather(quick.wait_for(1), busy.wait_for(1))
    if target.name == "redis":
        await store._server.call("FLUSHALL")
    else:
        await store._db.run(
            [Statement(f"DELETE FROM {t}") for t in (store._inboxes, store._messages)], "write"
        )
    await mq.publish_many(Outgoing("order", n) for n in range(20))
    await quick.wait_for(21)
    finish.set()
    assert await busy.wait_for(21) == ["before", *range(20)]
