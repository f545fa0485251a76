"""What every sender owes its user: the client, the adapters, Celery, Dramatiq and the bridge."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, ExitStack, contextmanager

import dramatiq
import pytest
from kombu.exceptions import OperationalError

from mqdelay import InvalidArgument, OutcomeUnknown
from mqdelay.backends.rabbitmq.bridge.intake import Intake
from mqdelay.backends.rabbitmq.sending import renewals
from tests.processes.integrations.senders import SENDERS, arrival, copies, listen
from tests.servers.operations.helpers import add_user
from tests.support import eventually
from tests.targets.rabbitmq import LADDERS

pytestmark = pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
once = pytest.mark.targets("rabbitmq-4.3")
HOUR_MS = 3_600_000


@contextmanager
def memory_alarm(server):
    server.ctl("set_vm_memory_high_watermark", "0.0000001")
    try:
        yield
    finally:
        server.ctl("set_vm_memory_high_watermark", "0.6")


@once
async def test_queues_in_use_outlive_a_policy_that_no_sender_can_read(site, queues, monkeypatch):
    """Each sender has a rung of its own, so that none is kept alive by another."""

    async def keep_sending(name, send, ms):
        sent, end = [], time.monotonic() + 8  # The broker looks for expired queues every 5 seconds.
        while time.monotonic() < end:
            sent.append(f"{name} {len(sent)}")
            await send(sent[-1], ms)
            await asyncio.sleep(0.3)
        return sent

    monkeypatch.setattr(renewals, "_MARGIN_SECONDS", 0.3)
    received = await listen(site)
    senders = {name: await start(site, "1m") for name, start in SENDERS.items()}
    delays = {name: 900 - 100 * index for index, name in enumerate(senders)}
    for name, send in senders.items():
        await send("first", delays[name])
    queues.set_policy(r"^mqdelay\.(wait|out|parked)", {"expires": 3000})
    runs = await asyncio.gather(*(keep_sending(name, send, delays[name]) for name, send in senders.items()))
    await eventually(lambda: all(copies(received, label) for sent in runs for label in sent), 20)


@pytest.mark.targets(*LADDERS)
async def test_renewing_keeps_a_rungs_order_even_when_senders_race(site, queues, monkeypatch):
    async def renew_by_sending():
        await asyncio.sleep(0.6)
        for send in senders:
            await send("later", HOUR_MS)

    await listen(site)
    monkeypatch.setattr(renewals, "_LONGEST_GAP_SECONDS", 0.6)
    senders = [await SENDERS[name](site, "1m") for name in ("pika", "client", "aio-pika", "celery")]
    for label in ["one", "two"]:
        await senders[0](label, HOUR_MS)
    await renew_by_sending()

    rival, lock = queues.channel, "mqdelay.reading.wait.1h"  # In the middle of its own renewal.
    await eventually(lambda: queues.waiting() == 6 and lock not in queues.names())
    rival.queue_declare(lock, exclusive=True)
    taken, _, _ = rival.basic_get("mqdelay.wait.1h")
    await renew_by_sending()
    rival.basic_nack(taken.delivery_tag, requeue=True)

    await eventually(lambda: queues.waiting() == 10)
    assert [json.loads(queues.take("mqdelay.wait.1h")[1]) for _ in range(2)] == ["one", "two"]


@once
@pytest.mark.parametrize("read", ["^$", ".*"])
async def test_a_user_who_may_not_read_or_lock_still_sends(site, server, queues, monkeypatch, read):
    await listen(site)
    await (await SENDERS["pika"](site, "1m"))("declares", HOUR_MS)
    monkeypatch.setattr(site, "url", add_user(server, site, configure="^$", read=read))
    for name in ("client", "aio-pika", "celery"):
        await (await SENDERS[name](site, "1m"))(name, HOUR_MS)
    await eventually(lambda: queues.waiting() == 4)


@once
async def test_a_waiting_message_with_a_binary_id_does_not_stop_its_rung_being_used(
    site, queues, monkeypatch
):
    await listen(site)
    await (await SENDERS["pika"](site, "1m"))("binary", HOUR_MS, correlation_id=b"\xff")
    monkeypatch.setattr(renewals, "_LONGEST_GAP_SECONDS", 0.6)
    for name in ("aio-pika", "client", "celery", "dramatiq"):
        await asyncio.sleep(0.6)
        await (await SENDERS[name](site, "1m"))(name, HOUR_MS)
    await eventually(lambda: queues.waiting() == 5)


@once
async def test_aio_pika_sends_where_it_may_open_no_second_connection(site, server, queues):
    await listen(site)
    send = await SENDERS["aio-pika"](site, "1m")
    server.api("PUT", f"vhost-limits/{queues.vhost}/max-connections", {"value": 0})
    await send("sent", HOUR_MS)
    await eventually(lambda: queues.waiting() == 1)


@once
async def test_a_send_during_an_alarm_names_it_and_leaves_one_copy(site, server, monkeypatch, caplog):
    async def read_after_alarm_began(bridge, *arguments):
        await alarm_began.wait()
        await send_on(bridge, *arguments)

    errors = dict.fromkeys(["client", "aio-pika", "pika"], OutcomeUnknown)
    errors |= {"celery": OperationalError, "dramatiq": dramatiq.ConnectionClosed}
    received = await listen(site)
    await (await SENDERS["pika"](site, "1m"))("declares", 10)
    senders = {name: await SENDERS[name](site, "3s") for name in [*errors, "bridge"]}
    for send in senders.values():
        await send("before", 0 if send is senders["bridge"] else 100)
    await eventually(lambda: copies(received, "before") == len(senders))
    alarm_began, send_on = asyncio.Event(), Intake._send
    monkeypatch.setattr(Intake, "_send", read_after_alarm_began)
    await senders["bridge"]("bridge", 0)

    async with AsyncExitStack() as stack:
        # On threads: these take seconds, and a bridge whose loop is blocked that long loses its lead.
        alarm = ExitStack()
        stack.push_async_callback(asyncio.to_thread, alarm.close)
        await asyncio.to_thread(alarm.enter_context, memory_alarm(server))
        alarm_began.set()
        failures = await asyncio.gather(
            *(senders[name](name, 100) for name in errors), return_exceptions=True
        )
        await eventually(lambda: "The bridge cannot store" in caplog.text)
    assert [type(failure) for failure in failures] == list(errors.values())
    assert all("alarm" in str(failure) or "blocking" in str(failure) for failure in failures)
    for name in senders:
        await arrival(received, name)
    await senders["bridge"]("marker", 1000)
    await arrival(received, "marker")
    assert {name: copies(received, name) for name in senders} == dict.fromkeys(senders, 1)


@pytest.mark.targets(*LADDERS)
async def test_a_priority_is_kept_wherever_it_holds_up_no_other_message(site, target):
    received, is_capped = await listen(site), target.version == "4.0"
    for name in ("aio-pika", "pika", "blocking-pika", "celery", "bridge"):
        send = await SENDERS[name](site, "1m")
        if is_capped and name not in ("celery", "bridge"):
            with pytest.raises(InvalidArgument, match=r"priority over 4 .* RabbitMQ 4\.3"):
                await send(name, 100, priority=9)
        else:
            await send(name, 100, priority=9)
            assert (await arrival(received, name)).priority == (4 if is_capped else 9)

    send = await SENDERS["celery"](site, "1m")
    await send("declares", 4000)
    await send("low", 4000, priority=1)
    await asyncio.sleep(3)
    await send("high", 4000, priority=9)
    low, high = await arrival(received, "low"), await arrival(received, "high")
    assert received.times[high.body] - received.times[low.body] > 0.3
