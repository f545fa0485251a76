"""Other people's policies and settings, which must not turn into a loss, a false alarm or a false zero."""

import asyncio
import logging
import socket
from contextlib import contextmanager

import pytest

from mqdelay import Outgoing, PublishManyError, Refused, Retry, Unavailable
from mqdelay.backends.rabbitmq.inspection import management
from mqdelay.backends.rabbitmq.sending import expiry
from tests.servers.operations.helpers import (
    add_user,
    at_level,
    bury,
    command,
    kill,
    ladders,
    newest_rabbitmq,
    put_policy,
    vhost,
)
from tests.support import declare, eventually
from tests.targets import with_options


@contextmanager
def statistics_off(server):
    """As management.disable_stats = true does."""
    setting = "application:set_env(rabbitmq_management, disable_management_stats, {})."
    server.ctl("eval", setting.format("true"))
    try:
        yield
    finally:
        server.ctl("eval", setting.format("false"))


def as_user(server, url):
    return with_options(url, management=server.management_url.replace("guest:guest@", ""))


@ladders
async def test_with_statistics_off_a_stall_is_unknown(site, server, mq, admin):
    await declare(mq)
    await mq.publish("order", 1, delay="1h", key="7")
    put_policy(server, site, {"max-length-bytes": 10**9}, "ready")
    with statistics_off(server):
        findings = await admin.doctor()
        assert (await admin.stats()).waiting == 1
    assert at_level(findings, "fault") == []
    assert not [text for text in at_level(findings, "ok") if "stalled" in text or "policy" in text]
    unknowns = "\n".join(at_level(findings, "unknown"))
    assert "no statistics to show a stall" in unknowns and "whose size is not known" in unknowns


@newest_rabbitmq
async def test_letters_that_a_policy_hides_are_never_shown_as_none(site, server, mq, url, admin, caplog):
    put_policy(server, site, {"delayed-retry-type": "all", "delayed-retry-min": 600_000}, "dead")
    await bury(site, mq, 3)

    assert len(await admin.dead_letters()) == 3
    assert "'trap' sets delayed-retry-type=all" in caplog.text
    for look in [admin.dead_letters, admin.replay, admin.drop]:
        with pytest.raises(Unavailable, match="'trap' sets delayed-retry-type=all"):
            await look()
    stats = await admin.stats()
    assert stats.groups[0].dead is None and "delayed-retry-type=all" in stats.note
    assert any("delayed-retry-type=all" in fault for fault in at_level(await admin.doctor(), "fault"))

    queue = f"queues/{vhost(site)}/mqdelay.dead.a:order?columns=name,messages_delayed"
    await eventually(lambda: server.api("GET", queue).get("messages_delayed"))
    server.api("DELETE", f"policies/{vhost(site)}/trap")
    listing = await command(url, "dead", "list")
    assert listing.returncode == 1 and "still hiding" in listing.stderr and not listing.stdout


@newest_rabbitmq
async def test_a_cap_is_fine_until_it_is_near_and_then_explains_a_refusal(site, server, url, admin):
    async def capped_at(length):
        put_policy(server, site, {"max-length": length, "overflow": "reject-publish"})
        return [(f.level, f.text) for f in await admin.doctor() if "max-length" in f.text]

    mq = await site.client(url, timeout="3s")
    await mq.publish_many([Outgoing("order", 1, delay="1h")] * 9)
    assert await capped_at(8_000_000) == []
    [(level, text)] = await capped_at(10)
    assert level == "warning" and "mqdelay.wait.1h, which holds 9 messages" in text
    assert [level for level, _ in await capped_at(5)] == ["fault"]
    with pytest.raises(Refused, match=r"'trap' sets max-length=5 on mqdelay\.wait\.1h"):
        for _ in range(5):  # The broker lets a few more in.
            await mq.publish("order", 1, delay="1h")


@ladders
@pytest.mark.parametrize("tag", ["policymaker", "management"])
async def test_a_delay_that_outlasts_an_expires_policy_is_refused(site, server, tag):
    put_policy(server, site, {"expires": 3_600_000})
    put_policy(server, site, {"expires": 60_000}, r"wait\.5m$", "operator-policies", "plan")
    mq = await site.client(as_user(server, add_user(server, site, tag)))
    await mq.publish("order", 1, delay="30m")
    for options in [{"delay": "2h"}, {"delay": "2h", "key": "7"}, {"delay": "50m9m"}]:
        with pytest.raises(Refused, match=r"expires=3600000 .* longest safe delay is 54m"):
            await mq.publish("order", 1, **options)
    with pytest.raises(PublishManyError, match=r"1 of 2 .*'plan' sets expires=60000"):
        await mq.publish_many([Outgoing("order", 1, delay="5m"), Outgoing("order", 1, delay="6m")])


@newest_rabbitmq
async def test_a_policy_that_comes_later_is_seen_and_logged(site, server, url, monkeypatch, caplog):
    monkeypatch.setattr(expiry, "_REFRESH_SECONDS", 0.1)
    mq = await site.client(url)
    await mq.publish("order", 1, delay="2h")
    put_policy(server, site, {"expires": 3_600_000})
    await asyncio.sleep(0.3)
    with pytest.raises(Refused, match="expires"):
        await mq.publish("order", 1, delay="2h")

    unread = await site.client(as_user(server, add_user(server, site, "policymaker", read="^$")))
    await (await site.client(url)).publish("order", 1, delay="1m")
    with pytest.raises(Refused, match="may not read"):
        await unread.publish("order", 1, delay="1m")

    await site.record(url=url)
    await eventually(lambda: "'trap' sets expires=3600000" in caplog.text)


@ladders
async def test_rungs_in_use_outlive_an_expires_policy_and_so_does_a_long_retry(site, server, url):
    def act(message):
        if message.body == "retried" and not [m for m in seen.messages if m.body == "retried"][1:]:
            raise Retry(after="9s")

    # The broker looks for expired queues every 5 seconds, and counts from their creation.
    put_policy(server, site, {"expires": 3000}, "wait")
    seen, mq = await site.record(url=url, act=act), await site.client(url)
    await mq.publish("order", "retried")
    for n in range(16):
        await mq.publish("order", n, delay="2s")
        await asyncio.sleep(0.5)
    assert sorted(await seen.wait_for(18, seconds=30), key=str) == sorted(
        [*range(16), *["retried"] * 2], key=str
    )


@newest_rabbitmq
async def test_a_silent_management_port_does_not_stop_publishing(site, server, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setitem(management._USUAL_PORTS, ("amqp", server.ports[5672]), silent.getsockname()[1])
        seen, mq = await site.record(), await site.client()
        await mq.publish("order", 1, delay="100ms")
        assert await seen.wait_for(1) == [1]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@newest_rabbitmq
async def test_a_user_who_cannot_list_nodes_is_told_that_replicas_are_unknown(site, server, mq, admin_at):
    await kill(mq, [1])
    findings = await admin_at(as_user(server, add_user(server, site, "management"))).doctor()
    assert any("may not list the nodes" in text for text in at_level(findings, "unknown"))
