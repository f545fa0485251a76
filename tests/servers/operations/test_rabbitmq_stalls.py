"""The two ways in which a stock broker that is starting stalls a rung, each brought about on purpose."""

import asyncio
import re

from mqdelay import Outgoing
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.inspection.management import Management
from mqdelay.backends.rabbitmq.recovery import stalls
from tests.servers.operations.helpers import (
    command,
    ladders,
    managed,
    newest_rabbitmq,
    plain_channel,
    put_policy,
    vhost,
)
from tests.servers.rabbitmq.support import wait_for_depth
from tests.support import declare, eventually

COUNT = 40  # More than a rung has slots for.


async def fill_rung(site):
    mq = await site.client(clock=lambda: 1_700_000_000 * 10**9)  # It stands still, so all take one rung.
    await declare(mq)
    await mq.publish_many(Outgoing("order", n, delay="2s") for n in range(COUNT))


@ladders
async def test_a_worker_frees_what_fell_due_before_its_exchange_was_back(site, server, monkeypatch):
    monkeypatch.setattr(stalls, "_PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(stalls, "_LOOKS_AFTER_CONNECTING", 100)
    put_policy(server, site, {"max-length": 1000}, priority=3)
    caps_meanwhile, delete = set(), Management.delete_policy

    async def note_cap_and_delete(management, name):
        caps_meanwhile.add((await management.policies())[name]["definition"].get("max-length"))
        await delete(management, name)

    monkeypatch.setattr(Management, "delete_policy", note_cap_and_delete)
    with plain_channel(site) as channel:  # Connecting must not use up the delay.
        await fill_rung(site)
        channel.exchange_delete("mqdelay.level.10s")
    await wait_for_depth(site, "mqdelay.wait.2s", 0)
    await (await site.client()).publish("other", "declares the exchange again", delay="1h")

    site.url = managed(site.url, server)
    assert sorted(await (await site.record()).wait_for(COUNT)) == list(range(COUNT))
    await eventually(lambda: [p["name"] for p in server.api("GET", f"policies/{vhost(site)}")] == ["trap"])
    assert caps_meanwhile == {1000}


@newest_rabbitmq
async def test_a_policy_that_a_killed_worker_left_is_removed(site, server, monkeypatch):
    monkeypatch.setattr(stalls, "_PAUSE_SECONDS", 0.1)
    put_policy(server, site, {"dead-letter-strategy": "at-least-once"}, name="mqdelay.retry")
    site.url = managed(site.url, server)
    await site.record()
    await eventually(lambda: not server.api("GET", f"policies/{vhost(site)}"))


@newest_rabbitmq
async def test_what_the_next_queue_refused_is_counted_and_the_doctors_cure_frees_it(
    site, server, monkeypatch, caplog
):
    monkeypatch.setattr(stalls, "_PAUSE_SECONDS", 0.5)
    monkeypatch.setattr(stalls, "_LOOK_EVERY_SECONDS", 0)
    await declare(await site.client())
    with server.leaderless_queue(vhost(site), "mqdelay.ready.a:order"):
        mq = await site.client(clock=lambda: 1_700_000_000 * 10**9)
        await mq.publish_many(Outgoing("order", n, delay="100ms") for n in range(COUNT))
        await wait_for_depth(site, "mqdelay.wait.100ms", 0)
    site.url = managed(site.url, server)
    seen, admin = await site.record(), Admin(await site.client())

    async def all_are_counted():
        return (await admin.stats()).stalled == COUNT

    await eventually(all_are_counted)
    stats, doctor = await asyncio.gather(command(site.url, "stats"), command(site.url, "doctor"))
    assert f"Stalled: {COUNT}" in stats.stdout
    assert f"has not passed on {COUNT} due messages" in caplog.text
    assert doctor.returncode == 1 and not seen.messages

    [as_printed] = re.findall("rabbitmqctl eval '[^']*'", doctor.stdout)
    await asyncio.to_thread(server.exec, "sh", "-c", as_printed)
    assert sorted(await seen.wait_for(COUNT)) == list(range(COUNT))
