"""`?exchange=`: delivering to an exchange of the user's."""

import pytest

from mqdelay import Client, ConfigurationError, InvalidArgument, Outgoing, Unsupported, Worker
from tests.servers.adoption.theirs import vhost
from tests.support import eventually
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

everywhere = pytest.mark.targets(*LADDERS, "plugin")
once = pytest.mark.targets("rabbitmq-4.3")


async def client_for(site, exchange="events", **options):
    return await site.client(with_options(site.url, exchange=exchange, **options))


@everywhere
@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("direct", {"key": "eu.order"}, {"key": "order"}),
        ("topic", {"key": "*.order"}, {"key": "us.#"}),
        ("fanout", {"key": "any"}, None),
        (
            "headers",
            {"match": {"x-match": "all", "tenant": "a"}},
            {"match": {"x-match": "all", "tenant": "b"}},
        ),
    ],
    ids=["direct", "topic", "fanout", "headers"],
)
async def test_a_delay_changes_neither_recipients_nor_message(site, theirs, kind, right, wrong):
    await theirs.exchange(kind, kind)
    got = await theirs.listen(kind, name=f"{kind}-right", **right)
    others = await theirs.listen(kind, name=f"{kind}-wrong", **wrong) if wrong else []
    mq, headers = await client_for(site, kind), {"tenant": "a", "big": 2**40, "yes": True}
    receipts = {
        b"1": await mq.publish("eu.order", 1, headers=headers),
        b"2": await mq.publish("eu.order", 2, headers=headers, delay="310ms"),
    }

    assert await got.wait_for(2) == [b"1", b"2"]
    assert not others
    for message in got:
        receipt = receipts[message.body]
        assert got.times[message.body] >= receipt.due_at.timestamp()
        assert (message.routing_key, message.message_id) == ("eu.order", receipt.id)
        assert (message.content_type, message.delivery_mode) == ("application/json", 2)
        assert headers.items() <= message.headers.items()


@pytest.mark.targets(*LADDERS)
async def test_the_default_exchange_and_odd_names_work(site, theirs):
    await theirs.queue("order")
    direct = await theirs.consume("order")
    await theirs.exchange("shop: events/eu")
    odd = await theirs.listen("shop: events/eu")
    for name in ["", "shop:%20events/eu"]:
        await (await client_for(site, name)).publish("order", 1, delay="100ms")
    assert await direct.wait_for(1) == await odd.wait_for(1) == [b"1"]


@pytest.mark.targets(*LADDERS)
async def test_a_missing_exchange_is_named_and_not_created(site, server):
    with pytest.raises(ConfigurationError, match="'events' does not exist"):
        await client_for(site)
    assert "events" not in [found["name"] for found in server.api("GET", f"exchanges/{vhost(site.url)}")]


@pytest.mark.targets(*LADDERS)
@pytest.mark.parametrize("trouble", ["unroutable", "full"])
async def test_a_target_in_trouble_loses_nothing_and_holds_up_no_other(
    site, server, theirs, trouble, request
):
    if trouble == "unroutable":
        request.getfixturevalue("broker_alone")
    site.enter_context(server.quick_retries())
    await theirs.exchange()
    fine = await theirs.listen(key="other")
    if trouble == "full":
        await theirs.queue(
            "orders", "events", "order", arguments={"x-max-length": 5, "x-overflow": "reject-publish"}
        )
    mq = await client_for(site)
    await mq.publish_many(
        Outgoing("order", n, delay="100ms") for n in range(300 if trouble == "unroutable" else 8)
    )
    await mq.publish("other", "through", delay="100ms")
    assert await fine.wait_for(1) == [b'"through"']

    if trouble == "unroutable":
        await theirs.queue("orders", "events", "order")
    got = await theirs.consume("orders")
    await eventually(lambda: len(set(got.bodies)) == (300 if trouble == "unroutable" else 8))


@pytest.mark.targets(*LADDERS)
async def test_unroutable_messages_can_be_dropped(site, theirs):
    await theirs.exchange(type="headers")
    got = await theirs.listen(match={"x-match": "all", "wanted": True})
    mq = await client_for(site, unroutable="drop")
    await mq.publish_many(Outgoing("order", n, delay="100ms") for n in range(300))
    await mq.publish("order", "wanted", delay="100ms", headers={"wanted": True})
    assert await got.wait_for(1) == [b'"wanted"']
    assert await theirs.depth("mqdelay.sink") == 0


@once
async def test_a_publisher_with_no_worker_mends_a_deleted_forwarder(site, theirs):
    await theirs.exchange()
    got, mq = await theirs.listen(), await client_for(site)
    await mq.publish("order", 1, delay="1s")
    await theirs.channel.queue_delete("mqdelay.out.events:order")
    assert await got.wait_for(1) == [b"1"]


@once
async def test_it_only_publishes(site, theirs):
    await theirs.exchange()
    mq, worker = await client_for(site), Worker("a")
    worker.on("order")(print)
    with pytest.raises(Unsupported, match="keys"):
        await mq.publish("order", 1, key="7")
    with pytest.raises(Unsupported, match="only publishes"):
        async with worker.running(mq):
            pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("exchange=&unroutable=drop", "named exchange"),
        (f"exchange={'e' * 101}", "too long"),
        ("unroutable=drop", "only with"),
    ],
)
def test_a_wrong_url_is_refused_before_any_io(options, reason):
    with pytest.raises((InvalidArgument, ConfigurationError), match=reason):
        Client(f"amqp://localhost?{options}")
