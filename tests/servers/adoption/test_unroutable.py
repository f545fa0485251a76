"""What the broker does with unroutable messages when no process of ours makes the last hop."""

import asyncio
import itertools
import secrets
import shlex
import signal
import string
import uuid
from urllib.parse import quote

import aio_pika
import pytest

from mqdelay import BlockingClient, Client, ConfigurationError, InvalidArgument, Outgoing, Unsupported
from mqdelay._contract.setup import Forwarding
from mqdelay.admin import Admin, BlockingAdmin, KeptStats, KeptTally
from mqdelay.backends.rabbitmq.sending import forwarder_choice
from tests.servers.adoption.programs import PROGRAMS
from tests.servers.adoption.theirs import vhost
from tests.support import eventually
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.usefixtures("broker_alone")
everywhere = pytest.mark.targets(*LADDERS)
once = pytest.mark.targets("rabbitmq-4.3")

WAYS = ["client", "aio-pika", "pika"]
STALLING = 260  # More than a forwarder has slots for, even with docker/advanced.config.
SLUGS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[6:], repeat=2)]


async def publisher(site, theirs, way, url=None, unroutable="keep"):
    """A new process's worth of `publish(keys)`, with a short delay."""
    url = url or site.url
    if way == "client":
        mq = await site.client(with_options(url, exchange="events", unroutable=unroutable), timeout="1m")
        return lambda keys: mq.publish_many(Outgoing(key, 0, delay="10ms") for key in keys)
    if way == "bridge":
        backend = (await site.client(url))._session.backend
        await site.enter_async_context(backend.bridge(Forwarding("events", unroutable, "delayed")))
        return lambda keys: asyncio.gather(*(theirs.publish("delayed", b"0", key, 10) for key in keys))
    program, options = PROGRAMS[way](), {"delay": "10ms", "unroutable": unroutable, "timeout": "1m"}
    await program.open(site, url)
    return lambda keys: asyncio.gather(*(program.publish(b"0", key=key, **options) for key in keys))


def shops(event, count):
    return [f"shop.{number}.{event}" for number in range(count)]


def forwarders(server, site):
    names = [queue["name"] for queue in server.api("GET", f"queues/{vhost(site.url)}?disable_stats=true")]
    return sorted(name.removeprefix("mqdelay.out.") for name in names if name.startswith("mqdelay.out."))


async def keys_of(got, count):
    await got.wait_for(count)
    return sorted(message.routing_key for message in got)


@pytest.fixture
def managed_url(site, server):
    return with_options(site.url, management=server.management_url)


@pytest.fixture
async def admin(site, managed_url):
    return Admin(await site.client(managed_url))


@once
@pytest.mark.parametrize("way", WAYS)
async def test_unroutable_messages_hold_up_no_other_kind(site, server, theirs, way):
    await theirs.exchange()
    got, publish = await theirs.listen(key="shop.*.late"), await publisher(site, theirs, way)
    await publish(shops("idle", STALLING))
    await publish(shops("late", 100))
    assert await keys_of(got, 100) == sorted(shops("late", 100))
    # The same for every way. They share no queue, so on 4.0 the stalled one pins no log of the other's.
    assert set(forwarders(server, site)) - {"events"} == {"events:shop.*.idle", "events:shop.*.late"}


@once
async def test_ids_in_keys_make_one_forwarder(site, server, theirs):
    await theirs.exchange()
    got, publish = await theirs.listen(), await publisher(site, theirs, "client")
    ids = [*range(400), *(uuid.uuid4() for _ in range(300)), *(secrets.token_hex(8) for _ in range(300))]
    await publish(f"user.{id}.reminder" for id in ids)
    await got.wait_for(1000)
    assert forwarders(server, site) == ["events:user.*.reminder"]


@once
async def test_choosing_a_forwarder_keeps_a_round_delay_in_one_rung(site, server, theirs):
    await theirs.exchange()
    mq = await site.client(with_options(site.url, exchange="events"))
    await mq.publish_many(Outgoing(key, 0, delay="30m") for key in SLUGS[:3])
    queues = server.api("GET", f"queues/{vhost(site.url)}?disable_stats=true")
    assert [queue["name"] for queue in queues if ".wait." in queue["name"]] == ["mqdelay.wait.30m"]


@everywhere
async def test_words_as_ids_are_capped_across_processes(site, server, theirs, monkeypatch):
    monkeypatch.setattr(forwarder_choice, "PATTERN_SLOTS", range(3))
    monkeypatch.setattr(forwarder_choice, "OUTLINE_SLOTS", range(3, 6))
    await theirs.exchange()
    got = await theirs.listen(key="user.#")
    processes = [await publisher(site, theirs, way) for way in WAYS]
    await asyncio.gather(
        *(publish([f"user.{slug}.due" for slug in SLUGS[n:80:3]]) for n, publish in enumerate(processes))
    )
    await got.wait_for(80)
    before = forwarders(server, site)
    assert len(before) == 3 + 1 and "events:user.#.due" in before

    restarted = await publisher(site, theirs, "client")
    await restarted(f"user.{slug}.due" for slug in SLUGS[:160])
    assert forwarders(server, site) == before
    await restarted(shops("idle", STALLING))  # Later kinds are still kept apart.
    await restarted(["user.7.late", *(f"user.{slug}" for slug in SLUGS[:20])])
    await got.wait_for(80 + 160 + 21)
    assert set(forwarders(server, site)) - set(before) == {
        "events",
        "events:shop.#.idle",
        "events:user.#.late",
    }


@once
async def test_a_burst_of_new_kinds_is_stored_at_the_real_cap(site, server, theirs):
    await theirs.exchange()
    got, publish = await theirs.listen(), await publisher(site, theirs, "client")
    await publish(f"{slug}.order.{slug}" for slug in SLUGS)
    await got.wait_for(len(SLUGS))
    assert len(forwarders(server, site)) == 49


@once
@pytest.mark.parametrize("way", ["client", "aio-pika"])
async def test_a_user_who_may_not_configure_uses_what_was_set_up(site, server, theirs, command, way):
    await theirs.exchange()
    got = await theirs.listen(key="shop.*.late")
    await command("setup", "--to", "events", "--topic", "shop.1.late")
    name, rights = vhost(site.url), {"configure": "^$", "write": r"^mqdelay\.", "read": r"^mqdelay\."}
    server.api("PUT", f"users/{name}", {"password": "secret", "tags": ""})
    server.api("PUT", f"permissions/{name}/{name}", rights)
    publish = await publisher(site, theirs, way, site.url.replace("guest:guest", f"{name}:secret"))
    await publish(shops("idle", STALLING))
    await publish(shops("late", 10))
    await got.wait_for(10)
    assert forwarders(server, site) == ["events", "events:shop.*.late"]


@everywhere
async def test_drop_loses_nothing_while_the_exchange_is_missing(site, theirs):
    await theirs.exchange()
    got, publish = (
        await theirs.listen(key="wanted"),
        await publisher(site, theirs, "client", unroutable="drop"),
    )
    await publish(["unwanted", "wanted"])
    await got.wait_for(1)
    await theirs.channel.exchange_delete("events")
    await publish(["unwanted", "wanted"])

    async def parked():
        return await theirs.depth("mqdelay.parked") >= 2

    await eventually(parked)
    await theirs.exchange()
    await theirs.queue("listener", "events", "wanted")
    assert await keys_of(got, 2) == ["wanted", "wanted"]
    await theirs.wait_for_depth("mqdelay.parked", 0)


@once
async def test_a_release_sends_on_what_drop_parked_when_no_publisher_is_left(site, theirs, admin):
    await theirs.exchange()
    async with Client(with_options(site.url, exchange="events", unroutable="drop")) as mq:
        await mq.publish_many(Outgoing(key, 0, delay="2s") for key in ("wanted", "unwanted"))
        await theirs.channel.exchange_delete("events")
    await theirs.wait_for_depth("mqdelay.parked", 2)
    await theirs.exchange()
    got = await theirs.listen(key="wanted")
    assert any("mqdelay kept release events" in (finding.fix or "") for finding in await admin.doctor())
    assert await admin.release_kept("events") == KeptTally(1, 1, 0)
    assert await keys_of(got, 1) == ["wanted"]
    assert await theirs.depth("mqdelay.parked") == 0


@pytest.mark.targets("rabbitmq-3.10", "rabbitmq-4.3")  # The upgrade test does this on 4.0.
async def test_kept_messages_are_counted_released_and_discarded(site, server, theirs, admin):
    await theirs.exchange(type="direct")
    mine = {"pattern": "^events$", "definition": {"max-length": 10**6}, "apply-to": "all"}
    server.api("PUT", f"policies/{vhost(site.url)}/mine", mine)
    got, publish = await theirs.listen(key="shop.ff0.idle"), await publisher(site, theirs, "client")
    await publish([*shops("idle", STALLING), "shop.ff0.idle", "later", "later"])

    async def counted():
        return (stats := await admin.stats()).kept == STALLING + 3 and stats.kept_by_kind

    kinds = [KeptStats("events", "later", 2), KeptStats("events", "shop.*.idle", STALLING + 1)]
    assert await eventually(counted) == kinds
    assert await admin.discard_kept("events", keys="shop.*") == KeptTally(0, STALLING, 2)
    assert await keys_of(got, 1) == ["shop.ff0.idle"]  # It was only held up.
    assert (await admin.stats()).kept_by_kind == [KeptStats("events", None, 2, set_aside=True)]

    later = await theirs.listen(key="later", name="later")
    assert await admin.release_kept("events") == KeptTally(2, 0, 0)
    assert await keys_of(later, 2) == ["later", "later"]
    assert (later[0].exchange, (await admin.stats()).kept, len(got)) == ("events", 0, 1)
    assert [policy["name"] for policy in server.api("GET", f"policies/{vhost(site.url)}")] == ["mine"]


@once
async def test_the_command_releases_what_is_kept_for_the_default_exchange(
    site, server, theirs, command, managed_url
):
    mq = await site.client(with_options(site.url, exchange=""))
    await theirs.queue("inbox.0")
    await mq.publish("inbox.0", 0)
    forwarder = f"queues/{vhost(site.url)}/{quote('mqdelay.out.:inbox.*')}"
    await eventually(lambda: server.api("GET", forwarder).get("messages_dlx") == 0)  # It will be out of date.
    await mq.publish_many(Outgoing(key, 0) for key in ("inbox.1", "inbox.2", "inbox.3"))
    assert "still kept 3" in await command("kept", "release", "", url=managed_url)
    screen = " ".join((await command("stats", url=managed_url)).split())  # Other rows set the widths.
    assert "(default exchange) (set aside) 3" in screen and "Kept: " in screen
    await theirs.queue("inbox.2")
    assert "--yes" in await command("kept", "discard", "", url=managed_url, status=2)
    said = await command("kept", "discard", "", "--yes", url=managed_url)
    assert said == "Delivered 1, discarded 2, still kept 0\n"
    assert await keys_of(await theirs.consume("inbox.2"), 1) == ["inbox.2"]


@once
async def test_a_killed_release_is_reported_and_the_next_ends_under_traffic(
    site, server, theirs, admin, managed_url
):
    mq, policies = await site.client(with_options(site.url, exchange="")), f"policies/{vhost(site.url)}"
    await theirs.queue("inbox.1")
    got = await theirs.consume("inbox.1")
    await mq.publish("inbox.2", "kept")
    killed = site.process("kept", "release", "", url=managed_url)
    await eventually(lambda: server.api("GET", policies))
    killed.send_signal(signal.SIGSTOP)  # Or it could finish first.
    await theirs.wait_for_depth("mqdelay.kept.", 1)  # A policy is listed before it has taken effect.
    killed.kill()
    await mq.publish("inbox.1", 0)
    await theirs.wait_for_depth("mqdelay.kept.", 2)
    fixes = {finding.text: finding.fix for finding in await admin.doctor()}
    assert "kept release ''" in fixes["Messages set aside for exchange '': 2"]
    assert any("has not finished" in text for text in fixes)

    releasing, sent = asyncio.create_task(admin.release_kept("")), 1
    while not releasing.done():
        await mq.publish("inbox.1", sent)
        sent += 1
        await asyncio.sleep(0.1)
    assert (releasing.result().left, server.api("GET", policies)) == (1, [])
    assert len(set(await got.wait_for(sent))) == sent


@once
async def test_doctors_alternate_exchange_keeps_every_message_apart(
    site, server, theirs, command, admin, managed_url
):
    events = await theirs.exchange(type="direct")
    got, publish = await theirs.listen(key="shop.999.idle"), await publisher(site, theirs, "client")
    await publish([*shops("idle", STALLING), "shop.999.idle"])

    async def fixes():
        return [f.fix for f in await admin.doctor() if f.level == "fault" and "alternate exchange" in f.fix]

    [fix] = await eventually(fixes)
    setup, policy, release = (shlex.split(text)[1:] for text in fix.split("`")[-6::2])
    await command(*setup)
    await asyncio.to_thread(server.ctl, *policy)
    await command(*release, url=managed_url)
    await got.wait_for(1)
    await theirs.wait_for_depth("mqdelay.kept.events", STALLING)
    returned = await events.publish(aio_pika.Message(b"theirs"), "nowhere", mandatory=True)
    assert returned.delivery.reply_text == "NO_ROUTE"

    def discard_without_the_api():
        with BlockingClient(site.url) as mq:
            return BlockingAdmin(mq).stats().kept, BlockingAdmin(mq).discard_kept("events")

    kept, tally = await asyncio.to_thread(discard_without_the_api)
    assert (kept, tally.discarded) == (None, STALLING)
    assert "were not reached" in tally.note


@once
async def test_a_wrong_exchange_is_not_taken_for_nothing_kept(theirs, admin):
    await theirs.exchange()
    with pytest.raises(ConfigurationError, match="'evnts' does not exist"):
        await admin.release_kept("evnts")
    with pytest.raises(InvalidArgument, match="nothing is kept"):
        await admin.discard_kept("events")


@pytest.mark.targets("memory")
async def test_other_backends_keep_nothing(mq):
    assert (await Admin(mq).stats()).kept == 0
    with pytest.raises(Unsupported, match="only RabbitMQ"):
        await Admin(mq).release_kept("events")
