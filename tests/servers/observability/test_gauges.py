"""The gauges of `/metrics`, and what they and the doctor show of a worker that has stopped."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from harness import Proxy
from mqdelay import Outgoing, Reject
from mqdelay._client.client import session_of
from mqdelay._worker import stalls
from mqdelay.admin import Admin, _doctor
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.monitoring import _gauges, serving
from mqdelay.outbox import Outbox, Relay
from tests.servers.observability.test_serving import get
from tests.servers.operations.helpers import managed
from tests.support import Recorder, declare, eventually, wait_for_dead

INBOX = '{group="a",topic="order"}'


async def scrape(port):
    lines = (await asyncio.to_thread(get, port, "/metrics")).text.splitlines()
    return {line.split()[0]: float(line.split()[1]) for line in lines if not line.startswith("#")}


async def shows(port, expected):
    """None stands for a series that is absent."""

    async def check():
        series = await scrape(port)
        return {name: series.get(name) for name in expected} == expected and series

    return await eventually(check)


@pytest.fixture
def restless(monkeypatch):
    monkeypatch.setattr(_gauges, "_REST_PER_SECOND_OF_COUNTING", 0)
    monkeypatch.setattr(_gauges, "_SHORTEST_REST_SECONDS", 0.1)
    monkeypatch.setattr(_gauges, "_REST_AFTER_FAILURE_SECONDS", 0.1)


@pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3")
async def test_a_worker_whose_slots_all_hang_shows_everywhere(target, site, mq, restless, monkeypatch):
    monkeypatch.setattr(stalls, "STUCK_SECONDS", 0.5)
    monkeypatch.setattr(_doctor, "_SECONDS_BETWEEN_LOOKS", 0.1)
    release = asyncio.Event()

    async def hang(message):
        if message.body == "bad":
            raise Reject("no")
        await release.wait()

    seen = await site.record(act=hang, concurrency=2)
    await mq.publish("order", "bad")
    await wait_for_dead(mq, 1)
    await mq.publish("order", "later", delay="1h")
    await mq.publish_many(Outgoing("order", n) for n in range(100))
    waiting = "mqdelay_waiting" if "rabbitmq" in target.name else 'mqdelay_waiting{topic="order"}'
    async with serving(0, watch=[seen.worker]) as port:
        stalled = {f"mqdelay_ready{INBOX}": 98, f"mqdelay_dead{INBOX}": 1, waiting: 1, "mqdelay_healthy": 0}
        assert (await shows(port, stalled))[f"mqdelay_oldest_attempt_seconds{INBOX}"] >= 0.5
        assert (await asyncio.to_thread(get, port, "/live")).status_code == 200
        findings = await Admin(mq).doctor(seen.worker)
        [backlog] = [finding for finding in findings if "has 98 " in finding.text]
        assert backlog.level == "warning" and "timeout=" in backlog.fix

        release.set()
        idle = {f"mqdelay_ready{INBOX}": 0, f"mqdelay_oldest_attempt_seconds{INBOX}": 0, "mqdelay_healthy": 1}
        await shows(port, idle)


@pytest.mark.targets("memory")
async def test_the_doctor_accepts_a_backlog_that_shrinks(site, mq, monkeypatch):
    monkeypatch.setattr(_doctor, "_SECONDS_BETWEEN_LOOKS", 0.2)
    await site.record(act=lambda message: asyncio.sleep(0.02), concurrency=1)
    await mq.publish_many(Outgoing("order", n) for n in range(1000))
    assert [finding.level for finding in await Admin(mq).doctor() if "due message" in finding.text] == ["ok"]


@pytest.mark.targets("memory")
async def test_many_scrapes_cost_one_count(mq, monkeypatch):
    admin, calls = session_of(mq).backend.admin, []
    stats = admin.stats
    monkeypatch.setattr(admin, "stats", lambda *args, **options: calls.append(1) or stats(*args, **options))
    a, b = Recorder("a").worker, Recorder("b").worker
    async with serving(0, watch=[a, b]) as port:
        assert f"mqdelay_ready{INBOX}" not in await scrape(port)
        async with a.running(mq), b.running(mq):
            assert calls == []
            for series in await asyncio.gather(*(scrape(port) for _ in range(5))):
                assert (
                    series[f"mqdelay_ready{INBOX}"] == series['mqdelay_ready{group="b",topic="order"}'] == 0
                )
    assert calls == [1]


@pytest.mark.targets("rabbitmq-4.3")
async def test_rabbitmq_is_asked_only_about_the_workers_own_queues(site, server, mq, restless, monkeypatch):
    await declare(mq, "b", "other")
    asked, ask = [], Probe.queue
    monkeypatch.setattr(
        Probe, "queue", lambda self, name, **how: asked.append(name) or ask(self, name, **how)
    )
    for url in (managed(site.url, server), site.url):
        async with serving(0, watch=[(await site.record(url=url)).worker]) as port:
            await shows(port, {f"mqdelay_ready{INBOX}": 0})
            asked.clear()
            await asyncio.sleep(0.1)
            await scrape(port)
        assert asked and not [name for name in asked if "other" in name or ".wait." in name]


@pytest.mark.targets("redis")
async def test_counts_are_absent_during_an_outage(site, restless):
    proxy = site.enter_context(Proxy(site.url))
    await site.run((seen := Recorder()).worker, proxy.url, timeout="2s")
    async with serving(0, watch=[seen.worker]) as port:
        await shows(port, {f"mqdelay_ready{INBOX}": 0})
        proxy.refuse()
        await shows(port, {f"mqdelay_ready{INBOX}": None, f"mqdelay_oldest_attempt_seconds{INBOX}": 0})
        proxy.heal()
        await shows(port, {f"mqdelay_ready{INBOX}": 0})


@pytest.mark.targets("rocketmq")
async def test_what_a_server_cannot_count_is_absent(site):
    async with serving(0, watch=[(await site.record()).worker]) as port:
        series = await shows(port, {f"mqdelay_oldest_attempt_seconds{INBOX}": 0})
    assert not [name for name in series if name.startswith(("mqdelay_ready", "mqdelay_dead", "mqdelay_wait"))]


@pytest.mark.targets("memory")
async def test_a_relay_shows_its_rows_even_before_it_can_send(mq, tmp_path, restless):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
        Outbox(db).publish("order", 1)
    relay = Relay(f"sqlite:///{tmp_path}/app.db")
    async with serving(0, watch=[relay]) as port:
        series = await shows(port, {"mqdelay_outbox_rows": 1, "mqdelay_outbox_refused_rows": 0})
        assert 0 <= series["mqdelay_outbox_oldest_seconds"] < 60 and not series["mqdelay_healthy"]
        async with relay.running(mq):
            await shows(port, {"mqdelay_outbox_rows": 0, "mqdelay_outbox_oldest_seconds": 0})
