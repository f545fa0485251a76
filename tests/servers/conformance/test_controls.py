"""What each backend keeps for a group besides messages: its pauses, and who leads a limited topic."""

import asyncio
import time

import pytest

from harness.proxy import Proxy
from mqdelay._client.client import session_of
from mqdelay._contract.controls import Pause
from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases import controls as store_controls
from mqdelay.backends.rabbitmq.controls import leads, watch
from tests.support import eventually

ORDER, OTHER = Inbox("a", "order"), Inbox("a", "other")
HOUR = 3_600_000


@pytest.fixture
def connect(site):
    async def connect(url=None):
        return session_of(await site.client(url)).use().controls

    return connect


@pytest.fixture
def short_leads(monkeypatch):
    monkeypatch.setattr(store_controls, "LEAD_SECONDS", 1.0)
    monkeypatch.setattr(store_controls, "_LEAD_MARGIN_SECONDS", 0.1)
    monkeypatch.setattr(leads, "LEAD_SECONDS", 1.0)


def in_hours(pauses):
    return {(p.topic, p.throttled): p.left_ms and round(p.left_ms / HOUR) for p in pauses}


async def test_a_pause_replaces_the_last_and_a_throttle_never_shortens_one(connect):
    controls = await connect()
    assert await controls.pauses("a") == []
    await controls.resume("a", None)

    for pause in [Pause("order", None), Pause("order", HOUR), Pause(None, HOUR), Pause(None, None)]:
        await controls.pause("a", pause)
    for hours in (2, 3, 1):
        await controls.pause("a", Pause("order", hours * HOUR, throttled=True))
    await controls.pause("a", Pause("other", None))
    await controls.pause("a", Pause("other", 1))
    await controls.pause("b", Pause("order", None))
    await asyncio.sleep(0.01)

    assert in_hours(await controls.pauses("a")) == {
        ("order", False): 1,
        ("order", True): 3,
        (None, False): None,
    }
    await controls.resume("a", "order")
    assert await controls.pauses("a") == [Pause(None, None)]
    await controls.pause("a", Pause("other", None))
    await controls.resume("a", None)
    assert await controls.pauses("a") == []
    assert await controls.pauses("b") == [Pause("order", None)]
    await controls.remove("b")
    assert await controls.pauses("b") == []


async def test_every_watcher_is_told_of_a_change_without_having_to_look(site, connect, monkeypatch):
    monkeypatch.setattr(store_controls, "_LOOK_EVERY_SECONDS", 1000)
    monkeypatch.setattr(watch, "_COUNT_EVERY_SECONDS", 1000)
    operator, seen = await connect(), [None] * 3
    await operator.pause("a", Pause("other", None))

    async def start(n):
        watching = await (await connect()).watch("a", lambda pauses: seen.__setitem__(n, in_hours(pauses)))
        site.push_async_callback(watching.close)

    await asyncio.gather(*map(start, range(3)))
    assert seen == [{("other", False): None}] * 3

    await operator.resume("a", "other")
    await eventually(lambda: seen == [{}] * 3, 20)
    await operator.pause("a", Pause("order", HOUR, throttled=True))
    await eventually(lambda: seen == [{("order", True): 1}] * 3, 20)


async def test_one_process_at_a_time_leads_a_topic(connect, short_leads):
    rivals = [await connect() for _ in range(3)]

    async def race():
        return [lead for lead in await asyncio.gather(*(r.try_lead(ORDER) for r in rivals)) if lead]

    async def outlast_a_term():
        [lead] = await eventually(race)
        await asyncio.sleep(1.3)
        others, led = await race(), await rivals[0].led([ORDER, OTHER])
        if lead.held:
            assert (others, led) == ([], {ORDER})
            return lead
        for one in (lead, *others):  # A pause of the process rightly ends so short a lead.
            await one.release()
        return None

    lead = await eventually(outlast_a_term)
    assert await rivals[0].try_lead(OTHER)

    await lead.release()
    assert not lead.held
    [_] = await eventually(race)


@pytest.mark.targets("rabbitmq-4.3", "redis", "postgres")
async def test_a_leader_that_is_cut_off_knows_before_another_takes_over(site, connect, short_leads):
    standby = await connect()
    with Proxy(site.url) as proxy:
        leader = await connect(proxy.url)

        async def lead_beside_the_standby():
            if lead := await leader.try_lead(ORDER):
                other = await standby.try_lead(ORDER)
                if lead.held:
                    assert not other
                    return lead
                for one in filter(None, (lead, other)):  # A slow start rightly ends so short a lead.
                    await one.release()
            return None

        lead = await eventually(lead_beside_the_standby)
        proxy.stall()
        await eventually(lambda: standby.try_lead(ORDER), 15)
        assert not lead.held
        proxy.cut()
        proxy.heal()


@pytest.mark.targets("sqlite")
async def test_a_leader_that_was_frozen_knows_as_it_wakes(connect, short_leads):
    lead = await (await connect()).try_lead(ORDER)
    time.sleep(1)
    assert not lead.held
