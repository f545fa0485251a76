"""What is particular to Redis: expiry events, memory, credentials and TLS."""

import asyncio
import re

import pytest
import redis
import trustme

from harness import Redis
from harness.base import free_port
from mqdelay import Client, ConfigurationError, Outgoing, PublishManyError, Refused
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.leases.store import BATCH_SIZE, NewMessage, Request
from tests.support import ROOT, Recorder, Site, declare, eventually, insist
from tests.targets import with_options

on_redis, on_expiry = pytest.mark.targets("redis"), pytest.mark.targets("redis-expiry")
TLS_PORT = 6380


class SecureRedis(Redis):
    def __init__(self, authority):
        tls = ["--tls-cert-file", "/server.pem", "--tls-key-file", "/server.pem", "--tls-auth-clients", "no"]
        super().__init__("--tls-port", str(TLS_PORT), *tls, "--requirepass", "p@ss")
        self.ports[TLS_PORT] = free_port()
        self.certificate = authority.issue_cert("localhost")

    def configure(self, container):
        super().configure(container)
        container.with_copy_into_container(
            self.certificate.private_key_and_cert_chain_pem.bytes(), "/server.pem"
        )


@pytest.fixture
def raw(server):
    """The driver. Settings that a test changes are put back."""
    with redis.Redis.from_url(server.url, socket_timeout=120) as raw:
        settings = raw.config_get("maxmemory", "maxmemory-policy", "appendonly", "notify-keyspace-events")
        yield raw
        for name, value in settings.items():
            raw.config_set(name, value)
        raw.flushall()


@on_expiry
async def test_a_message_whose_event_nobody_heard_is_delivered(site, mq, raw):
    await declare(mq)
    await mq.publish("order", "unheard", delay="200ms")
    await eventually(lambda: not raw.keys(f"{mq._session.backend._store._server.prefix}alarm:order"))
    assert await (await site.record()).wait_for(1) == ["unheard"]


@on_expiry
async def test_a_message_does_not_wait_for_its_event_among_many_expiring_keys(site, mq, raw):
    raw.eval("for n = 1, 200000 do redis.call('SET', 'other' .. n, '', 'EX', 3600) end", 0)
    seen = await site.record()
    await mq.publish("order", "on time", delay="1s")
    for alarm in raw.keys(f"{mq._session.backend._store._server.prefix}alarm:order"):
        raw.persist(alarm)  # However long the server takes to find it, it cannot be later than never.
    assert await seen.wait_for(1) == ["on time"]


@on_expiry
@pytest.mark.parametrize("flags", ["Kx", "Ex"])
async def test_an_expiry_event_wakes_its_topic(mq, raw, flags):
    raw.config_set("notify-keyspace-events", flags)
    notices = []
    listener = asyncio.create_task(mq._session.backend._store.listen(lambda *notice: notices.append(notice)))
    try:
        await eventually(lambda: notices)
        await mq.publish("order", 1, delay="1h")
        [alarm] = raw.keys(f"{mq._session.backend._store._server.prefix}alarm:order")
        raw.pexpire(alarm, 200)  # One that runs out during the command is a deletion, with no expiry event.
        await eventually(lambda: notices[1:] == [("order", 0)])
    finally:
        listener.cancel()
        await asyncio.gather(listener, return_exceptions=True)


@on_redis
async def test_expiry_events_that_are_off_are_named_and_left_off(site, raw):
    with pytest.raises(ConfigurationError, match="Add Kx to notify-keyspace-events"):
        await site.record(url=with_options(site.url, wake="expiry"))
    assert raw.config_get("notify-keyspace-events") == {"notify-keyspace-events": ""}


@on_redis
async def test_a_claim_touches_one_batch_of_the_100_000_that_are_due(mq, raw):
    await declare(mq, "a")
    await declare(mq, "b")
    await mq.publish_many(Outgoing("order", n) for n in range(100_000))
    store = mq._session.backend._store
    reply = await store.exchange(Request(Inbox("a", "order"), claims=BATCH_SIZE, lease_ms=1000))
    assert len(reply.claimed) == BATCH_SIZE
    assert raw.zcard(f"{store._server.prefix}schedule") == 100_000 + BATCH_SIZE


@on_redis
async def test_handled_and_cancelled_messages_leave_nothing_behind(site, mq, raw):
    a, b = await site.record("a"), await site.record("b")
    await mq.publish_many(Outgoing("order", n, key=str(n), delay="1h" if n % 2 else None) for n in range(20))
    await asyncio.gather(a.wait_for(10), b.wait_for(10))
    await asyncio.gather(*(mq.cancel("order", key=str(n)) for n in range(1, 20, 2)))
    prefix = mq._session.backend._store._server.prefix.encode()
    await eventually(lambda: sorted(raw.keys(prefix + b"*")) == [prefix + b"inboxes", prefix + b"meta"])


@on_redis
async def test_a_full_server_refuses_publishes_and_can_be_drained(site, mq, raw):
    await declare(mq)
    await mq.publish_many(Outgoing("order", n, key=str(n)) for n in range(50))
    raw.config_set("maxmemory", 1)
    with pytest.raises(PublishManyError) as failure:
        await mq.publish_many([Outgoing("order", "too much", key="7")])
    assert isinstance(failure.value.outcomes[0], Refused)
    await mq.cancel("order", key="49")
    assert sorted(await (await site.record()).wait_for(49)) == list(range(49))


@on_redis
async def test_the_doctor_names_settings_that_lose_messages(mq, raw):
    raw.config_set("appendonly", "no", "maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    fixes = [
        finding.fix for finding in await mq._session.backend.admin.diagnose() if finding.level == "fault"
    ]
    assert fixes == ["Set appendonly yes", "Set maxmemory-policy noeviction"]


@on_redis
async def test_a_client_says_once_that_there_is_no_persistence(site, mq, raw, caplog):
    await mq.publish("order", 1)
    assert "append-only" not in caplog.text
    raw.config_set("appendonly", "no")
    async with Client(site.url) as client:
        await asyncio.gather(*(Admin(client).stats() for _ in range(4)))
        raw.client_kill_filter(_type="normal")
        await insist(lambda: client.publish("order", 2))
    assert caplog.text.count("has no append-only file") == 1


@on_redis
async def test_without_config_the_doctors_advice_can_be_followed(site, mq, raw):
    url = documented_user(site, mq, raw)
    raw.execute_command("ACL SETUSER", "app", "+info")
    raw.config_set("appendonly", "no")
    hosted = (await site.client(url))._session.backend.admin

    async def persistence():
        return next(finding for finding in await hosted.diagnose() if "append-only" in finding.text)

    assert (finding := await persistence()).level == "fault"
    assert "provider's console" in finding.fix and "add a replica" in finding.fix
    replica = raw.connection_pool.make_connection()
    site.callback(replica.disconnect)
    replica.send_command("SYNC")  # What a replica sends.
    await eventually(lambda: raw.info("replication")["connected_slaves"])
    assert (await persistence()).level == "warning"


@on_redis
async def test_what_eviction_leaves_of_old_messages_does_not_block_new_ones(site, mq, raw):
    await mq.publish_many(Outgoing("order", "evicted") for _ in range(100))
    raw.delete(*raw.keys("*:copies"))
    await mq.publish("order", "kept")
    assert await (await site.record()).up_to_now(mq) == ["kept"]


def documented_user(site, mq, raw, without=None):
    """Make the manual's restricted user, and return its URL."""
    [command] = re.findall("^ACL SETUSER .*", (ROOT / "docs/reference/stores.md").read_text(), re.MULTILINE)
    words = command.replace("{mqdelay}:", mq._session.backend._store._server.prefix).split()
    raw.execute_command(*(word for word in words if not (without and without in word)))
    return site.url.replace("//", "//app:PASSWORD@")


async def expiry_finding(client):
    [finding] = [finding for finding in await Admin(client).doctor() if "expir" in finding.text.lower()]
    return finding


@on_expiry
async def test_the_documented_user_gets_expiry_events(site, mq, raw, caplog):
    url = documented_user(site, mq, raw)
    confined, seen = await site.client(url), await site.record(url=url)
    await eventually(lambda: raw.pubsub_numpat() == 1)
    await confined.publish("order", 1, delay="20ms")
    assert await seen.wait_for(1) == [1]
    assert (await expiry_finding(confined)).level == "ok"
    assert seen.worker.healthy and not caplog.records

    raw.config_set("notify-keyspace-events", "")  # Which this user cannot read.
    assert (await expiry_finding(confined)).level == "fault"


@on_expiry
async def test_a_user_who_may_not_hear_events_is_told_the_grant_and_still_hears_notices(
    site, mq, raw, caplog
):
    url = documented_user(site, mq, raw, without="__keyspace")
    raw.execute_command("ACL SETUSER", "app", "+config|get")
    confined, seen = await site.client(url), await site.record(url=url)
    finding = await expiry_finding(confined)
    assert finding.level == "fault"
    await eventually(lambda: finding.fix in caplog.text)
    assert raw.pubsub_channels(f"{mq._session.backend._store._server.prefix}wake:*")
    await confined.publish("order", 1, delay="20ms")
    assert await seen.wait_for(1) == [1]

    raw.execute_command("ACL SETUSER", "app", finding.fix.split()[1])
    assert (await expiry_finding(confined)).level == "ok"


@on_redis
async def test_a_user_confined_to_the_namespace_can_do_everything_but_see_settings(site, mq, raw):
    url = documented_user(site, mq, raw)
    confined, seen = await site.client(url), await site.record(url=url)
    await confined.publish("order", 1, key="7", delay="20ms")
    assert await seen.wait_for(1) == [1]
    assert "unknown" in [finding.level for finding in await confined._session.backend.admin.diagnose()]


@on_redis
async def test_of_several_servers_the_one_that_takes_writes_is_used(site, mq, own_server):
    replica = own_server(Redis("--replicaof", "127.0.0.1", str(free_port())))
    listed = await site.client(site.url.replace("redis://", replica.url.removesuffix("/0") + ","))
    await listed.publish("order", 1)
    assert await (await site.record()).wait_for(1) == [1]


@on_redis
async def test_a_replica_that_has_fallen_behind_is_never_believed(site, mq, own_server):
    former = own_server(Redis())
    url = site.url.replace("redis://", former.url.removesuffix("/0") + ",")
    connected = await site.client(url)
    with redis.Redis.from_url(former.url, socket_timeout=120) as raw:
        raw.replicaof("127.0.0.1", free_port())

    await declare(mq)
    await mq.publish("order", 1, key="7")
    reply = await mq._session.backend._store.exchange(Request(Inbox("a", "order"), claims=1, lease_ms=60_000))
    leases = [copy.lease for copy in reply.claimed]
    for client in [connected, await site.client(url)]:
        assert list(await client._session.backend._store.holds(leases)) == leases != []


@on_redis
async def test_a_write_that_was_given_up_on_stops_leaving(site, server, raw):
    store = (await site.client(with_options(site.url, client_name="hasty")))._session.backend._store
    more_than_sockets_hold = [NewMessage("order", None, 0, bytes(32 * 2**20))]
    await store.write([], [])
    server.pause()
    try:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.write([], more_than_sockets_hold), 0.5)
    finally:
        server.unpause()
    await eventually(lambda: "hasty" not in [client["name"] for client in raw.client_list()])
    assert not raw.exists(f"{store._server.prefix}records")


async def test_tls_and_passwords_are_checked(own_server, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    port = own_server(SecureRedis(authority)).ports[TLS_PORT]
    url = f"rediss://:p%40ss@localhost:{port}/1"
    trusting = with_options(url, ssl_ca_certs=tmp_path / "ca.pem")
    async with Site(trusting, tmp_path) as site:
        for wrong, complaint in [
            (url, "certificate verify failed"),
            (trusting.replace("localhost", "127.0.0.1"), "mismatch"),
            (trusting.replace("p%40ss", "hunter2"), "password"),
            (trusting.replace(":p%40ss@", ""), "(?i)authentication"),
            (trusting.replace("/1?", "/99?"), "DB index"),
        ]:
            with pytest.raises(ConfigurationError, match=complaint) as failure:
                await site.client(wrong)
            assert "hunter2" not in str(failure.value)

        seen = Recorder()
        async with (
            Client(with_options(url, ssl_cert_reqs="none")) as mq,
            seen.worker.running(await site.client()),
        ):
            await mq.publish("order", "secret", delay="20ms")
            assert await seen.wait_for(1) == ["secret"]
