"""The steps of docs/how-to/migrate-from-the-plugin.md, on the real plugin."""

import asyncio
import json
import os
import time

import pytest

from harness import RabbitCluster, RabbitMQ
from mqdelay._model.limits import DAY_MS
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.migration.export import Exported, read_export
from tests.servers.adoption.theirs import Theirs, plain, vhost
from tests.support import eventually
from tests.targets.plugin import skip_loudly

pytestmark = [pytest.mark.targets("plugin"), pytest.mark.timeout(900)]

BRIDGE = ["--from", "orders.delay", "--to", "orders.due"]
DELAY_MS = 2000
WAITING = 100_000


class Publisher:
    """Sets `x-delay` as it always did. Only where it publishes changes."""

    def __init__(self, theirs, exchange):
        self.sent, self.counts = {}, {}
        self._where = (theirs, exchange)

    async def run(self):
        while self._where:
            (theirs, exchange), body = self._where, b"%d" % len(self.sent)
            self.sent[body] = time.time()
            await theirs.publish(exchange, body, "order.unpaid", DELAY_MS, delivery_mode=2)
            self.counts[theirs, exchange] = self.counts.get((theirs, exchange), 0) + 1
            await asyncio.sleep(0.02)

    async def move_to(self, *where):
        self._where = where
        await eventually(lambda: not where or self.counts.get(where, 0) >= 20)


@pytest.fixture(autouse=True)
def needs_rabbitmqctl(server):
    if not isinstance(server, RabbitMQ):
        skip_loudly()


@pytest.fixture
def export(site, server, command):
    async def export(*options, node=None):
        where = [] if node else ["--vhost", vhost(plain(site.url))]
        script = await command("plugin", "export-script", *where, *options)
        file = site.folder / "waiting.jsonl"
        file.write_text(await asyncio.to_thread((node or server).ctl, "eval", script))
        return file

    return export


def exported(file):
    with file.open("rb") as lines:
        heading, *messages = read_export(lines)
    assert all(isinstance(message, Exported) for message in messages)
    return heading, messages


async def two_exchanges(theirs):
    await theirs.exchange("orders", "x-delayed-message", **{"x-delayed-type": "topic"})
    queue = await theirs.queue("expiry", "orders", "order.*")
    await queue.bind(await theirs.exchange("orders.due", "topic"), "order.*")
    return await theirs.consume("expiry")


async def test_publishers_and_consumers_never_stop(site, server, theirs, command, export):
    url = plain(site.url)

    async def plugins(action):
        await asyncio.to_thread(server.exec, "rabbitmq-plugins", action, "rabbitmq_delayed_message_exchange")

    got, publisher = await two_exchanges(theirs), Publisher(theirs, "orders")
    publishing = asyncio.create_task(publisher.run())
    site.callback(publishing.cancel)
    await command("setup", *BRIDGE, url=url)
    site.process("bridge", *BRIDGE, url=url)

    # Too soon: the publisher still uses the plugin, which is delivering all the while.
    assert "Imported 0" not in await command(
        "plugin", "import", await export(), "--to", "orders.due", url=url
    )
    await publisher.move_to(theirs, "orders.delay")
    await command("plugin", "import", await export(), "--to", "orders.due", url=url)
    assert "Imported 0" in await command("plugin", "import", await export(), "--to", "orders.due", url=url)
    await theirs.channel.exchange_delete("orders")
    await plugins("disable")
    site.push_async_callback(plugins, "enable")
    await publisher.move_to()
    await publishing

    await eventually(lambda: len(got.times) == len(publisher.sent))
    assert got.bodies == sorted(publisher.sent)
    assert all(got.times[body] >= at + DELAY_MS / 1000 for body, at in publisher.sent.items())
    assert {(m.routing_key, m.headers["x-delay"]) for m in got} == {("order.unpaid", -DELAY_MS)}
    assert {m.exchange for m in got} == {"orders", "orders.due"}


async def test_an_export_takes_only_what_it_is_told_to_and_can_be_undone(theirs, export):
    got = await two_exchanges(theirs)
    await theirs.exchange("mail @2", "x-delayed-message", **{"x-delayed-type": "fanout"})
    await theirs.publish("mail @2", b"mail", delay=DAY_MS)
    await theirs.publish("mail @2", b"left", delay=600_000)
    with pytest.raises(RuntimeError, match="Choose one delayed exchange"):
        await export()

    heading, [message] = exported(await export("--from", "mail @2", "--leave", "1h"))
    assert (heading.exchange, heading.messages, heading.left, message.body) == ("mail @2", 1, 1, b"mail")
    await theirs.channel.exchange_delete("mail @2")
    assert len(exported(await export("--from", "mail @2"))[1]) == 2

    headers = {"CC": ["cc"], "BCC": ["bcc"], "raw": bytearray(b"\xff")}
    await theirs.publish("orders", b"\x00" * 300_000, "order.é +", 25_000, headers, correlation_id="c")
    _, [message] = exported(await export("--from", "orders"))
    assert (message.routing_keys[0], {*message.routing_keys[1:]}) == ("order.é +", {"cc", "bcc"})
    assert (message.properties.correlation_id, message.properties.headers["raw"]) == ("c", b"\xff")
    await asyncio.sleep(message.due_ms / 1000 + 0.5 - time.time())
    assert not got
    await export("--from", "orders", "--undo")
    assert await got.wait_for(1) == [message.body] == [b"\x00" * 300_000]


async def test_what_waits_under_delay_plugin_moves_with_its_keys(site, mq, command, export):
    seen = await site.record(url=plain(site.url))
    await mq.publish("order", "kept", delay="25s", key="kept")
    await mq.publish("order", "cancelled", delay="25s", key="gone")
    file = await export()
    await mq.cancel("order", key="gone")
    assert "Imported 2 of 2" in await command("plugin", "import", file, url=plain(site.url))
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["kept"]


async def test_one_export_covers_a_cluster_and_outlasts_a_crash(site, own_server, command, export):
    plugin = os.environ["MQDELAY_TEST_PLUGIN_FILE"]
    first, second = own_server(RabbitCluster("4.0", size=2, plugin_file=plugin)).nodes
    await two_exchanges(await Theirs.on(site, first.url))
    for node in (first, second):
        await (await Theirs.on(site, node.url)).publish("orders", node.name.encode(), delay=DAY_MS)
    _, messages = exported(await export(node=first))
    assert sorted(message.body for message in messages) == [b"rabbit@rabbit1", b"rabbit@rabbit2"]

    await asyncio.to_thread(second.kill)
    with pytest.raises(RuntimeError, match="Every node must be running"):
        await export(node=first)
    await asyncio.to_thread(second.start_again)
    heading, again = exported(await export("--leave", "2d", node=second))
    assert (heading.left, {message.id for message in again}) == (0, {message.id for message in messages})


async def test_100_000_waiting_messages_move_to_4_3(site, theirs, own_server, command, export):
    """`pytest -s` shows how long it took."""

    def delay_ms(number):
        return 30 * DAY_MS if number % 2 else 3_600_000 + number * 25_013

    async def publish(numbers):
        for number in numbers:
            body = json.dumps({"order": number}).encode()
            await theirs.publish("orders", body, "order.unpaid", delay_ms(number), {"n": number})

    new_broker = own_server(RabbitMQ("4.3"))
    new_url = new_broker.url
    new = await Theirs.on(site, new_url)
    await new.exchange("orders.due")
    new_got, old_got = await new.listen("orders.due"), await two_exchanges(theirs)
    first_ms = time.time() * 1000
    await asyncio.gather(*(publish(range(start, WAITING, 100)) for start in range(100)))
    soon_ms = time.time() * 1000 + 30_000
    await theirs.publish("orders", b"soon", "order.unpaid", 30_000)

    began = time.time()
    file = await export()
    exported_at = time.time()
    importing = site.process("plugin", "import", file, "--to", "orders.due", url=new_url)
    assert await asyncio.to_thread(importing.wait) == 0
    print(f"Exported in {exported_at - began:.0f} s, and imported in {time.time() - exported_at:.0f} s")

    soon, *messages = exported(file)[1]
    assert sorted(message.properties.headers["n"] for message in messages) == list(range(WAITING))
    for message in messages:
        number = json.loads(message.body)["order"]
        assert first_ms - 1 <= message.due_ms - delay_ms(number) <= began * 1000
    assert await new_got.wait_for(1) == [soon.body]
    assert new_got.times[b"soon"] * 1000 >= soon_ms

    # Messages move on while the rungs are counted one by one. With a consumer on every rung, none can.
    waiting = []

    async def take(message):
        waiting.append(message.headers["n"])

    for name in (await asyncio.to_thread(new_broker.ctl, "list_queues", "name")).split():
        if name.startswith("mqdelay.wait."):
            await (await new.channel.get_queue(name)).consume(take, no_ack=True)
    await eventually(lambda: len(waiting) >= WAITING, 300)
    assert (await Admin(await site.client(new_url)).stats()).waiting == 0
    assert sorted(waiting) == list(range(WAITING))
    assert (new_got.bodies, old_got) == ([b"soon"], [])
