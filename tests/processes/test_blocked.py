"""Handlers that hold the GIL or deadlock the event loop, beside a worker that is well."""

import asyncio
import os
import time
from dataclasses import replace
from functools import partial

import pytest

from harness import Proxy
from mqdelay import Outgoing, Unavailable
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.leases.store import Request
from tests.support import Recorder, dead_letters, declare, eventually, wait_for_dead

STORES = ("sqlite", "postgres", "redis")


def impatient(url):
    return url.replace("lease=3s", "lease=1s") if "lease=" in url else f"{url}?heartbeat=1"


async def is_empty(mq):
    [group] = (await Admin(mq).stats("a", "order")).groups
    return not group.ready


@pytest.mark.parametrize("body", [{}, {"sleep": 1}, {"reject": True}], ids=["ends", "goes on", "fails"])
@pytest.mark.targets(*STORES)
async def test_a_run_that_lost_its_lease_counts(site, mq, body):
    await declare(mq)
    site.process("run", "tests.apps.journal:plain_worker", url=impatient(site.url))
    os.mkfifo(pipe := site.folder / "go")
    await mq.publish("order", {**body, "gil_until": str(pipe)}, key="7")
    await eventually(lambda: site.journal("start"))
    rival = await site.record(act=lambda message: asyncio.Event().wait())
    await rival.wait_for(1)
    site.callback(os.close, os.open(pipe, os.O_RDWR))

    if "reject" in body:
        assert [letter.error for letter in await wait_for_dead(mq, 1)] == ["Reject: no"]
    else:
        [subscription] = [consumer._subscription for consumer in rival.worker._consumers]
        await eventually(lambda: not subscription._held)
        assert await is_empty(mq) and await dead_letters(mq) == []
    assert (len(site.journal("start")), len(rival.bodies)) == (1, 1)


@pytest.mark.targets("rabbitmq-4.3")
async def test_a_run_that_lost_its_connection_counts_when_its_message_comes_back(site, mq):
    await declare(mq)
    site.process("run", "tests.apps.journal:plain_worker", url=impatient(site.url))
    await mq.publish("order", {"gil": 5})
    await eventually(lambda: site.journal("end"))
    await mq.publish("order", {}, delay="1s")
    await eventually(lambda: len(site.journal("end")) == 2)
    assert [entry["body"] for entry in site.journal("start")] == [{"gil": 5}, {}]
    assert await is_empty(mq)


@pytest.mark.targets(*STORES, "rabbitmq-4.3")
async def test_what_a_deadlocked_worker_has_not_started_goes_to_another(site, mq, target):
    await declare(mq)
    await mq.publish("order", {"n": 0, "deadlock": True})
    await mq.publish_many(Outgoing("order", {"n": n}) for n in range(1, 50))
    site.process("run", "tests.apps.journal:wide_worker", url=impatient(site.url))
    await eventually(lambda: site.journal("start"))
    rival = await site.record()
    await eventually(lambda: {body["n"] for body in rival.bodies} >= set(range(1, 50)))
    if target.name in STORES:
        assert len(await rival.up_to_now(mq, "1s")) == 49


@pytest.mark.targets("sqlite")
async def test_what_was_released_during_a_block_runs_once_when_the_block_ends(site, mq):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(20))
    url = impatient(site.url)
    seen = await site.record(url=url, act=lambda message: message.body == 0 and time.sleep(2))
    await seen.wait_for(20)
    assert sorted(await seen.up_to_now(mq, "1s")) == list(range(20))


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.targets("sqlite")
async def test_only_a_worker_that_has_restarted_takes_two_lost_leases_for_crashes(site, mq, restarted):
    await declare(mq)
    store, finish = mq._session.backend._store, asyncio.Event()
    seen = Recorder(act=lambda message: finish.wait(), concurrency=1)
    if not restarted:
        await site.run(seen.worker)
        await mq.publish("order", "keeps it busy")
        await seen.wait_for(1)
    suspect = replace(mq._session.seal(Outgoing("order", "suspect")), interruptions=5)
    await mq._session.send(suspect)
    for _ in range(2):
        await eventually(partial(claim_for_a_moment, store))
    finish.set()
    if restarted:
        await site.run(seen.worker)
        assert "worker died 7 times" in (await wait_for_dead(mq, 1))[0].error
    else:
        assert await seen.wait_for(2) == ["keeps it busy", "suspect"]


async def claim_for_a_moment(store):
    return (await store.exchange(Request(Inbox("a", "order"), claims=1, lease_ms=1))).claimed


@pytest.mark.targets("postgres", "redis")
async def test_a_claim_whose_answer_is_lost_is_made_again(site, mq, monkeypatch):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(5))
    proxy = site.enter_context(Proxy(site.url.replace("lease=3s", "lease=1h")))
    client = await site.client(proxy.url)
    store, lost = client._session.backend._store, []
    exchange = store.exchange

    async def lose_the_first_answer(request):
        reply = await exchange(request)
        if reply.claimed and not lost:
            lost.extend(reply.claimed)
            proxy.cut()
            raise Unavailable("connection reset")
        assert not any(copy.interruptions for copy in reply.claimed)
        return reply

    monkeypatch.setattr(store, "exchange", lose_the_first_answer)
    seen = Recorder()
    async with seen.worker.running(client):
        assert sorted(await seen.wait_for(5)) == list(range(5))
    assert len(lost) == 5


@pytest.mark.targets(*STORES)
async def test_undoing_a_claim_leaves_other_claims_alone(mq):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n) for n in range(700))
    store = mq._session.backend._store
    other, lost, again = (Request(Inbox("a", "order"), claims=n, lease_ms=60_000) for n in (300, 400, 500))
    kept = {copy.lease for copy in (await store.exchange(other)).claimed}
    taken = [copy.record for copy in (await store.exchange(lost)).claimed]
    await store.undo_claim(lost)
    assert [copy.record for copy in (await store.exchange(again)).claimed] == taken
    assert await store.holds(list(kept)) == kept
