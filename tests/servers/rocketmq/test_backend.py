"""What is particular to RocketMQ, on the server that the conformance suite uses."""

import asyncio
import gzip
import json
import os
import re
import subprocess
import sys
import zlib
from urllib.parse import urlsplit

import pytest
from hyperframe.frame import GoAwayFrame

from mqdelay import ConfigurationError, Outgoing, Reject, Topic, Unsupported
from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.rocketmq.http2 import Connection
from mqdelay.backends.rocketmq.protocol import COMPRESSED, types_of
from tests.support import ROOT, Recorder, dead_letters, eventually, wait_for_dead
from tests.targets import with_options

pytestmark = pytest.mark.targets("rocketmq")

WATCHED_PROGRAM = """
import json, logging, os, sys
reached = set()
def watch(event, args):
    if event in ("socket.connect", "socket.sendto"):
        reached.add(args[1])
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        reached.add(args[:2])
sys.addaudithook(watch)
logging.basicConfig(filename=sys.argv[2], filemode="w", format="%(message)s")

from mqdelay import BlockingClient
with BlockingClient(sys.argv[1]) as mq:
    mq.publish("order", "parent")
    if os.fork() == 0:
        mq.publish("order", "child")
        os._exit(0)
    os.wait()
    mq.publish("order", "parent again")
logging.warning("still logging")
print(json.dumps(list(reached)))
"""


def reject(message):
    raise Reject


async def test_a_forking_program_keeps_its_logging_and_home_and_reaches_only_the_server(site, tmp_path):
    home, log = tmp_path / "home", tmp_path / "log"
    home.mkdir()
    command = [sys.executable, "-c", WATCHED_PROGRAM, site.url, log]
    output = await asyncio.to_thread(
        subprocess.check_output, command, cwd=ROOT, env=os.environ | {"HOME": str(home)}
    )
    assert json.loads(output) == [["127.0.0.1", urlsplit(site.url).port]]
    assert (log.read_text(), list(home.iterdir())) == ("still logging\n", [])
    assert sorted(await (await site.record()).wait_for(3)) == ["child", "parent", "parent again"]


async def test_a_handler_that_outlasts_its_lease_runs_once(site, mq):
    finished = []

    async def act(message):
        if message.body == "slow":
            await asyncio.sleep(20)  # Two leases: time for the server to hand it out again.
            finished.append(message)

    workers = [await site.record(act=act) for _ in range(3)]
    await mq.publish("order", "slow")
    await eventually(lambda: finished)
    assert [body for worker in workers for body in worker.bodies] == ["slow"]


async def test_the_brokers_own_ceiling_is_found_too(site, mq, server):
    server.reconfigure("timerMaxDelaySec=3600")
    site.callback(server.reconfigure, "timerMaxDelaySec=259200")
    await mq.publish("order", 1, delay="2h")
    assert 1_800_000 <= mq._session.backend._publisher._longest_hop_ms <= 3_600_000


async def test_headers_too_long_for_a_property_survive_into_dead_letters(site, mq):
    await site.record(act=reject)
    headers = {"controls": "\x01\x85" * 2700}
    await mq.publish("order", 1, headers=headers)
    [letter] = await wait_for_dead(mq, 1)
    assert (letter.body, letter.headers) == (b"1", headers)


async def test_another_producers_messages_are_handled_or_kept(site, mq):
    seen = await site.record("a", [Topic("order", int)])
    topic = {"name": mq._session.backend._topology.topic("order")}
    for body, properties in [(b"\xff", [{"name": "mqdelay", "value": "{broken"}]), (b"7", [])]:
        system = {"message_id": f"theirs-{body.hex()}", "deliver_at": {}}
        message = {"topic": topic, "body": body, "properties": properties, "system": system}
        await mq._session.backend._proxy.call("SendMessage", {"messages": [message]})

    assert await seen.wait_for(1) == [7]
    [letter] = await wait_for_dead(mq, 1)
    assert (seen.messages[0].id, letter.id, letter.body) == ("theirs-37", "theirs-ff", b"\xff")


async def send_compressed(mq, id, body, **properties):
    message = {
        "topic": {"name": mq._session.backend._topology.topic("order")},
        "body": body,
        "properties": [{"name": name, "value": value} for name, value in properties.items()],
        "system": {"message_id": id, "deliver_at": {}, "body_encoding": COMPRESSED},
    }
    await mq._session.backend._proxy.call("SendMessage", {"messages": [message]})


async def test_a_compressed_body_and_its_properties_are_read_and_survive_a_retry(site, mq):
    seen = await site.record(act=lambda message: 1 / (message.attempt - 1), retry=["0s"])
    body = {"text": "x" * 5000}
    for compress in (zlib.compress, gzip.compress):
        await send_compressed(mq, compress.__module__, compress(json.dumps(body).encode()), tenant="é")
    assert await seen.wait_for(4) == [body] * 4
    assert [message.headers for message in seen.messages] == [{"tenant": "é"}] * 4


async def test_a_body_that_cannot_be_expanded_is_a_dead_letter_even_on_a_topic_of_bytes(site, mq):
    seen = await site.record("a", [Topic("order", bytes)])
    bodies = {"limit": zlib.compress(bytes(2**20 + 1)), "short": zlib.compress(b"1")[:-1], "neither": b"lz4"}
    for id, body in {**bodies, "fits": zlib.compress(bytes(2**20))}.items():
        await send_compressed(mq, id, body)
    letters = await wait_for_dead(mq, 3)
    assert {letter.id: letter.body for letter in letters if letter.id in letter.error} == bodies
    assert await seen.wait_for(1) == [bytes(2**20)]


async def test_a_resource_namespace_is_on_every_topic_and_group(site, monkeypatch):
    # Apache's server ignores the field, so only the requests can show that it is there.
    sent, send = [], Connection.request

    def watch(connection, headers, body, *more, **options):
        request_type, _ = types_of(dict(headers)[":path"].rpartition("/")[2])
        sent.append((dict(headers)["x-mq-namespace"], str(request_type.FromString(body[5:]))))
        return send(connection, headers, body, *more, **options)

    monkeypatch.setattr(Connection, "request", watch)
    url = with_options(site.url, resource_namespace="rmq-1")
    mq = await site.client(url)
    await site.record(url=url, act=reject)
    await mq.publish("order", 1)
    await wait_for_dead(mq, 1)
    assert {header for header, _ in sent} == {"rmq-1"}
    resources = [found for _, text in sent for found in re.findall(r"(?:topic|group) {\s*(.*)", text)]
    assert set(resources) == {'resource_namespace: "rmq-1"'}


async def test_publishes_go_on_across_connections_that_are_retired(site, mq, monkeypatch):
    request = Connection.request

    def retire_after_twenty(connection, *arguments, **options):
        if connection._next_id > 40:
            connection._on_frame(GoAwayFrame(last_stream_id=connection._next_id - 2))
        return request(connection, *arguments, **options)

    seen = await site.record()
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "request", retire_after_twenty)
        await mq.publish_many(Outgoing("order", n) for n in range(70))
    assert set(await seen.wait_for(70)) == set(range(70))


async def test_a_listing_cut_short_leaves_every_dead_letter_in_order(site, mq):
    await site.record(act=reject)
    await mq.publish_many(Outgoing("order", n) for n in range(150))
    before = await wait_for_dead(mq, 150)
    assert len(await Admin(mq).dead_letters("a", "order", limit=1)) == 1

    after = await dead_letters(mq)
    assert [letter.failed_at for letter in after] == sorted(letter.failed_at for letter in before)
    assert sorted(int(letter.body) for letter in after) == list(range(150))


async def test_a_stopped_workers_last_poll_hides_nothing(site, mq):
    inbox, got = Inbox("a", "order"), []
    subscription = await mq._session.backend.subscribe(inbox, 1, got.append)
    await asyncio.sleep(0.1)
    await subscription.stop()
    await mq.publish("order", 1)
    await subscription.close()
    assert not got

    await mq._session.backend.subscribe(inbox, 1, got.append)
    [delivery] = await eventually(lambda: got)
    assert delivery.interruptions == 0


async def test_a_missing_topic_or_group_names_the_commands(mq):
    with pytest.raises(ConfigurationError) as refusal:
        await mq.publish("nowhere", 1)
    assert mq._session.backend.setup.script(Plan([], ["nowhere"])) in str(refusal.value)

    with pytest.raises(ConfigurationError) as failure:
        async with Recorder("nobody", ["order", "other"]).worker.running(mq):
            pass
    assert mq._session.backend.setup.script(
        Plan([Inbox("nobody", "order"), Inbox("nobody", "other")], [])
    ) in str(failure.value)


async def test_what_a_proxy_cannot_tell_is_unknown_and_a_wrong_clock_is_seen(site, mq):
    assert (await Admin(mq).stats()).waiting is None
    with pytest.raises(Unsupported, match="name the group"):
        await Admin(mq).dead_letters()

    skewed = await site.client(clock=lambda: 0)
    assert "warning" not in [finding.level for finding in await Admin(mq).doctor()]
    assert "warning" in [finding.level for finding in await Admin(skewed).doctor()]
