"""Credentials, TLS, fail-over, alarms, heartbeats and forks."""

import asyncio
import os
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import trustme

from harness import Proxy, RabbitMQ
from mqdelay import BlockingClient, Client, ConfigurationError, NotSent, PublishError, Worker
from tests.support import ROOT, Recorder, enter_server, eventually, insist
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

on_one_broker = pytest.mark.targets("rabbitmq-4.3")


class CertifyingRabbit(RabbitMQ):
    """Also lets in those whose certificate is from `clients`, under its common name."""

    def __init__(self, clients):
        conf = """
            ssl_options.cacertfile = /etc/rabbitmq/clients.pem
            ssl_options.verify = verify_peer
            ssl_options.fail_if_no_peer_cert = false
            ssl_cert_login_from = common_name
            auth_mechanisms.1 = PLAIN
            auth_mechanisms.2 = EXTERNAL
        """
        super().__init__(conf=textwrap.dedent(conf), tls=True, management=False)
        self._clients = clients

    def configure(self, container):
        super().configure(container)
        container.with_copy_into_container(self._clients.cert_pem.bytes(), "/etc/rabbitmq/clients.pem")


@pytest.mark.targets(*LADDERS)
async def test_wrong_credentials_or_vhost_are_not_retried(site, caplog):
    for url, cause in [
        (site.url.replace(":guest@", ":s3cret@"), "ACCESS_REFUSED"),
        (site.url + "x", "vhost"),
    ]:
        with pytest.raises(ConfigurationError, match=cause) as failure:
            async with Client(url, timeout="1h"):
                pass
        with BlockingClient(url, timeout="1h") as mq, pytest.raises(ConfigurationError, match=cause):
            mq.publish("order", 1)
        assert "s3cret" not in str(failure.value) + caplog.text


@pytest.fixture(scope="module")
def clients():
    return trustme.CA()


@pytest.fixture(scope="module")
def broker(clients):
    with ExitStack() as stack:
        yield enter_server(stack, CertifyingRabbit(clients))


@pytest.mark.xdist_group("rabbitmq-tls")
async def test_a_certificate_logs_in_as_its_subject_and_never_as_guest(
    broker, clients, tmp_path, no_leaked_tasks
):
    def url_for(name, **options):
        certificate = clients.issue_cert(f"{name}.example", common_name=name)
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
        url = broker.tls_url.replace("guest:guest@", "")
        return with_options(url, cacertfile=broker.ca_file, certfile=tmp_path / name, **options)

    with pytest.raises(ConfigurationError, match="rabbitmq_auth_mechanism_ssl"):
        async with Client(url_for("shop")):
            pass

    broker.exec("rabbitmq-plugins", "enable", "rabbitmq_auth_mechanism_ssl")
    broker.ctl("add_user", "shop", "unused")
    broker.ctl("set_permissions", "shop", ".*", ".*", ".*")
    seen = Recorder("certified", ["other"])
    async with (
        Client(url_for("shop")) as implied,
        Client(url_for("shop", auth_mechanism="external")) as named,
        seen.worker.running(named),
    ):
        await implied.publish("other", 1, delay="10ms")
        assert await seen.wait_for(1) == [1]
        assert set(broker.ctl("list_connections", "user", "--no-table-headers").split()) == {"shop"}

    with pytest.raises(ConfigurationError, match="ACCESS_REFUSED"):
        async with Client(url_for("stranger")):
            pass


@pytest.mark.xdist_group("rabbitmq-tls")
async def test_tls_verifies_the_authority_and_the_host(broker, no_leaked_tasks):
    seen = Recorder()
    trusting = with_options(broker.tls_url, cacertfile=broker.ca_file)
    async with Client(trusting) as mq, seen.worker.running(mq):
        await mq.publish("order", "secret", delay="10ms")
        assert await seen.wait_for(1) == ["secret"]

    for url in [broker.tls_url, trusting.replace("localhost", "127.0.0.1")]:
        with pytest.raises(ConfigurationError, match="certificate verify failed"):
            async with Client(url):
                pass


@pytest.mark.xdist_group("rabbitmq-tls")
def test_tls_works_for_a_client_made_before_gevent_patches(broker):
    program = """
        import sys, mqdelay
        mq = mqdelay.BlockingClient(sys.argv[1])
        from gevent import monkey
        monkey.patch_all()
        print(mq.publish("later", 1, delay="1h", id="stored").id)
    """
    url = with_options(broker.tls_url, cacertfile=broker.ca_file)
    command = [sys.executable, "-c", textwrap.dedent(program), url]
    assert subprocess.check_output(command, cwd=ROOT, timeout=60) == b"stored\n"


@on_one_broker
@pytest.mark.parametrize(("fault", "delay"), [("refuse", "0s"), ("stall", "0s"), ("stall", "70ms")])
async def test_clients_fail_over_to_the_next_host(site, fault, delay):
    first, second = site.enter_context(Proxy(site.url)), site.enter_context(Proxy(site.url))
    hosts = ",".join(f"127.0.0.1:{urlsplit(proxy.url).port}" for proxy in (first, second))
    url = f"amqp://guest:guest@{hosts}{urlsplit(site.url).path}"
    seen, mq = await site.record(url=with_options(url, heartbeat=2)), await site.client(url)
    await mq.publish("order", "before")
    await seen.wait_for(1)

    getattr(first, fault)()
    await mq.publish("order", "after", delay=delay)
    await eventually(lambda: "after" in seen.bodies)
    async with Client(url) as newcomer:
        await newcomer.publish("other", 1)
    first.refuse()


@on_one_broker
async def test_an_alarm_fails_publishes_with_its_reason_while_workers_go_on(site, server):
    mq, seen = await site.client(timeout="2s"), await site.record()
    await insist(lambda: mq.publish("other", 1))
    await (await site.client()).publish("order", "before", delay="3s")
    await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.0001")
    try:
        with pytest.raises(PublishError, match="blocking publishers: low on memory"):
            for _ in range(1000):
                await mq.publish("other", 1)
        with pytest.raises(NotSent, match="low on memory"):
            await mq.publish("order", "never")
        await seen.wait_for(1)
    finally:
        await asyncio.to_thread(server.ctl, "set_vm_memory_high_watermark", "0.6")
    assert await seen.up_to_now(await site.client()) == ["before"]


@on_one_broker
async def test_a_slow_handler_and_an_idle_client_outlast_the_heartbeat(site):
    url, runs = with_options(site.url, heartbeat=2), []

    def slow(message):
        runs.append(message.id)
        time.sleep(8)

    for _ in range(3):
        worker = Worker("a")
        worker.on("order")(slow)
        await site.run(worker, url)
    with BlockingClient(url) as mq:
        receipt = await asyncio.to_thread(mq.publish, "order", 1)
        await asyncio.sleep(9)
        await asyncio.to_thread(mq.publish, "other", 2)
    assert runs == [receipt.id]


@on_one_broker
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_blocking_client_works_on_both_sides_of_a_fork(site):
    with BlockingClient(site.url) as mq:
        mq.publish("order", "before")
        if (child := os.fork()) == 0:
            try:
                mq.publish("order", "child")
                mq.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        mq.publish("order", "after")
    assert sorted(await (await site.record()).wait_for(3)) == ["after", "before", "child"]


@on_one_broker
async def test_a_stuck_event_loop_is_not_taken_for_a_silent_broker(site):
    seen, mq = await site.record(), await site.client(timeout="9s")
    await mq.publish("order", "opens the channel")
    await asyncio.sleep(3.1)  # The watch for silence that this started runs out.
    publishing = asyncio.ensure_future(mq.publish("order", "once"))
    await asyncio.sleep(0)
    time.sleep(3.5)
    await publishing
    assert await seen.up_to_now(mq) == ["opens the channel", "once"]
