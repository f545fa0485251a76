"""One call on a connection that the user already holds."""

import asyncio
import gc
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import aio_pika
import pika
import pytest

from harness import Proxy
from mqdelay import ConfigurationError, InvalidArgument, NotSent, OutcomeUnknown, PublishError, Refused
from mqdelay.adapters import _publisher as _publisher
from mqdelay.adapters import aio_pika as aio_pika_adapter
from mqdelay.adapters import pika as pika_adapter
from mqdelay.adapters._aiormq.channel import REQUESTS_AT_ONCE
from mqdelay.adapters._aiormq.driver import AiormqDriver
from tests.servers.adoption.programs import PROGRAMS
from tests.servers.adoption.theirs import vhost
from tests.support import eventually
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
everywhere = pytest.mark.targets(*LADDERS)
once = pytest.mark.targets("rabbitmq-4.3")


@pytest.fixture(params=PROGRAMS)
async def program(request, site, theirs):
    await theirs.exchange()
    program = PROGRAMS[request.param]()
    await program.open(site, site.url)
    return program


async def stalled_program(site, theirs, name):
    """One that has published, through a proxy that now passes nothing on."""
    await theirs.exchange()
    proxy, program = site.enter_context(Proxy(site.url)), PROGRAMS[name]()
    await program.open(site, proxy.url)
    for _ in range(2):  # With aio-pika, the second opens the shared channel.
        await program.publish(b"before", delay="1h")
    proxy.stall()
    return proxy, program


@everywhere
async def test_the_message_arrives_on_time_and_intact(theirs, program):
    got, copied = await theirs.listen(key="eu.*"), await theirs.listen(key="audit", name="audit")
    headers = {"n": 2**40, "exact": 1234567890.125, "nested": {"list": [1, "a"]}, "CC": ["audit"]}
    properties = {
        **dict.fromkeys(["app_id", "correlation_id", "message_id", "reply_to", "type"], "mine"),
        "content_type": "text/plain",
        "content_encoding": "gzip",
        "priority": 3,
        "user_id": "guest",
    }
    before = datetime.now(UTC)
    given = {**properties, "headers": dict(headers), "timestamp": 1_700_000_000}
    receipt = await program.publish(b"\xff", given, key="eu.größe", delay="320ms")

    assert await got.wait_for(1) == await copied.wait_for(1) == [b"\xff"]
    assert got.times[b"\xff"] >= receipt.due_at.timestamp() >= before.timestamp() + 0.32
    assert (got[0].routing_key, got[0].timestamp.timestamp(), receipt.id) == (
        "eu.größe",
        1_700_000_000,
        "mine",
    )
    assert {name: getattr(got[0], name) for name in properties} == properties
    assert headers.items() <= got[0].headers.items()
    assert given["headers"] == headers


@everywhere
async def test_a_received_message_can_be_delayed_again_and_again(theirs, program):
    got, headers = await theirs.listen(), {"mine": 1, "x-delay": -5000}
    for trip, delay in enumerate(["110ms", "110ms", "100ms", "10ms"], 1):
        receipt = await program.publish(b"%d" % trip, {"headers": headers}, delay=delay)
        await got.wait_for(trip)
        assert got.times[b"%d" % trip] >= receipt.due_at.timestamp()
        headers = got[-1].headers
    assert (headers["mine"], "mqdelay-1s" in headers) == (1, False)


@everywhere
async def test_a_refusal_leaves_the_channel_and_other_messages_alone(theirs, program):
    got = await theirs.listen()
    with pytest.raises(ConfigurationError, match="'missing' does not exist"):
        await program.publish(b"no", exchange="missing", delay="10ms")
    good = [program.publish(b"%d" % n, delay="10ms") for n in range(20)]
    forged = program.publish(b"no", {"user_id": "someone"}, delay="10ms")
    outcomes = await asyncio.gather(*good[:10], forged, *good[10:], return_exceptions=True)

    assert [type(outcome) for outcome in outcomes if isinstance(outcome, Exception)] == [Refused]
    assert "user_id" in str(outcomes[10])
    await eventually(lambda: set(got.bodies) == {b"%d" % n for n in range(20)})
    assert program.is_open


@once
async def test_a_publish_that_the_broker_does_not_take_is_an_error(site, server, theirs, program):
    await program.publish(b"first", delay="1h")
    policy = {"pattern": "wait", "definition": {"max-length": 1}, "apply-to": "queues"}
    server.api("PUT", f"policies/{vhost(site.url)}/cap", policy)

    async def refused():
        try:
            await program.publish(b"more", delay="1h", timeout="1s")
        except PublishError as error:  # Unknown, if the deadline falls in the middle of a try.
            return isinstance(error, Refused) and "capped" in str(error)

    await eventually(refused)


@once
@pytest.mark.parametrize("lost", ["mqdelay.wait.200ms", "mqdelay.out.events:order", "mqdelay.level.100ms"])
async def test_it_mends_what_was_deleted_and_sends_parked_messages_on(theirs, program, lost, monkeypatch):
    monkeypatch.setattr(_publisher, "_SWEEP_EVERY_SECONDS", 0)
    got = await theirs.listen()
    await program.publish(b"before", delay="200ms")
    await got.wait_for(1)
    await (theirs.channel.exchange_delete if "level" in lost else theirs.channel.queue_delete)(lost)
    receipt = await program.publish(b"missed", delay="200ms")

    async def arrived():
        await program.publish(b"other", delay="1h")
        return b"missed" in got.bodies

    await eventually(arrived)
    assert got.times[b"missed"] >= receipt.due_at.timestamp()


@once
async def test_parked_messages_of_other_kinds_do_not_hide_its_own(theirs, program, monkeypatch):
    monkeypatch.setattr(_publisher, "_SWEEP_EVERY_SECONDS", 0)
    monkeypatch.setattr(_publisher, "_SWEEP_LIMIT", 1)
    got = await theirs.listen()
    await program.publish(b"before", delay="1h")
    for body, headers in [
        (b"for a missing group", {"mqdelay-to": "ready.a:order", "mqdelay-due": 1}),
        (b"unreadable", {"mqdelay-to": "topics", "mqdelay-due": "tomorrow"}),
        (b"for a topic", {"mqdelay-to": "topics", "mqdelay-due": 1}),
        (b"missed", {"mqdelay-to": "out.events", "mqdelay-due": 1}),
    ]:
        await theirs.publish("mqdelay.parked", body, headers=headers)

    async def arrived():
        await program.publish(b"other", delay="1h")
        return got.bodies == [b"missed"]

    await eventually(arrived)
    for queue in ["mqdelay.parked", "mqdelay.unreadable", "mqdelay.unclaimed.order"]:
        await theirs.wait_for_depth(queue, 1)


@once
async def test_a_channel_closed_under_many_publishes_spares_the_connection(theirs, program):
    got = await theirs.listen()
    await program.publish(b"before", delay="1h")
    await theirs.channel.exchange_delete("mqdelay.due")

    async def publish_a_few(lane):
        for n in range(5):
            await asyncio.sleep(lane % 7 / 2000)
            await program.publish(b"%d %d" % (lane, n), timeout="1m")

    await asyncio.gather(*map(publish_a_few, range(50)))
    await eventually(lambda: len(set(got.bodies)) == 250)
    assert program.is_open


@pytest.fixture
async def pipelining(site, theirs):
    """The program whose messages share a channel."""
    await theirs.exchange()
    program = PROGRAMS["aio-pika"]()
    await program.open(site, site.url)
    return program


@once
@pytest.mark.parametrize(
    "flaw",
    [{"user_id": "someone"}, {"headers": {"CC": "not a list"}}, {"reply_to": "amq.rabbitmq.reply-to"}],
    ids=str,
)
async def test_a_refusal_among_messages_with_one_id_reaches_its_caller_and_repeats_none(
    theirs, pipelining, flaw
):
    got, bodies = await theirs.listen(), [b"", b"x" * 300_000, *(b"%d" % n for n in range(60))]
    await pipelining.publish(b"y" * 300_000)
    calls = [pipelining.publish(body, {"message_id": "same"}) for body in bodies]
    calls.insert(30, pipelining.publish(b"no", {"message_id": "same", **flaw}))
    outcomes = await asyncio.gather(*calls, return_exceptions=True)

    assert {n: type(each) for n, each in enumerate(outcomes) if isinstance(each, Exception)} == {30: Refused}
    await pipelining.publish(b"last")
    expected = [b"y" * 300_000, *bodies, b"last"]
    await eventually(lambda: set(got.bodies) == set(expected))
    assert len(got.bodies) == len(expected)


@once
async def test_a_full_rung_fails_only_its_own_among_messages_with_one_id(site, server, theirs, pipelining):
    def publish(delay, timeout):
        return pipelining.publish(b"", {"message_id": "same"}, delay=delay, timeout=timeout)

    async def is_full():
        [outcome] = await asyncio.gather(publish("1h", "250ms"), return_exceptions=True)
        return isinstance(outcome, Refused)

    await asyncio.gather(publish("1h", "1m"), publish("2h", "1m"))
    policy = {"pattern": "wait.1h", "definition": {"max-length": 1}, "apply-to": "queues"}
    server.api("PUT", f"policies/{vhost(site.url)}/cap", policy)
    await eventually(is_full)
    calls = [call for _ in range(20) for call in (publish("1h", "500ms"), publish("2h", "1m"))]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)

    assert [isinstance(outcome, PublishError) for outcome in outcomes] == [True, False] * 20
    await theirs.wait_for_depth("mqdelay.wait.2h", 21)


@once
async def test_messages_survive_when_another_closes_the_channel_that_they_share(theirs, pipelining, caplog):
    got = await theirs.listen()

    async def publish_a_few(trip, lane):
        for n in range(4):
            await asyncio.sleep(lane % 7 / 2000)
            await pipelining.publish(
                b"%d %d %d" % (trip, lane, n), delay="1h" if lane % 10 == 9 else None, timeout="1m"
            )

    for trip in range(3):
        for delay in ("1h", None):
            await pipelining.publish(b"longer than the rest", delay=delay)
        await theirs.channel.exchange_delete("mqdelay.level.1h")
        await asyncio.gather(*(publish_a_few(trip, lane) for lane in range(50)))
    await eventually(lambda: len(set(got.bodies)) == 1 + 3 * 45 * 4)
    await theirs.wait_for_depth("mqdelay.wait.1h", 3 + 3 * 5 * 4)
    assert pipelining.is_open
    assert not [record.message for record in caplog.records if record.name.startswith(("aiormq", "asyncio"))]


@once
async def test_a_round_delay_stays_one_rung_while_it_waits_for_its_turn(theirs, pipelining):
    await asyncio.gather(*(pipelining.publish(b"", delay="1h", timeout="30s") for _ in range(600)))
    await theirs.wait_for_depth("mqdelay.wait.1h", 600)


@once
async def test_a_lost_connection_is_reported_to_every_caller(site, theirs):
    proxy, program = await stalled_program(site, theirs, "aio-pika")
    asyncio.get_running_loop().call_later(0.3, proxy.refuse)
    calls = [program.publish(b"", {"message_id": "same"}, delay="1h", timeout="1m") for _ in range(300)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [OutcomeUnknown] * 256 + [NotSent] * 44
    assert all("connection" in str(outcome) for outcome in outcomes)


@once
@pytest.mark.parametrize("name", ["aio-pika", "pika"])
async def test_a_late_answer_is_not_taken_for_the_next_publishs(site, theirs, name):
    proxy, program = await stalled_program(site, theirs, name)
    with pytest.raises(OutcomeUnknown):
        await program.publish(b"forged", {"user_id": "someone"}, delay="1h", timeout="500ms")

    asyncio.get_running_loop().call_later(0.2, proxy.heal)
    assert await program.publish(b"honest", delay="1h", timeout="1m")
    assert program.is_open


@once
async def test_a_refusal_that_comes_after_its_call_gave_up_is_not_logged(site, theirs):
    proxy, program = await stalled_program(site, theirs, "aio-pika")
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    queue = await theirs.channel.declare_queue("full", durable=True, arguments=full)
    await queue.bind("mqdelay.level.1h", "#")
    with pytest.raises(PublishError):
        await program.publish(b"late", delay="1h", timeout="500ms")

    proxy.heal()
    with pytest.raises(PublishError):
        await program.publish(b"next", delay="1h", timeout="1s")
    gc.collect()  # `site` fails the test if asyncio reports an error that nobody saw.


@once
@pytest.mark.parametrize("how", ["timed out", "cancelled"])
async def test_giving_up_at_any_point_spares_the_connection(site, server, theirs, how, caplog):
    await theirs.exchange()
    got, exchange = await theirs.listen(), await theirs.channel.get_exchange("events")

    async def give_up(number):
        # Each opens channels, and has the broker close some: over a forged user, or a missing queue.
        message = aio_pika.Message(b"maybe", user_id="someone" if number % 2 else None)
        seconds = (1 + number % 40) / 1000
        timeout = timedelta(seconds=max(seconds, 0.01)) if how == "timed out" else "1m"
        with suppress(PublishError, TimeoutError):
            async with asyncio.timeout(seconds if how == "cancelled" else None):
                await aio_pika_adapter.publish_later(exchange, message, "abc"[number % 3], timeout=timeout)

    for first in range(0, 600, 4):
        await asyncio.gather(*map(give_up, range(first, first + 4)))
    await aio_pika_adapter.publish_later(exchange, aio_pika.Message(b"last"), "a", timeout="1m")
    await eventually(lambda: b"last" in got.bodies)
    assert not [record.message for record in caplog.records if record.name.startswith("aiormq")]
    channels = theirs.connection.transport.connection.channels
    await eventually(lambda: len(channels) <= 2 + REQUESTS_AT_ONCE)  # Theirs, and the shared one.


@once
async def test_a_channel_that_opens_after_its_call_gave_up_is_closed(site, theirs, caplog):
    await theirs.exchange()
    proxy, program = site.enter_context(Proxy(site.url)), PROGRAMS["aio-pika"]()
    await program.open(site, proxy.url)
    connection = program.connection.transport.connection
    proxy.stall()
    for _ in range(3):
        with pytest.raises(NotSent):
            await program.publish(b"never", timeout="50ms")
    proxy.heal()
    await eventually(lambda: len(connection.channels) == 1)
    got = await theirs.listen()
    await program.publish(b"after")
    assert await got.wait_for(1) == [b"after"]
    assert not connection.is_closed
    assert not [record.message for record in caplog.records if record.name.startswith("aiormq")]


@once
async def test_sweeping_gets_only_what_is_left_of_the_timeout(program, monkeypatch):
    sweeps, allowances = [], []

    async def sweep(publisher, router):
        sweeps.append(router)

    for driver in (AiormqDriver, pika_adapter._Driver):
        monkeypatch.setattr(
            driver, "turn", lambda self, s, turn=driver.turn: allowances.append(s) or turn(self, s)
        )
    monkeypatch.setattr(_publisher.AdapterPublisher, "_sweep", sweep)
    await program.publish(b"", delay="1h", timeout="1m")
    assert sweeps and allowances[1] < allowances[0]


@once
async def test_refusals_do_not_reach_a_blocking_consumer(site, theirs):
    await theirs.queue("incoming", await theirs.exchange(), "order")
    await theirs.publish("events", b"first")

    def consume():
        seen = []

        def handle(channel, _method, _properties, body):
            seen.append(body)
            if body == b"again":
                channel.stop_consuming()
                return
            with pytest.raises(ConfigurationError):
                pika_adapter.publish_later(channel, "missing", "order", b"never")
            pika_adapter.publish_later(channel, "events", "order", b"again", delay="10ms")

        with pika.BlockingConnection(pika.URLParameters(site.url)) as connection:
            channel = connection.channel()
            channel.basic_consume("incoming", handle, auto_ack=True)
            channel.start_consuming()
            connection.sleep(0)
        return seen

    assert await asyncio.to_thread(consume) == [b"first", b"again"]


@once
async def test_a_first_publish_logs_nothing(program, caplog):
    await program.publish(b"", delay="1h")
    assert not caplog.records


@once
async def test_times_namespaces_and_dropping(theirs, program):
    got, at = await theirs.listen(key="wanted"), datetime.now(UTC) + timedelta(seconds=0.5)
    options = {"at": at, "namespace": "shop", "unroutable": "drop"}
    await program.publish(b"dropped", **options)
    await program.publish(b"wanted", key="wanted", **options)
    assert await got.wait_for(1) == [b"wanted"]
    assert got.times[b"wanted"] >= at.timestamp()
    assert got[0].headers["x-death"][0]["queue"] == "shop.drop.events:wanted"


@once
async def test_what_would_spoil_the_delay_is_refused(program):
    for properties, options, reason in [
        ({"expiration": 5}, {}, "expiration"),
        ({"headers": {"BCC": ["a"]}}, {}, "BCC"),
        ({"headers": {"x-delay": "500"}}, {}, "x-delay"),
        ({"headers": {"x-opt-delivery-time": 2**42}}, {}, "x-opt-delivery-time"),
        ({"headers": {"odd": object()}}, {}, "header"),
        ({}, {"key": "k" * 256}, "routing key"),
        ({}, {"delay": 5}, "bare number"),
        ({}, {"unroutable": "ignore"}, "keep or drop"),
        ({}, {"namespace": "a.b"}, "namespace"),
    ]:
        with pytest.raises(InvalidArgument, match=reason):
            await program.publish(b"", properties, **options)


@once
@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_lost_connection_is_an_error_that_says_what_is_known(site, theirs, name):
    proxy, program = await stalled_program(site, theirs, name)
    if name == "blocking-pika":  # It has no deadlines.
        asyncio.get_running_loop().call_later(0.5, proxy.refuse)
    with pytest.raises(OutcomeUnknown):
        await program.publish(b"unknown", delay="1h", timeout="500ms")
    proxy.refuse()
    await eventually(lambda: not program.is_open)
    with pytest.raises(NotSent):
        await program.publish(b"never", delay="1h", timeout="500ms")

    proxy.heal()
    if name == "aio-pika":
        assert await program.publish(b"after", delay="1h", timeout="1m")
