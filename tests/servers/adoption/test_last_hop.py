"""Where a process of ours runs, nothing unroutable holds up another message, whatever decides routing."""

import asyncio
import socket

import httpx
import pytest

from mqdelay import ConfigurationError
from mqdelay._contract.setup import Forwarding
from mqdelay.admin import Admin, BridgeStats, KeptTally
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from tests.servers.adoption.test_unroutable import publisher
from tests.servers.adoption.theirs import vhost
from tests.support import eventually
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

everywhere = pytest.mark.targets(*LADDERS)
once = pytest.mark.targets("rabbitmq-4.3")


async def bridge(site, url=None, unroutable="keep", source="delayed"):
    return (await site.client(url))._session.backend.bridge(Forwarding("events", unroutable, source))


@pytest.fixture
def managed_url(site, server):
    return with_options(site.url, management=server.management_url)


@everywhere
@pytest.mark.parametrize("way", ["bridge", "client"])
async def test_unroutable_messages_are_set_aside_and_logged(site, theirs, way, caplog):
    got = await theirs.listen(await theirs.exchange(), "user.7.ping")
    publish = await publisher(site, theirs, way)
    await publish(["user.8.ping"] * 300 + ["user.7.ping"])
    await got.wait_for(1)
    await eventually(lambda: "'user.8.ping' was set aside" in caplog.text)
    await theirs.wait_for_depth("mqdelay.kept.events", 300)
    assert caplog.text.count("was set aside") == 1

    late = await theirs.listen(key="user.8.ping", name="late")
    tally = await Admin(await site.client()).release_kept("events")
    assert (tally.delivered, len(await late.wait_for(300)), len(got)) == (300, 300, 1)
    assert way == "client" or tally == KeptTally(300, 0, 0)


@once
async def test_a_bridge_makes_the_last_hop_for_an_adapter(site, theirs, managed_url):
    got = await theirs.listen(await theirs.exchange(), "user.7.ping")
    publish = await publisher(site, theirs, "pika")
    await publish(["user.7.ping"])
    connector = (await site.client())._session.backend.broker.inspecting

    async def is_read():
        async with Probe(connector) as probe:
            return (await probe.queue("mqdelay.out.events:user.*.ping")).consumers

    async with await bridge(site, managed_url, source=None):
        await eventually(is_read)
        await publish(["user.8.ping"] * 40)
        await publish(["user.7.ping"])
        await got.wait_for(2)
        await theirs.wait_for_depth("mqdelay.kept.events", 40)


@once
async def test_drop_loses_nothing_while_the_exchange_is_missing_and_the_bridge_says_so(site, theirs):
    await theirs.exchange(type="headers")
    async with await bridge(site, unroutable="drop") as bridging:
        await theirs.publish("delayed", b"dropped")
        await eventually(lambda: ("dropped", "events", 1) in bridging.counts() and bridging.healthy)
        await theirs.queue("listener")
        await theirs.channel.exchange_delete("events")
        await theirs.publish("delayed", b"wanted")
        await eventually(lambda: not bridging.healthy)
    got = await theirs.listen(await theirs.exchange())
    async with await bridge(site, unroutable="drop"):
        assert await got.wait_for(1) == [b"wanted"]
    assert await theirs.depth("mqdelay.kept.events") == 0


@once
async def test_a_full_queue_gets_its_messages_later_and_holds_up_no_other(site, server, theirs):
    site.enter_context(server.quick_retries())
    fine = await theirs.listen(await theirs.exchange(), "other")
    await theirs.queue(
        "orders", "events", "order", arguments={"x-max-length": 1, "x-overflow": "reject-publish"}
    )
    async with await bridge(site):
        for number in range(3):
            await theirs.publish("delayed", b"%d" % number, headers={"x-delay-key": number or None})
        await theirs.publish("delayed", b"through", "other", 500)
        await fine.wait_for(1)
        got = await theirs.consume("orders")
        await eventually(lambda: set(got.bodies) == {b"0", b"1", b"2"})


@once
async def test_a_bridge_that_may_not_deliver_says_so_as_it_starts(site, server, theirs, command):
    await theirs.exchange()
    await command("setup", "--from", "delayed", "--to", "events")
    name, rights = vhost(site.url), {"configure": "^$", "write": r"^mqdelay\.", "read": r"^mqdelay\."}
    server.api("PUT", f"users/{name}", {"password": "secret", "tags": ""})
    server.api("PUT", f"permissions/{name}/{name}", rights)
    with pytest.raises(ConfigurationError, match="cannot publish to exchange 'events'"):
        await site.enter_async_context(await bridge(site, site.url.replace("guest:guest", f"{name}:secret")))


@once
async def test_one_process_serves_several_pairs_and_can_be_watched(site, theirs, command, managed_url):
    pairs = ["--from", "a.delay", "--to", "a", "--from", "b.delay", "--to", "b"]
    a, b = [await theirs.listen(await theirs.exchange(name), "order", f"{name}.queue") for name in "ab"]
    await command("setup", *pairs)
    await asyncio.gather(*(theirs.publish("a.delay", b"a") for _ in range(60)))
    await theirs.publish("b.delay", b"b", delay=10)
    await theirs.publish("b.delay", b"b", "unbound")
    await theirs.wait_for_depth("mqdelay.bridge.a.delay", 60)
    await theirs.wait_for_depth("mqdelay.bridge.b.delay", 2)
    admin = Admin(await site.client(managed_url))
    stats = await admin.stats()
    assert stats.bridge_backlog == 62 and BridgeStats("a.delay", "from", 60, 0) in stats.bridges
    assert "from a.delay: 60, and no bridge is reading" in await command("stats", url=managed_url)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site.process("bridge", *pairs, "--listen", str(port))
    assert (await a.wait_for(60), await b.wait_for(1)) == ([b"a"] * 60, [b"b"])
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        await eventually(lambda: 'total{event="set_aside",exchange="b"} 1.0' in http.get("/metrics").text)
        await eventually(
            lambda: 'mqdelay_bridge_backlog{exchange="a",side="to"}' in http.get("/metrics").text
        )
        assert (http.get("/health").status_code, http.get("/live").status_code) == (200, 200)
    assert not any("clock.ask" in finding.text for finding in await admin.doctor())
