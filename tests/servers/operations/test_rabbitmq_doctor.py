"""Each trap that an operator can set on RabbitMQ, really set."""

import asyncio
import time

import pika

from mqdelay import Outgoing
from tests.servers.operations.helpers import (
    add_user,
    at_level,
    command,
    ladders,
    newest_rabbitmq,
    objects,
    plain_channel,
    put_policy,
    vhost,
)
from tests.support import declare, eventually
from tests.targets import with_options


@ladders
async def test_a_sound_broker_is_left_as_it_was(site, server, mq, admin):
    seen = await site.record()
    await mq.publish("order", 1, delay="1s", key="k")
    await seen.wait_for(1)
    await mq.publish("order", 2, delay="1s")  # With no key to record first, it takes the canary's rung.
    await seen.wait_for(2)
    before = objects(server, site)
    *findings, canary = await admin.doctor()
    assert at_level(findings, "fault") == at_level(findings, "warning") == []
    assert canary.level != "fault" and "arrived after" in canary.text
    assert objects(server, site) == before


@newest_rabbitmq
async def test_harmful_policies_are_named_until_they_no_longer_apply(site, server, mq, admin):
    traps = {
        "message-ttl": 1000,
        "expires": 3_600_000,
        "max-length": 100,
        "max-length-bytes": 1_000_000,
        "overflow": "drop-head",
        "dead-letter-routing-key": "elsewhere",
        "dead-letter-strategy": "at-most-once",
        "delivery-limit": 5,
        "max-age": "1h",
    }
    put_policy(server, site, traps)
    put_policy(server, site, {"message-ttl": 9000}, r"wait\.30m$", "operator-policies", "cap")
    faults = at_level(await admin.doctor(), "fault")
    for key, value in traps.items():
        assert any(f"Policy 'trap' sets {key}={value} " in fault for fault in faults)
    assert any("Operator policy 'cap' sets message-ttl=9000 on mqdelay.wait.30m:" in f for f in faults)

    server.api("DELETE", f"operator-policies/{vhost(site)}/cap")
    put_policy(server, site, traps, r"^(?!mqdelay\.)")
    assert at_level(await admin.doctor(), "fault") == []

    put_policy(server, site, traps)
    put_policy(server, site, {"overflow": "reject-publish"}, "^mqdelay", name="shield", priority=1)
    assert at_level(await admin.doctor(), "fault") == []


@ladders
async def test_a_user_who_only_monitors_learns_of_a_policy(site, server, mq, admin_at):
    put_policy(server, site, {"message-ttl": 100}, "wait")
    await mq.publish("order", 1, delay="1s")
    url = with_options(
        add_user(server, site, "monitoring"), management=server.management_url.replace("guest:guest@", "")
    )
    admin = admin_at(url)

    async def is_named():
        return any("'trap' sets message-ttl=100" in f for f in at_level(await admin.doctor(), "fault"))

    await eventually(is_named)


@newest_rabbitmq
async def test_an_early_canary_is_a_fault_even_with_no_management_api(site, server, admin_at):
    put_policy(server, site, {"message-ttl": 10}, "wait")
    admin = admin_at(site.url)

    async def with_a_fault():  # A busy broker can make even this canary take its second.
        findings = await admin.doctor()
        return at_level(findings, "fault") and findings

    findings = await eventually(with_a_fault)
    assert [text.endswith("which is early") for text in at_level(findings, "fault")] == [True]
    assert any("Policies" in text for text in at_level(findings, "unknown"))


@ladders
async def test_deleted_and_altered_objects_are_named(site, server, mq, admin, admin_at):
    await declare(mq)
    await mq.publish("order", 1, delay="1h")
    with plain_channel(site) as channel:
        channel.queue_unbind("mqdelay.ready.a:order", "mqdelay.topics", "order")
        channel.queue_delete("mqdelay.dead.a:order")
        channel.queue_declare("mqdelay.wait.5d", durable=True, arguments={"x-expires": 3_600_000})
    faults = "\n".join(at_level(await admin.doctor(), "fault"))
    assert "the binding from mqdelay.topics to mqdelay.ready.a:order" in faults
    assert "queue mqdelay.dead.a:order" in faults
    assert "mqdelay.wait.5d was made with other arguments" in faults and "x-expires" in faults

    with plain_channel(site) as channel:
        channel.queue_delete("mqdelay.parked")
    faults = at_level(await admin_at(site.url).doctor(), "fault")
    assert faults == ["Deleted from the topology: queue mqdelay.parked"]


@ladders
async def test_a_stalled_forwarder_is_found(site, url, admin_at):
    with plain_channel(site) as channel:
        channel.exchange_declare("events", "topic")
    publisher = await site.client(with_options(site.url, exchange="events"))
    await publisher.publish_many([Outgoing("order", n, delay="2s") for n in range(40)])
    await publisher.close()  # Or it would set them aside.
    admin = admin_at(with_options(url, exchange="events"))

    async def stall():
        findings = await admin.doctor()
        assert "arrived after" in findings[-1].text
        return [finding for finding in findings if finding.level == "fault"]

    [found] = await eventually(stall)
    assert "mqdelay.out.events:order cannot forward 40" in found.text
    assert "exchange 'events'" in found.fix


@newest_rabbitmq
async def test_a_deleted_exchange_of_the_users_is_found(site, url, admin, admin_at):
    with plain_channel(site) as channel:
        channel.exchange_declare("events", "topic")
    publisher = await site.client(with_options(site.url, exchange="events", unroutable="drop"))
    await publisher.publish("order", 1, delay="1h")
    with plain_channel(site) as channel:
        channel.exchange_delete("events")
    for doctor in [admin, admin_at(with_options(url, exchange="events"))]:
        [fault] = at_level(await doctor.doctor(), "fault")
        assert fault.startswith("Exchange 'events' does not exist")


@newest_rabbitmq
async def test_a_canary_that_is_held_up_is_a_fault_and_is_discarded_when_it_comes(site, mq, url, admin_at):
    detour = {"x-match": "all", "mqdelay-10s": "end"}
    admin = admin_at(url)
    await admin.doctor()  # Or the next canary would declare the binding again.
    with plain_channel(site) as channel:
        channel.exchange_unbind("mqdelay.due", "mqdelay.level.10s", arguments=detour)

    findings = await admin.doctor()
    assert findings[-1].level == "fault" and "had not arrived" in findings[-1].text
    assert (await admin.stats()).parked == 1
    await site.record()

    async def is_gone():
        for _ in range(5):  # A sweep hides what it holds, for a moment.
            if (await admin.stats()).parked:
                return False
            await asyncio.sleep(0.1)
        return True

    await eventually(is_gone)


@newest_rabbitmq
async def test_a_memory_alarm_is_found(server, mq, url, admin_at):
    await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.00001")
    try:
        findings = await admin_at(url).doctor()
    finally:
        await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.6")
    assert any("blocking publishers: low on memory" in text for text in at_level(findings, "fault"))


@newest_rabbitmq
async def test_a_backlog_with_no_bridge_is_found(site, mq, admin):
    assert (
        await command(site.url, "setup", "--from", "later", "--to", "", "--timeout", "1m")
    ).returncode == 0
    with plain_channel(site) as channel:
        channel.basic_publish("later", "key", b"1")

    async def faults():
        return at_level(await admin.doctor(), "fault")

    assert await eventually(faults) == ["No bridge reads from exchange 'later', and its backlog is 1"]


@newest_rabbitmq
async def test_parked_unclaimed_and_unreadable_messages_are_counted(site, mq, admin):
    await declare(mq)
    await admin.unsubscribe("a")
    await mq.publish("order", 1)
    await mq.publish("other", 1)
    with plain_channel(site) as channel:
        channel.basic_publish("mqdelay.unreadable", "", b"?", pika.BasicProperties())

    stats = await admin.stats()
    assert (stats.parked, stats.parked_by_topic, stats.unsorted, stats.unreadable) == (2, {"order": 1}, 1, 1)
    warnings = "\n".join(at_level(await admin.doctor(), "warning"))
    for text in ["Topic order has no group", "parked queue holds 1 ", "unreadable queue holds 1 "]:
        assert text in warnings


@ladders
async def test_a_user_who_may_not_configure_is_told_what_is_missing(site, server, mq, admin_at):
    admin = admin_at(add_user(server, site, configure="^$"))
    [fault] = at_level(await admin.doctor(), "fault")
    assert "queue mqdelay.wait.10ms" in fault

    assert (await command(site.url, "setup", "--timeout", "1m")).returncode == 0
    findings = await admin.doctor()
    assert at_level(findings, "fault") == []
    assert findings[-1].text.startswith("No canary was sent")


@newest_rabbitmq
async def test_clock_skew_a_missing_plugin_and_a_wrong_password_are_reported(url, admin_at):
    findings = await admin_at(url, clock=lambda: time.time_ns() + 3600 * 10**9).doctor()
    assert any("behind this machine's" in text for text in at_level(findings, "warning"))
    assert "arrived after" in findings[-1].text

    findings = await admin_at(with_options(url, delay="plugin")).doctor()
    assert any("?delay=ttl" in text for text in at_level(findings, "fault"))

    [finding] = await admin_at(url.replace("guest:guest", "guest:hunter2", 1)).doctor()
    assert finding.level == "fault" and "ACCESS_REFUSED" in finding.text and "hunter2" not in repr(finding)
