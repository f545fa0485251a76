"""Replacing and cancelling through the bridge, with `x-delay-key` and `x-delay-cancel`."""

import asyncio
import socket
import time
from datetime import timedelta

import anyio
import pytest

from mqdelay._contract.setup import Forwarding
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.bridge.intake import Intake
from mqdelay.backends.rabbitmq.bridge.orders import Order, read_order
from mqdelay.backends.rabbitmq.inspection.probe import UNCOUNTED, Probe
from mqdelay.backends.rabbitmq.topology.wire import Unreadable
from tests.support import eventually
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

everywhere = pytest.mark.targets(*LADDERS)
once = pytest.mark.targets("rabbitmq-4.3")


async def bridge(site):
    return (await site.client())._session.backend.bridge(Forwarding("events", "keep", "delayed"))


def counts(bridging):
    return {count.event: count.messages for count in bridging.counts()}


@pytest.fixture
async def got(theirs):
    return await theirs.listen(await theirs.exchange())


async def put(theirs, key, body, delay, **options):
    await theirs.publish("delayed", body, delay=delay, headers={"x-delay-key": key}, **options)


async def cancel(theirs, key):
    await theirs.publish("delayed", b"cancel", "any", headers={"x-delay-cancel": key})


def start_no_delay_before(patch, orders):
    """Until the bridge has read so many. Then none comes back ahead of the last, however slow the test is."""
    receive, send, read = Intake._receive, Intake._send, []

    def count(intake, received):
        read.append(received)
        receive(intake, received)

    async def send_after_the_last(*arguments):
        await eventually(lambda: len(read) >= orders)
        await send(*arguments)

    patch.setattr(Intake, "_receive", count)
    patch.setattr(Intake, "_send", send_after_the_last)


@pytest.mark.parametrize(
    ("headers", "order"),
    [
        ({"x-delay-key": 7, "x-delay": 5}, Order("7", 5)),
        ({"x-delay-key": 7.0, "x-delay-cancel": False}, Order("7", 0)),
        ({"x-delay-key": b"a", "x-delay-cancel": "false"}, Order("a", 0)),
        ({"x-delay-key": None, "x-delay-cancel": None}, Order(None, 0)),
        ({"x-delay-cancel": 1}, Order("1", None)),
        ({"x-delay-cancel": "a", "x-delay": "junk"}, Order("a", None)),
        *(({"x-delay-key": "a", "x-delay-cancel": yes}, Order("a", None)) for yes in (True, "true", 1, "a")),
        ({"x-delay-cancel": True}, None),
        ({"x-delay-key": "a", "x-delay-cancel": "b"}, None),
        *(({"x-delay-key": key}, None) for key in ("", "k" * 256, True, 1.5, [1], b"\xff")),
        ({"x-delay-key": "a", "x-delay": 900 * 86_400_000}, None),
    ],
)
def test_the_headers_are_read_as_clients_write_them(headers, order):
    if order:
        assert read_order(headers) == order
    else:
        with pytest.raises(Unreadable):
            read_order(headers)


@everywhere
async def test_a_key_is_replaced_and_cancelled_in_order(site, theirs, got, monkeypatch):
    start_no_delay_before(monkeypatch, orders=6)
    async with await bridge(site) as bridging:
        started = time.time()
        await put(theirs, "replaced", b"old", 500)
        await put(theirs, "replaced", b"new", 900, correlation_id="c")
        await put(theirs, 7, b"cancelled", 500)
        await cancel(theirs, "7")
        await cancel(theirs, "again")
        await put(theirs, "again", b"again", 0)
        assert await got.wait_for(2) == [b"again", b"new"]
        assert bridging.healthy
    [new] = [message for message in got if message.body == b"new"]
    assert got.times[b"new"] >= started + 0.9
    assert (new.exchange, new.routing_key, new.correlation_id) == ("events", "order", "c")
    assert (new.headers["x-delay-key"], new.headers["x-delay"]) == ("replaced", -900)


@once
async def test_a_cancel_holds_though_no_bridge_ran_until_after_the_due_time(site, theirs, got, monkeypatch):
    receive = Intake._receive

    def leave_all_but_new_messages(intake, received):
        if received.properties.headers.get("x-delay", 0) > 0:
            receive(intake, received)

    with monkeypatch.context() as patch:
        patch.setattr(Intake, "_receive", leave_all_but_new_messages)
        start_no_delay_before(patch, orders=3)
        async with await bridge(site) as first:
            await put(theirs, "7", b"cancelled", 2000)
            await put(theirs, "8", b"wanted", 2100)
            await cancel(theirs, "7")
            await eventually(lambda: counts(first)["delayed"] == 2)
    await theirs.wait_for_depth("mqdelay.bridge.delayed", 3)
    async with await bridge(site) as second:
        await eventually(lambda: counts(second)["withdrawn"] == 1)
        assert await got.wait_for(1) == [b"wanted"]


@everywhere
async def test_order_survives_bridges_that_die_holding_messages(site, theirs, got, monkeypatch):
    async with await bridge(site) as first:
        await cancel(theirs, "first")
        await eventually(lambda: counts(first)["cancels"])
    for step in range(5):
        await asyncio.gather(*(put(theirs, key, b"%d.%d" % (key, step), 0) for key in range(40)))
        await asyncio.gather(*(cancel(theirs, key) for key in range(40) if step < 4 or key % 2))
    await theirs.wait_for_depth("mqdelay.bridge.delayed", 380)

    for _ in range(2):
        with monkeypatch.context() as patch:
            held = []
            patch.setattr(Intake, "_receive", lambda _, received, held=held: held.append(received))
            async with await bridge(site):
                await eventually(lambda held=held: len(held) == 256)
    async with await bridge(site):
        await got.wait_for(20)
        await put(theirs, "last", b"last", 200)
        assert await got.wait_for(21) == sorted([b"last", *(b"%d.4" % key for key in range(0, 40, 2))])


@once
async def test_the_commands_work_on_a_bridges_keys(site, server, theirs, got, command, monkeypatch):
    deliver, is_in_time = Intake._deliver, asyncio.Event()

    async def deliver_after_the_commands(*arguments):
        await is_in_time.wait()
        await deliver(*arguments)

    monkeypatch.setattr(Intake, "_deliver", deliver_after_the_commands)
    mq = await site.client(with_options(site.url, management=server.management_url))
    async with await bridge(site) as bridging:
        await put(theirs, "far", b"far", 3_600_000, message_id="m")
        await eventually(lambda: counts(bridging)["delayed"])
        [far] = await Admin(mq).waiting()
        assert (far.topic, far.key, far.id) == ("delayed", "far", "m")
        await command("cancel", "delayed", "--key", "far")
        assert await Admin(mq).waiting() == []

        stopped_at = time.time_ns()
        prompt = await site.client(clock=lambda: stopped_at)
        await put(theirs, "cancelled", b"cancelled", 2000)
        await put(theirs, "moved", b"moved", 2000)
        await eventually(lambda: counts(bridging)["delayed"] == 3)
        await prompt.cancel("delayed", key="cancelled")
        later = (await prompt.get("delayed", key="moved")).due_at + timedelta(milliseconds=500)
        receipt = await prompt.reschedule("delayed", key="moved", at=later)
        is_in_time.set()
        assert await got.wait_for(1) == [b"moved"]
        assert got.times[b"moved"] >= receipt.due_at.timestamp()


async def leading(site, theirs):
    """A bridge that has met a key, and so reads as far ahead as it ever will."""
    bridging = await site.enter_async_context(await bridge(site))
    await cancel(theirs, "first")
    await eventually(lambda: counts(bridging)["cancels"])
    return bridging


@once
async def test_order_survives_a_lost_connection_that_the_broker_thinks_open(site, theirs, got, monkeypatch):
    monkeypatch.setattr("mqdelay.backends.rabbitmq.bridge.bridge._STANDBY_SECONDS", 1)
    connector = (await leading(site, theirs))._broker.forwarding
    with monkeypatch.context() as patch:
        held = []
        patch.setattr(Intake, "_start", lambda _, received, *__, **___: held.append(received))
        await asyncio.gather(*(put(theirs, "7", b"old", 0) for _ in range(256)))
        await put(theirs, "7", b"new", 0)
        await eventually(lambda: len(held) == 256)
        await theirs.wait_for_depth("mqdelay.bridge.delayed", 1)

        patch.setattr(socket.socket, "shutdown", lambda *_: None)
        with connector.connection._pika._transport._sock.dup():
            connector.connection.abort("a firewall forgot it")
            await asyncio.sleep(1.5)  # Time to reconnect, and to give back what it read then.
    assert await got.wait_for(1) == [b"new"]


@once
async def test_a_bridge_does_not_read_until_it_knows_that_no_other_does(site, theirs, got, monkeypatch):
    looks = []

    async def too_busy(_, queue, **__):
        looks.append(queue)
        return UNCOUNTED

    monkeypatch.setattr(Probe, "queue", too_busy)
    async with await bridge(site):
        await put(theirs, "7", b"waits", 0)
        await eventually(lambda: got or looks.count("mqdelay.bridge.delayed") > 4)
        assert not got
        monkeypatch.undo()
        await got.wait_for(1)


@once
async def test_an_unexpected_error_costs_no_later_message_of_its_key(site, theirs, got, monkeypatch, caplog):
    await leading(site, theirs)
    monkeypatch.setattr(Intake, "_cancel", lambda *_: 1 / 0)
    await cancel(theirs, "7")
    await eventually(lambda: "ZeroDivisionError" in caplog.text)
    monkeypatch.undo()
    await put(theirs, "7", b"wanted", 0)
    assert await got.wait_for(1) == [b"wanted"]
    await theirs.wait_for_depth("mqdelay.unreadable", 1)


@once
async def test_a_bridge_stops_in_a_scope_that_cancels_it_again_and_again(site, theirs, got):
    with anyio.CancelScope() as scope:
        async with await bridge(site):
            await theirs.wait_for_bridges()
            scope.cancel()
    for name in ("mqdelay.bridge.delayed", "mqdelay.outlet.events"):
        assert (await theirs.channel.declare_queue(name, passive=True)).declaration_result.consumer_count == 0
