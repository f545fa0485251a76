"""RocketMQ deletes by age, so workers store their group's dead letters anew."""

import asyncio
from dataclasses import replace

import pytest

from mqdelay._model.envelope import Envelope, Inbox
from mqdelay.backends.rocketmq import keeper
from tests.support import Recorder, dead_letters, eventually

pytestmark = pytest.mark.targets("rocketmq")


async def stored_times(mq):
    async for letters in mq._session.backend.admin.dead_letters(Inbox("a", "order")):
        times = [letter.stored_ms for letter in letters]
    return times


async def test_workers_renew_every_dead_letter_and_merge_second_copies(site, mq, monkeypatch):
    backend, count = mq._session.backend, 100
    letter = Envelope("", "order", b"1", 1_000, "application/json", {"tenant": "é"}, error="Reject")
    letters = [replace(letter, id=f"{n:03}") for n in range(count)]
    # As crashes leave them: one copy beside the first, and one far behind it.
    for one in [letters[0], *letters, letters[1]]:
        await backend._publisher.publish(one, "a")
    await asyncio.sleep(3)
    old_until_ms = backend._proxy.clock.now_ms()

    renewed, put_back = [], keeper.put_back

    async def watch(batch):
        await put_back(batch)
        renewed.append([lease.envelope.id for lease in batch])

    monkeypatch.setattr(keeper, "put_back", watch)
    monkeypatch.setattr(keeper, "_OLD_SECONDS", 2.5)
    monkeypatch.setattr(keeper, "_FIRST_SWEEP_SECONDS", 0)
    seen = Recorder()
    async with seen.worker.running(mq):
        await eventually(lambda: len({id for batch in renewed for id in batch}) == count)
        await asyncio.sleep(0.5)
    times = await stored_times(mq)
    assert len(times) == count
    assert min(times) >= old_until_ms

    # Two workers that never pause, and stop in the middle of a sweep.
    renewed.clear()
    monkeypatch.setattr(keeper, "_SWEEP_EVERY_SECONDS", 0)
    async with seen.worker.running(mq), Recorder().worker.running(await site.client()):
        await eventually(lambda: sum(map(len, renewed)) > 5 * count)
    left = await dead_letters(mq)
    assert sorted((one.id, one.error, one.headers) for one in left) == [
        (one.id, one.error, one.headers) for one in letters
    ]
    assert seen.messages == []


async def test_a_slow_sweep_does_not_take_its_own_copy_for_a_second_one(site, mq, monkeypatch):
    letter = Envelope("1", "order", b"1", 1_000, "application/json", {}, error="Reject")
    await mq._session.backend._publisher.publish(letter, "a")
    await asyncio.sleep(2)
    batches, put_back = [], keeper.put_back

    async def slowly(batch):
        await put_back(batch)
        batches.append(batch)
        await asyncio.sleep(2.5 if len(batches) == 1 else 0)

    monkeypatch.setattr(keeper, "put_back", slowly)
    monkeypatch.setattr(keeper, "_OLD_SECONDS", 1)
    monkeypatch.setattr(keeper, "_FIRST_SWEEP_SECONDS", 0)
    async with Recorder().worker.running(mq):
        await eventually(lambda: len(batches) > 1)
    assert [letter.id for letter in await dead_letters(mq)] == ["1"]
