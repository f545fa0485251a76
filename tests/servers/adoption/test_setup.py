"""`mqdelay setup`, and the least permissions of docs/how-to/permissions.md."""

import asyncio
import json
import secrets

import aio_pika
import pytest

from harness import RabbitMQ
from mqdelay import ConfigurationError, Reject
from mqdelay.adapters.aio_pika import publish_later
from tests.servers.adoption.theirs import Theirs, vhost
from tests.support import wait_for_dead
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

OURS, NOTHING = r"^mqdelay\.", "^$"
WORKER = "tests.apps.journal:worker"


@pytest.fixture
def user(site, server):
    """The URL of a new user who may configure nothing."""
    if not isinstance(server, RabbitMQ):
        pytest.skip("needs a broker of its own, to add users to")

    def add(write=OURS, read=OURS):
        name = secrets.token_hex(4)
        server.api("PUT", f"users/{name}", {"password": "secret", "tags": ""})
        rights = {"configure": NOTHING, "write": write, "read": read}
        server.api("PUT", f"permissions/{vhost(site.url)}/{name}", rights)
        return site.url.replace("guest:guest", f"{name}:secret")

    return add


def objects(server, url):
    everything = server.api("GET", f"definitions/{vhost(url)}")
    return {
        kind: sorted(json.dumps(entry, sort_keys=True) for entry in everything[kind])
        for kind in ["exchanges", "queues", "bindings"]
    }


async def import_definitions(server, text):
    await asyncio.to_thread(server.api, "POST", "definitions", json.loads(text))


@pytest.mark.targets(*LADDERS, "plugin")
@pytest.mark.parametrize("how", ["created", "imported"])
async def test_everything_works_with_no_configure_rights(site, server, theirs, command, user, how, capfd):
    await theirs.exchange()
    got = await theirs.listen()
    steps = [([WORKER, "--topic", "unhandled"], site.url)]
    steps += [(["--topic", "order"], with_options(site.url, exchange="events", unroutable="drop"))]
    if "plugin" not in site.url:
        steps += [(["--from", "delayed", "--to", "events"], site.url)]
    for arguments, url in steps:
        if how == "created":
            await command("setup", *arguments, url=url)
        else:
            await import_definitions(server, await command("setup", *arguments, "--print", url=url))

    def act(message):
        if message.body == "dead":
            raise Reject("no")
        assert message.body != "retried" or message.attempt > 1

    mq = await site.client(user(read=NOTHING))
    await mq.publish("unhandled", "unclaimed", key="1")
    await mq.publish("order", "cancelled", delay="500ms", key="1")
    await mq.cancel("order", key="1")
    await mq.publish("order", "far", delay="888d23h59m59.99s")
    for body in ["dead", "retried"]:
        await mq.publish("order", body, delay="610ms", key=body)
    seen = await site.record(url=user(), act=act, retry=["120ms"])
    assert sorted(await seen.wait_for(3)) == ["dead", "retried", "retried"]
    await wait_for_dead(await site.client(user()), 1)
    await theirs.wait_for_depth("mqdelay.unclaimed.unhandled", 1)

    forwarding = await site.client(with_options(user(), exchange="events", unroutable="drop"))
    await forwarding.publish("order", 1, delay="30ms")
    assert await got.wait_for(1) == [b"1"]

    if "plugin" not in site.url:
        limited = await Theirs.on(site, user())
        exchange = await limited.channel.get_exchange("events", ensure=False)
        await publish_later(exchange, aio_pika.Message(b"2"), "order", delay="40ms")
        site.process("bridge", "--from", "delayed", "--to", "events", url=user(write=f"{OURS}|^events$"))
        await theirs.wait_for_bridges()
        await theirs.publish("delayed", b"3", delay=50)
        await theirs.publish("delayed", b"4", delay=50, headers={"x-death": [1, "a"]})
        await theirs.publish("delayed", b"5", delay=50)
        await theirs.publish("delayed", b"6", delay=50, headers={"x-delay-key": "k"})
        assert await got.wait_for(6) == [b"1", b"2", b"3", b"4", b"5", b"6"]
        assert "WARNING" not in capfd.readouterr().err

    if how == "imported":  # Declaring it all changes nothing, so the file had it right.
        imported = objects(server, site.url)
        for arguments, url in steps:
            await command("setup", *arguments, url=url)
        assert objects(server, site.url) == imported
        backup = server.api("GET", f"definitions/{vhost(site.url)}")  # Nothing of ours may spoil one.
        await asyncio.to_thread(server.api, "POST", f"definitions/{vhost(site.url)}", backup)


@pytest.mark.targets(*LADDERS)
async def test_what_is_missing_is_named(site, theirs, user):
    with pytest.raises(ConfigurationError, match=r"'mqdelay\.unreadable' does not exist.*mqdelay setup"):
        await site.client(user())
    await (await site.client()).publish("order", 1, delay="1h")
    mq = await site.client(user())
    await mq.publish("order", 1, delay="1h")
    with pytest.raises(ConfigurationError, match=r"'mqdelay\.wait\.2h' does not exist.*mqdelay setup"):
        await mq.publish("order", 1, delay="2h")
    with pytest.raises(ConfigurationError, match=r"'mqdelay\.keystore' does not exist.*mqdelay setup"):
        await mq.publish("order", 1, key="1")
    with pytest.raises(ConfigurationError, match=r"'mqdelay\.dead\.a:order' does not exist"):
        await site.record(url=user())


@pytest.mark.targets("rabbitmq-4.3")
async def test_keys_in_another_store_are_set_up_but_not_printed(site, command, user):
    keys = f"sqlite:///{site.folder}/keys.db"
    assert "leave out --print" in await command(
        "setup", "--print", url=with_options(site.url, keys=keys), status=1
    )
    await command("setup", WORKER, url=with_options(site.url, keys=keys))
    url = with_options(user(), keys=keys)
    await (await site.client(url)).publish("order", 1, key="1")
    assert await (await site.record(url=url)).wait_for(1) == [1]


@pytest.mark.targets(where=lambda target: target.crosses_processes)
async def test_a_group_gets_its_copy_from_setup_on(site, mq, command):
    assert "Group a gets order" in await command("setup", WORKER, "--timeout", "1m")
    first = await site.record("b")
    await mq.publish("order", 1)
    assert await first.wait_for(1) == await (await site.record("a")).wait_for(1) == [1]


@pytest.mark.targets("memory")
async def test_printing_needs_no_server_and_shows_no_password(command):
    printed = await command("setup", WORKER, "--print", url="amqp://me:secret@127.0.0.1:1/shop?namespace=n")
    queues = json.loads(printed)["queues"]
    assert len([queue for queue in queues if queue["name"].startswith("n.wait.")]) == 81
    assert {queue["vhost"] for queue in queues} == {"shop"}
    assert "secret" not in printed
    assert "need --to" in await command("setup", "--from", "delayed", status=2)
