"""What arrives, and at whom."""

import asyncio
import threading
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from mqdelay import BlockingClient, Client, Outgoing, Topic, Worker
from tests.support import Recorder, declare, eventually
from tests.targets import on_each_kind, on_each_timer, on_each_version


class Order(BaseModel):
    number: int
    note: str


async def test_a_message_arrives_as_it_was_published(site, mq):
    topic = Topic("order", Order)
    seen = await site.record("a", [topic])
    headers = {"tenant": "é'\"\n\x01\x02;--", "count": 2**40, "share": 0.1, "paid": False, "Mixed.Case": ""}
    order = Order(number=7, note="naïve ☃")
    receipt = await mq.publish(topic, order, delay="50ms", headers=headers)

    await seen.wait_for(1)
    [message] = seen.messages
    assert (message.body, message.id, message.due_at) == (order, receipt.id, receipt.due_at)
    assert (message.topic, message.key, message.attempt) == ("order", None, 1)
    assert message.headers == headers
    assert message.headers["paid"] is False


@on_each_version
async def test_bytes_pass_through_from_empty_to_the_limit(site, mq):
    topic = Topic("order", bytes)
    seen = await site.record("a", [topic])
    bodies = [b"", b"\x00", b"\xff\xfe not text", bytes(range(256)) * 4096]
    await mq.publish_many(Outgoing(topic, body, delay="20ms") for body in bodies)
    assert sorted(await seen.wait_for(4)) == sorted(bodies)


@on_each_version
async def test_the_largest_id_and_headers_arrive(site, mq):
    seen = await site.record()
    headers = {f"{n:02}": "é" * 63 for n in range(64)}
    await mq.publish("order", 1, delay="20ms", headers=headers, id="é'" * 85)
    await seen.wait_for(1)
    assert (seen.messages[0].id, seen.messages[0].headers) == ("é'" * 85, headers)


@on_each_timer
async def test_equal_messages_stay_apart_even_under_one_id(site, mq):
    seen = await site.record()
    receipts = await mq.publish_many(Outgoing("order", "same", delay="100ms") for _ in range(3))
    await mq.publish("order", "same", id=receipts[0].id)
    await seen.wait_for(4)
    assert sorted(m.id for m in seen.messages) == sorted(r.id for r in [*receipts, receipts[0]])


async def test_each_group_gets_a_copy_and_its_workers_share_it(site, mq):
    a1, a2, b = await site.record("a"), await site.record("a"), await site.record("b")
    await mq.publish_many(Outgoing("order", n, delay="100ms") for n in range(1200))

    assert sorted(await b.wait_for(1200)) == list(range(1200))
    await eventually(lambda: len(a1.bodies + a2.bodies) >= 1200)
    assert sorted(a1.bodies + a2.bodies) == list(range(1200))


@pytest.mark.names(topics=["orders", "eu.orders", "eu-orders", "b.orders", "Orders"], groups=["a", "a.b"])
@on_each_kind
async def test_similar_names_do_not_cross(site, mq):
    a = await site.record("a", ["orders", "b.orders", "eu-orders"])
    ab = await site.record("a.b", ["orders", "eu.orders"])
    for topic in ["orders", "eu.orders", "eu-orders", "b.orders", "Orders"]:
        await mq.publish(topic, topic, delay="20ms")

    await asyncio.gather(a.wait_for(3), ab.wait_for(2))
    assert sorted(await a.up_to_now(mq, topic="orders")) == ["b.orders", "eu-orders", "orders"]
    assert sorted(await ab.up_to_now(mq, topic="orders")) == ["eu.orders", "orders"]


async def test_what_fell_due_before_any_worker_goes_to_the_first_group(site):
    async with Client(site.url) as publisher:
        await publisher.publish_many(Outgoing("order", n, delay="50ms") for n in range(50))
        await publisher.publish("other", "for someone else")
    await asyncio.sleep(1.5)

    first = await site.record("a")
    assert sorted(await first.wait_for(50)) == list(range(50))
    second = await site.record("b", ["other"])
    assert await second.wait_for(1) == ["for someone else"]


@on_each_timer
async def test_a_group_that_starts_during_the_delay_gets_the_message(site, mq):
    first = await site.record("a")
    receipts = await mq.publish_many(Outgoing("order", 0, delay=f"{2**n}s") for n in range(1, 7))
    second = await site.record("b")
    still_waiting = next(receipt for receipt in receipts if receipt.due_at > datetime.now(UTC))

    def both_have_it():
        return all(still_waiting.id in [message.id for message in seen.messages] for seen in (first, second))

    await eventually(both_have_it, 120)


@on_each_kind
async def test_a_group_keeps_its_copy_while_its_workers_are_down(site, mq):
    down = Recorder("b")
    async with down.worker.running(mq):
        pass
    up = await site.record("a")
    await mq.publish("order", "kept", delay="50ms")
    await up.wait_for(1)

    async with down.worker.running(mq):
        assert await down.wait_for(1) == ["kept"]


@on_each_kind
async def test_a_declared_group_gets_its_copy_before_its_first_worker(site, mq):
    await declare(mq, "b")
    up = await site.record("a")
    await mq.publish("order", "kept", delay="50ms")
    await up.wait_for(1)
    assert await (await site.record("b")).wait_for(1) == ["kept"]


@on_each_kind
async def test_handlers_publish_through_their_message(site, mq):
    worker, threads = Worker("a"), []

    @worker.on("order")
    def plain(message):
        threads.append(threading.current_thread())
        message.client.blocking.publish("other", message.body + 1, delay="20ms")

    await site.run(worker)
    seen = await site.record("b", ["other"])
    await mq.publish("order", 1)
    assert await seen.wait_for(1) == [2]
    assert threads != [threading.main_thread()]


@on_each_kind
async def test_one_blocking_client_serves_many_threads(site):
    seen = await site.record()

    def publish_from_threads():
        with BlockingClient(site.url) as mq:
            ids = []

            def publish():
                for _ in range(200):
                    ids.append(mq.publish("order", 0, delay="10ms").id)

            threads = [threading.Thread(target=publish) for _ in range(16)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return set(ids)

    ids = await asyncio.to_thread(publish_from_threads)
    assert len(ids) == 3200
    await eventually(lambda: len(seen.messages) >= 3200)
    assert {message.id for message in seen.messages} == ids
