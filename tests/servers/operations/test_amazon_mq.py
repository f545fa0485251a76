"""Amazon MQ's host names. None is looked up: here each is a name for the test's own broker."""

import asyncio
import json
import socket

import pytest
from typer.testing import CliRunner

from mqdelay import Client, Outgoing, Unsupported
from mqdelay.cli import app
from tests.servers.operations.helpers import at_level, newest_rabbitmq, queue_names
from tests.support import wait_for_dead
from tests.targets import with_options

HOST = "b-test.mq.nowhere-1.amazonaws.com"
SET_UP = ["setup", "--topic", "order"]


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    look_up = socket.getaddrinfo

    def stay_here(host, *arguments, **options):
        if host not in (HOST, "127.0.0.1"):
            raise socket.gaierror(f"the test does not look up {host}")
        return look_up("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", stay_here)


def run(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def printed_streams(url):
    queues = json.loads(run(*SET_UP, "--print", "--url", url))["queues"]
    return [queue["name"] for queue in queues if queue["arguments"]["x-queue-type"] == "stream"]


@pytest.mark.parametrize(
    "hosts",
    [
        HOST,
        "b-test.mq.nowhere-1.on.aws:5671",
        "B-TEST.MQ.NOWHERE-1.AMAZONAWS.COM.",
        "b-test.mq.nowhere-1.amazonaws.com.cn",
        f"rabbit.invalid,{HOST}",
        f"tunnel.invalid?server_name_indication={HOST}",
    ],
)
async def test_keys_are_refused_with_the_way_out(hosts):
    mq = Client(f"amqps://{hosts}")
    with pytest.raises(Unsupported, match=r"Amazon MQ.*\?keys="):
        await mq.publish("order", 1, key="7")
    with pytest.raises(Unsupported, match=r"Amazon MQ.*\?keys="):
        await mq.cancel("order", key="7")
    await mq.close()
    assert printed_streams(f"amqps://{hosts}") == []


@pytest.mark.parametrize("host", ["ec2-test.nowhere-1.compute.amazonaws.com", "a.mq.b.aws.example.invalid"])
def test_other_hosts_keep_their_streams(host):
    assert printed_streams(f"amqps://{host}") == ["mqdelay.keys.order", "mqdelay.snapshots.order"]


@newest_rabbitmq
async def test_nothing_makes_a_stream_there(site, server, url, admin_at):
    amazon = url.replace("127.0.0.1", HOST, 1)
    await asyncio.to_thread(run, *SET_UP, "--url", amazon)
    mq = await site.client(amazon)
    with pytest.raises(Unsupported):
        await mq.publish_many([Outgoing("order", "part of a batch"), Outgoing("order", 2, key="7")])

    seen = await site.record(url=amazon)
    foreign = mq._session.seal(Outgoing("order", "keyed elsewhere"))
    foreign.key, foreign.key_version = "7", f"stream/{foreign.due_ms:011x}{'0' * 16}"
    await mq._session.backend.publish(foreign)
    [letter] = await wait_for_dead(mq, 1)
    assert "?keys=" in letter.error
    admin = admin_at(amazon)
    assert (await admin.replay(dry_run=True)).done == 1
    assert at_level(await admin.doctor(), "fault") == []
    assert await seen.up_to_now(mq) == []

    with_store = with_options(amazon, keys=f"sqlite:///{site.folder}/keys.db")
    await (await site.client(with_store)).publish("other", 1, key="7")
    assert await (await site.record("b", ["other"], url=with_store)).wait_for(1) == [1]
    assert queue_names(server, site, "keys.") == []


@newest_rabbitmq
async def test_messages_in_a_stream_from_before_are_still_checked(site, mq):
    for key in ["kept", "cancelled"]:
        await mq.publish("order", key, key=key)
    await mq.cancel("order", key="cancelled")
    seen = await site.record(url=site.url.replace("127.0.0.1", HOST))
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["kept"]
