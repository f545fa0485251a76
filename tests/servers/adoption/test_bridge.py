"""`mqdelay bridge`, for publishers that set `x-delay`."""

import asyncio
import time

import pika
import pytest
from aio_pika.exceptions import ChannelNotFoundEntity

from mqdelay import ConfigurationError
from mqdelay._contract.setup import Forwarding
from mqdelay.backends.rabbitmq.bridge import bridge as bridge_module
from mqdelay.backends.rabbitmq.bridge.intake import Intake
from tests.support import eventually
from tests.targets.rabbitmq import LADDERS

everywhere = pytest.mark.targets(*LADDERS)
once = pytest.mark.targets("rabbitmq-4.3")

BRIDGE = ["bridge", "--from", "delayed", "--to", "events"]
# What a publisher may put in x-delay, and the milliseconds that the plugin waits for it.
SPELLINGS = [(700, 700), ("700", 700), ("+0700", 700), (700.9, 700), (0, 0), (-700, 0), ("-700", 0)]


async def bridge(site, **options):
    backend = (await site.client(**options))._session.backend
    return backend.bridge(Forwarding("events", "keep", "delayed"))


@pytest.fixture
async def got(theirs):
    await theirs.exchange()
    return await theirs.listen()


@pytest.fixture
async def bridged(site, got):
    await site.enter_async_context(await bridge(site))


@pytest.mark.targets(*LADDERS, "plugin")
async def test_x_delay_is_read_as_the_plugin_reads_it(site, target, theirs, got):
    if target.name == "plugin":
        await theirs.exchange("delayed", "x-delayed-message", **{"x-delayed-type": "fanout"})
        await (await theirs.channel.get_exchange("events")).bind("delayed")
    else:
        await site.enter_async_context(await bridge(site))
    started = time.time()
    for index, (written, _) in enumerate(SPELLINGS):
        await theirs.publish("delayed", b"%d" % index, delay=written)
    await theirs.publish("delayed", b"none")

    await got.wait_for(len(SPELLINGS) + 1)
    headers = {message.body: message.headers for message in got}
    for index, (_, wait_ms) in enumerate(SPELLINGS):
        assert got.times[b"%d" % index] >= started + wait_ms / 1000
        assert not wait_ms or headers[b"%d" % index]["x-delay"] == -wait_ms


@everywhere
async def test_a_message_keeps_its_key_and_properties(theirs, got, bridged):
    copied = await theirs.listen(key="audit", name="audit")
    properties = {"correlation_id": "c", "message_id": "m", "reply_to": "r", "type": "t", "priority": 2}
    headers = {"tenant": "a", "nested": {"list": [1]}, "CC": ["audit"]}
    await theirs.publish("delayed", b"\xff", "any key/é", 200, headers, **properties)

    assert await got.wait_for(1) == await copied.wait_for(1) == [b"\xff"]
    assert got[0].routing_key == "any key/é"
    assert {name: getattr(got[0], name) for name in properties} == properties
    assert {**headers, "x-delay": -200}.items() <= got[0].headers.items()


@everywhere
async def test_odd_messages_are_delivered_on_time_or_set_aside(theirs, got, bridged, caplog):
    deep = "end"
    for _ in range(40):
        deep = {"in": deep}
    stale = {"mqdelay-to": "topics", "mqdelay-due": "soon", "mqdelay-1s": "9", "mqdelay-key": 1}
    deliverable = {
        b"death": {"headers": {"x-death": [1, "a"]}},
        b"old death": {
            "headers": {"x-death": [{"queue": "mqdelay.wait.400ms", "reason": "expired", "count": 1}]}
        },
        b"stale": {"headers": stale, "timestamp": 1_000_000_000},
        b"expiring": {"expiration": 0.05},
        b"urgent": {"priority": 200},
        b"signed": {"user_id": "guest"},
        b"timed": {"headers": {"x-opt-delivery-time": 2**42}},
        b"keyless": {"key": ""},
    }
    started = time.time()
    await theirs.publish("delayed", b"deep", headers=deep)
    await theirs.publish("delayed", b"wide", headers={"wide": "w" * 100_000})
    await theirs.publish("delayed", b"far", delay="9" * 5000)
    for junk in ["5s", "", True, [400]]:
        await theirs.publish("delayed", b"junk", delay=junk)
    for body, options in deliverable.items():
        await theirs.publish("delayed", body, delay=400, **options)

    assert await got.wait_for(len(deliverable)) == sorted(deliverable)
    assert min(got.times.values()) >= started + 0.4
    await theirs.wait_for_depth("mqdelay.unreadable", 7)
    assert not any("x-opt-delivery-time" in message.headers for message in got)
    assert "lose their expiration" in caplog.text


@everywhere
async def test_a_consumer_can_send_what_it_received_round_again(theirs, got, bridged):
    headers = {}
    for trip in range(1, 4):
        started = time.time()
        await theirs.publish("delayed", b"%d" % trip, headers={**headers, "x-delay": 200})
        await got.wait_for(trip)
        assert got.times[b"%d" % trip] >= started + 0.2
        headers = got[-1].headers


@everywhere
async def test_a_binding_back_to_the_source_makes_no_loop(theirs, got, bridged):
    await (await theirs.channel.get_exchange("delayed")).bind("events", "#")
    await theirs.publish("delayed", b"once", delay=10)
    await theirs.wait_for_depth("mqdelay.unreadable", 1)
    assert await got.wait_for(1) == [b"once"]


@everywhere
async def test_time_spent_waiting_for_a_bridge_is_deducted_by_the_brokers_clock(site, theirs, got):
    async with await bridge(site):
        pass
    started = time.time()
    await theirs.publish("delayed", b"late", delay=4000, expiration=0.1)
    await asyncio.sleep(3)
    ahead = await bridge(site, clock=lambda: time.time_ns() + 3600 * 10**9)
    async with ahead:
        await got.wait_for(1)

    assert got.times[b"late"] >= started + 4
    with pytest.raises(ChannelNotFoundEntity):  # The rung for the whole delay was never needed.
        await theirs.depth("mqdelay.wait.4s")


@everywhere
@pytest.mark.parametrize("kind", ["topic", "headers", "direct"])
async def test_the_source_may_exist_already(site, theirs, got, kind):
    await theirs.exchange("delayed", kind)
    if kind == "direct":
        with pytest.raises(ConfigurationError, match="of type direct"):
            await site.enter_async_context(await bridge(site))
        with pytest.raises(ChannelNotFoundEntity):
            await theirs.depth("mqdelay.bridge.delayed")
    else:
        async with await bridge(site):
            await theirs.publish("delayed", b"1", "a.b.c", 10, {"any": 1})
            assert await got.wait_for(1) == [b"1"]


@once
async def test_a_source_that_is_made_anew_is_bound_again(site, theirs, got, monkeypatch):
    monkeypatch.setattr(bridge_module, "_UPKEEP_SECONDS", 0.2)

    async def arrives():
        await theirs.publish("delayed", b"1")
        return got

    async with await bridge(site):
        await theirs.channel.exchange_delete("delayed")
        await theirs.exchange("delayed", "fanout")
        await eventually(arrives)


@pytest.mark.targets("rabbitmq-3.10", "rabbitmq-4.3")
async def test_several_run_at_once_and_a_kill_loses_nothing(site, theirs, got):
    killed, stopped = site.process(*BRIDGE), site.process(*BRIDGE)
    await theirs.wait_for_bridges(2)
    sent = {}

    async def send(body):
        sent[body] = time.time()
        await theirs.publish("delayed", body, delay=300)

    for batch in range(6):
        await asyncio.gather(*(send(b"%d.%d" % (batch, n)) for n in range(200)))
        if batch == 3:
            killed.kill()

    await eventually(lambda: len(got.times) == len(sent))
    assert all(got.times[body] >= at + 0.3 for body, at in sent.items())
    stopped.terminate()
    assert await asyncio.to_thread(stopped.wait, 60) == 0


@once
async def test_messages_that_cannot_be_stored_hold_up_no_others(site, theirs, got):
    await theirs.queue("mqdelay.wait.2s")  # With the wrong arguments.
    now = time.time_ns()
    async with await bridge(site, clock=lambda: now):  # So that 2s stays 2s.
        for _ in range(10):
            await theirs.publish("delayed", b"blocked", delay=2000, headers={"x-death": []})
        await theirs.publish("delayed", b"through", headers={"x-death": []})
        assert await got.wait_for(1) == [b"through"]
        await theirs.channel.queue_delete("mqdelay.wait.2s")
        assert await got.wait_for(11) == [b"blocked"] * 10 + [b"through"]


@once
async def test_a_backlog_of_large_bodies_is_read_a_few_at_a_time(site, theirs, got, monkeypatch):
    async with await bridge(site):
        pass
    for _ in range(60):
        await theirs.publish("delayed", bytes(1_000_000), delay=3_600_000)
    await theirs.wait_for_depth("mqdelay.bridge.delayed", 60)
    held, receive = [], Intake._receive

    def count_held(self, received):
        held.append(len(received.reader.unsettled))
        receive(self, received)

    monkeypatch.setattr(Intake, "_receive", count_held)
    async with await bridge(site):
        await eventually(lambda: len(held) == 60)
    assert max(held) <= 24


@once
async def test_a_wrong_command_names_its_fault(site, command):
    assert "'events' does not exist" in await command(*BRIDGE, status=1)
    assert "of its own" in await command("bridge", "--from", "events", "--to", "events", status=2)
    assert "?delay=plugin" in await command(*BRIDGE, url=f"{site.url}?delay=plugin", status=1)


@once
@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
async def test_the_log_says_what_to_mend(site, theirs, caplog):
    await theirs.exchange()
    async with await bridge(site):
        for key in ("paid", "paid", "sent"):
            await theirs.publish("delayed", b"1", key, 1)
        # aio-pika would give it an id.
        with pika.BlockingConnection(pika.URLParameters(site.url.partition("?")[0])) as connection:
            properties = pika.BasicProperties(headers={"x-delay": "5s"})
            connection.channel().basic_publish("delayed", "paid", b"1", properties)
        await theirs.wait_for_depth("mqdelay.kept.events", 3)
        await theirs.wait_for_depth("mqdelay.unreadable", 1)
    assert caplog.text.count("'paid' was set aside") == caplog.text.count("'sent' was set aside") == 1
    assert "`mqdelay kept release events`" in caplog.text
    assert "its x-delay is '5s'" in caplog.text and "Message None" not in caplog.text


@once
async def test_a_refused_setup_leaves_no_bridge_behind(theirs, got, command):
    await theirs.exchange("delayed", "direct")
    assert "of type direct" in await command("setup", *BRIDGE[1:], status=1)
    with pytest.raises(ChannelNotFoundEntity):
        await theirs.depth("mqdelay.bridge.delayed")
