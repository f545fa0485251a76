import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from harness import Proxy
from harness.base import free_port
from mqdelay import ConfigurationError, InvalidArgument, Outgoing, Worker
from mqdelay.monitoring import _http, serving
from mqdelay.outbox import Outbox
from tests.support import eventually


def get(port, path):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=30)


async def answers(port, path, status, text=""):
    def check():
        try:
            response = get(port, path)
        except httpx.ConnectError:
            return False
        return response.status_code == status and text in response.text

    await eventually(lambda: asyncio.to_thread(check))


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def without_extras(tmp_path):
    """An environment in which the optional packages cannot be imported."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(prometheus_client=None, opentelemetry=None)"
    )
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.targets("rabbitmq-4.3")
async def test_run_serves_metrics_and_fails_health_while_a_subscription_is_down(site, mq, port):
    proxy = site.enter_context(Proxy(site.url))
    proxy.refuse()
    worker = site.process("run", "tests.apps.journal:worker", "--listen", str(port), url=proxy.url)
    await answers(port, "/health", 503)
    assert (await asyncio.to_thread(get, port, "/live")).status_code == 200
    proxy.heal()
    await answers(port, "/health", 200)
    await answers(port, "/metrics", 200, 'mqdelay_runs_total{group="a",outcome="dead",topic="order"} 0.0')
    await mq.publish("order", {})
    await answers(port, "/metrics", 200, 'mqdelay_runs_total{group="a",outcome="done",topic="order"} 1.0')

    proxy.refuse()
    await answers(port, "/health", 503)
    assert (await asyncio.to_thread(get, port, "/live")).status_code == 200
    proxy.heal()
    await answers(port, "/health", 200)
    worker.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(worker.wait) == 0


@pytest.mark.targets("sqlite")
async def test_relay_serves_health_and_metrics(site, port, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
        Outbox(db).publish("order", 1)
    site.process("relay", "--from", f"sqlite:///{tmp_path}/app.db", "--listen", str(port))
    await answers(port, "/metrics", 200, 'mqdelay_publishes_total{outcome="stored",topic="order"} 1.0')
    await answers(port, "/health", 200)


@pytest.mark.targets("memory")
async def test_health_needs_no_extra_and_metrics_name_theirs(site, port, without_extras):
    site.process("run", "tests.apps.journal:worker", "--listen", str(port), **without_extras)
    await answers(port, "/health", 200)
    await answers(port, "/metrics", 501, "mqdelay[prometheus]")


@pytest.mark.parametrize("extra", ["prometheus", "otel"])
def test_a_missing_extra_is_named(extra, without_extras):
    command = [sys.executable, "-c", f"import mqdelay.{extra}"]
    result = subprocess.run(command, env=os.environ | without_extras, capture_output=True, text=True)
    assert f"mqdelay[{extra}]" in result.stderr


async def test_a_blocked_loop_is_unhealthy(monkeypatch):
    monkeypatch.setattr(_http, "_LOOP_TIMEOUT_SECONDS", 0.1)
    async with serving(0, lambda: True) as port:
        with ThreadPoolExecutor(1) as prober:
            assert prober.submit(get, port, "/health").result().status_code == 503
        await answers(port, "/health?probe=1", 200)
        await answers(port, "/", 404)


async def test_only_a_loop_that_stays_blocked_is_not_live(monkeypatch):
    monkeypatch.setattr(_http, "_LOOP_TIMEOUT_SECONDS", 0.1)
    async with serving(0, lambda: False) as port:
        with ThreadPoolExecutor(1) as prober:
            assert prober.submit(get, port, "/live").result().status_code == 200
            monkeypatch.setattr(_http, "BLOCKED_SECONDS", 0)
            assert prober.submit(get, port, "/live").result().status_code == 503
        await answers(port, "/live", 200)


@pytest.mark.targets("memory")
async def test_a_worker_whose_threads_are_used_up_is_not_live(site, mq):
    worker, release = Worker("a"), threading.Event()
    worker.on("order", timeout="10ms", retry=[])(lambda message: release.wait())
    await site.run(worker)
    site.callback(release.set)
    async with serving(0, watch=[worker]) as port:
        await answers(port, "/live", 200)
        await mq.publish_many(Outgoing("order", n) for n in range(40))
        await answers(port, "/live", 503)
        release.set()
        await answers(port, "/live", 200)


async def test_a_worker_in_place_of_the_check_is_refused():
    with pytest.raises(InvalidArgument, match=r"watch=\[worker]"):
        await serving(0, Worker("a")).__aenter__()


@pytest.mark.parametrize(
    ("listen", "host"),
    [("9100", "127.0.0.1"), (":9100", "127.0.0.1"), ("0.0.0.0:9100", "0.0.0.0"), ("[::1]:9100", "::1")],
)
def test_it_listens_on_loopback_unless_told_otherwise(listen, host):
    assert _http.read_address(listen) == (host, 9100)


@pytest.mark.parametrize("listen", ["", "localhost", "70000", "http://localhost:9100"])
async def test_a_bad_address_is_refused(listen):
    with pytest.raises(InvalidArgument, match="give a port"):
        await serving(listen, lambda: True).__aenter__()


async def test_a_port_in_use_is_named():
    async with serving(0, lambda: True) as port:
        with pytest.raises(ConfigurationError, match=f"port {port}: .* in use"):
            await serving(port, lambda: True).__aenter__()
