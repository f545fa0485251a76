"""The documented wire format, and what other AMQP clients send."""

import asyncio
import itertools
import struct
import time
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import aio_pika
import pika
import pytest

from mqdelay import Client, Outgoing, Reject, Retry
from mqdelay.admin import Admin
from tests.servers.rabbitmq.support import outsider, wait_for_depth
from tests.support import declare, eventually, wait_for_dead
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.targets(*LADDERS)


async def take(channel, queue):
    queue = await channel.get_queue(queue)
    return await eventually(lambda: queue.get(no_ack=True, fail=False))


async def test_another_client_reads_the_message_on_time(site, mq):
    await declare(mq)
    receipt = await mq.publish("order", {"order_id": 7}, delay="1.23s", headers={"tenant": "a"})
    async with outsider(site) as channel:
        message = await take(channel, "mqdelay.ready.a:order")

    assert datetime.now(UTC) >= receipt.due_at
    assert (message.body, message.routing_key, message.message_id) == (b'{"order_id":7}', "order", receipt.id)
    assert (message.content_type, message.delivery_mode, message.expiration) == ("application/json", 2, None)
    assert message.headers["mqdelay-due"] == round(receipt.due_at.timestamp() * 1000)
    assert (message.headers["mqdelay-to"], message.headers["tenant"]) == ("topics", "a")


async def test_a_round_delay_waits_in_one_rung(site, mq):
    await mq.publish("order", 1, delay="30m")
    await wait_for_depth(site, "mqdelay.wait.30m", 1)


@pytest.mark.targets("rabbitmq-4.3")
@pytest.mark.parametrize("keyed", [False, True])
async def test_a_round_delay_waits_in_one_rung_in_a_batch_too(site, keyed):
    mq = await site.client(timeout="2m")  # A busy broker's silence must not make it send second copies.
    await mq.publish("order", 0, delay="10m", key="first" if keyed else None)

    def slowly_made():
        for n in range(1500):
            yield Outgoing("order", n, delay="10m", key=n if keyed else None)
        time.sleep(0.05)

    receipts = await mq.publish_many(slowly_made())
    await wait_for_depth(site, "mqdelay.wait.10m", 1501)
    assert [receipt.due_at for receipt in receipts] == sorted(receipt.due_at for receipt in receipts)


@pytest.mark.targets("rabbitmq-4.3")
@pytest.mark.parametrize("key", [None, 7])
async def test_a_round_delay_waits_in_one_rung_though_the_process_pauses(site, key):
    pauses = itertools.count(step=15_000_000)
    async with Client(site.url, clock=lambda: time.time_ns() + next(pauses)) as mq:
        await mq.publish("order", 0, delay="6h", key=key)
        await mq.publish_many([Outgoing("order", 1, delay="6h", key=key)])
    await wait_for_depth(site, "mqdelay.wait.6h", 2)


async def test_another_client_reads_a_dead_letter(site, mq):
    def act(message):
        raise Reject("no stock")

    await site.record(act=act)
    await mq.publish("order", b'{ "spaced" : 1.0 }')
    async with outsider(site) as channel:
        message = await take(channel, "mqdelay.dead.a:order")
    assert (message.body, message.headers["mqdelay-error"]) == (b'{ "spaced" : 1.0 }', "Reject: no stock")


async def test_a_message_with_no_mqdelay_headers_is_due_now_even_before_any_worker(site, mq):
    async with outsider(site) as channel:
        topics = await channel.get_exchange("mqdelay.topics")
        for body in [b"{bad", b'"good"']:
            await topics.publish(aio_pika.Message(body), "order")
    assert await (await site.record()).wait_for(1) == ["good"]
    assert [letter.body for letter in await wait_for_dead(mq, 1)] == [b"{bad"]


class Raw(bytes):
    """A header value that is already encoded, for values that pika would refuse to write."""


def publish_raw(site, body, **properties):
    encode = pika.data._encode_value

    def encode_raw(pieces, value, depth):
        if not isinstance(value, Raw):
            return encode(pieces, value, depth)
        pieces.append(bytes(value))
        return len(value)

    with (
        mock.patch("pika.data._encode_value", encode_raw),
        pika.BlockingConnection(pika.URLParameters(site.url)) as connection,
    ):
        channel = connection.channel()
        channel.confirm_delivery()
        channel.basic_publish("mqdelay.topics", "order", body, pika.BasicProperties(**properties))


def nested_arrays(levels):
    value = b"V"
    for _ in range(levels):
        value = b"A" + struct.pack(">I", len(value)) + value
    return Raw(value)


ODD_BUT_READABLE = [
    {"headers": {"list": [1, {"a": None}], "decimal": Decimal("1.5"), "bytes": b"\xff", b"\xfe": 1}},
    {
        "headers": {
            "far": Raw(b"T" + b"\x7f" + b"\xff" * 7),
            "latin": Raw(b"S\0\0\0\x01\xe9"),
            "byte": Raw(b"b\xff"),
        }
    },
    {"headers": {"x-delivery-count": 99, "x-delay": "soon", "mqdelay-attempt": 0}},
    {"message_id": b"\xff" * 255, "content_type": b"\xff", "timestamp": 2**62, "priority": 255},
]
UNREADABLE = [
    {"headers": {"mqdelay-due": "tomorrow"}},
    {"headers": {"mqdelay-due": 2**62}},
    {"headers": {"mqdelay-attempt": -1}},
    {"headers": {"mqdelay-key": [1]}},
    {"headers": {"huge": "x" * 100_000}},
    {"headers": {"deep": nested_arrays(200)}},
]


@pytest.mark.filterwarnings("ignore:.*BlockingConnection:DeprecationWarning")
async def test_odd_messages_are_handled_or_set_aside_and_never_cost_the_connection(site, mq, caplog):
    def act(message):
        if message.attempt == 1:
            raise Retry("10ms")

    seen = await site.record(act=act)
    for properties in UNREADABLE + ODD_BUT_READABLE:
        await asyncio.to_thread(publish_raw, site, b"1", **properties)
    await asyncio.to_thread(publish_raw, site, b"1" + b" " * (16 * 2**20 - 1))

    await wait_for_depth(site, "mqdelay.dead.a:order", len(UNREADABLE))
    await seen.wait_for(2 * (len(ODD_BUT_READABLE) + 1))
    assert "Cannot read" not in caplog.text


async def test_another_publishers_properties_survive_a_retry_a_dead_letter_and_a_replay(site, mq):
    theirs = {
        "content_encoding": "utf-8",
        "correlation_id": "c-7",
        "reply_to": "answers",
        "type": "order.placed",
        "app_id": "shop",
    }
    seen = await site.record(act=lambda message: 1 / 0, retry=["10ms"])
    async with outsider(site) as channel:
        await channel.default_exchange.publish(aio_pika.Message(b"1", **theirs), "mqdelay.ready.a:order")
    await wait_for_dead(mq, 1)
    await Admin(mq).replay("a", "order")
    await seen.wait_for(3)
    assert [message.properties for message in seen.messages[:3]] == [theirs] * 3


@pytest.mark.filterwarnings("ignore:.*BlockingConnection:DeprecationWarning")
async def test_unreadable_messages_are_set_aside_beside_a_long_handler(site, mq):
    seen = await site.record(act=lambda message: asyncio.Event().wait())
    await mq.publish("order", "long")
    await seen.wait_for(1)
    await asyncio.sleep(2.5)  # Before 4.3, its channel is now in a transaction.
    for properties in UNREADABLE:
        await asyncio.to_thread(publish_raw, site, b"1", **properties)
    await wait_for_depth(site, "mqdelay.dead.a:order", len(UNREADABLE))
