"""A server as strict as a real one: two brokers behind a proxy, credentials, TLS, and a low ceiling."""

import asyncio
import json
import secrets
from contextlib import ExitStack
from functools import partial

import pytest

from harness.rocketmq import RocketMQ
from mqdelay import Client, ConfigurationError, Outgoing, Reject, Unsupported
from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.rocketmq.topology import Topology
from tests.support import Recorder, Site, enter_server, eventually, wait_for_dead
from tests.targets import with_options

pytestmark = pytest.mark.xdist_group("rocketmq-cluster")

AUTH = "org.apache.rocketmq.auth"
BROKER_CONF = f"""
autoCreateTopicEnable=false
autoCreateSubscriptionGroup=false
# Each flush scans the whole timer wheel: a fifth of a core for each broker. No test here kills one.
timerFlushIntervalMs=600000
# Otherwise a new group starts at the beginning of a young topic, and only of a young one.
initPopOffsetByCheckMsgInMem=false
authenticationMetadataProvider={AUTH}.authentication.provider.LocalAuthenticationMetadataProvider
authorizationMetadataProvider={AUTH}.authorization.provider.LocalAuthorizationMetadataProvider
initAuthenticationUser={json.dumps({"username": "app", "password": "hunter/2"})}
"""
PROXY_CONF = {
    "maxDelayTimeMills": 3000,
    "topicRouteServiceCacheRefreshSeconds": 1,
    "topicConfigCacheRefreshSeconds": 1,
    "userCacheRefreshSeconds": 1,
    "authenticationEnabled": True,
    "authorizationEnabled": True,
    "authenticationMetadataProvider": "org.apache.rocketmq.proxy.auth.ProxyAuthenticationMetadataProvider",
    "authorizationMetadataProvider": "org.apache.rocketmq.proxy.auth.ProxyAuthorizationMetadataProvider",
}


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        yield enter_server(stack, RocketMQ(BROKER_CONF, brokers=2, **PROXY_CONF))


@pytest.fixture
async def site(cluster, tmp_path, no_leaked_tasks):
    namespace, cafile = f"t{secrets.token_hex(4)}", tmp_path / "ca.pem"
    cluster.authority.cert_pem.write_to_path(cafile)
    cluster.set_up(namespace, ["order"], ["a", "b"])
    url = cluster.url.replace("127.0.0.1", "app:hunter%2F2@localhost")
    async with Site(with_options(url, namespace=namespace, cafile=cafile), tmp_path) as site:
        yield site


async def test_a_delay_past_the_ceiling_is_chained_for_each_group_at_no_cost(site, mq):
    a, b = await asyncio.gather(site.record("a", retry=[]), site.record("b", retry=[]))
    receipts = await mq.publish_many(Outgoing("order", n, delay="10s") for n in range(20))
    await asyncio.gather(a.wait_for(20), b.wait_for(20))
    for seen in (a, b):
        assert sorted(await seen.up_to_now(mq)) == list(range(20))
        assert {(m.id, m.due_at, m.attempt) for m in seen.messages} >= {(r.id, r.due_at, 1) for r in receipts}


@pytest.mark.timeout(900)  # It starts mqadmin, and so a JVM, 15 times.
async def test_the_printed_commands_keep_the_backlog_and_can_be_run_again(site, mq, cluster):
    backend, inbox = mq._session.backend, Inbox("new.group", "new.topic")

    async def run_printed(inboxes, topics, prelude=""):
        with pytest.raises(Unsupported) as missing:
            await backend.setup.apply(Plan(inboxes, topics))
        await asyncio.to_thread(cluster.shell, prelude + str(missing.value).partition("\n\n")[2])
        await eventually(partial(is_set_up, inboxes, topics))

    async def is_set_up(inboxes, topics):
        try:
            await backend.setup.apply(Plan(inboxes, topics))
        except Unsupported:
            return False
        return True

    def act(message):
        if message.body in range(10):
            raise Reject

    await run_printed([], [inbox.topic])
    await mq.publish_many(Outgoing(inbox.topic, n) for n in range(100))
    dead_topic = backend._topology.dead_topic(inbox)
    stop_before_the_last_offset = f"""mqadmin() {{
        case "$*" in resetOffsetByTime*{dead_topic}*) kill $$ ;; *) command mqadmin "$@" ;; esac
    }}\n"""
    with pytest.raises(RuntimeError, match="exited with"):
        await run_printed([inbox], [], stop_before_the_last_offset)
    await asyncio.to_thread(cluster.shell, backend.setup.script(Plan([inbox], [])))
    await eventually(partial(is_set_up, [inbox], []))
    seen = Recorder(inbox.group, [inbox.topic], act=act)
    async with seen.worker.running(await site.client()):
        await seen.wait_for(100)
        assert len(await wait_for_dead(mq, 10, *inbox)) == 10

        await asyncio.to_thread(cluster.shell, backend.setup.script(Plan([inbox], [])))
        assert sorted(await seen.up_to_now(mq, "2s", inbox.topic)) == list(range(100))

    with pytest.raises(Unsupported) as removal:
        await Admin(mq).unsubscribe(*inbox)
    await asyncio.to_thread(cluster.shell, str(removal.value).partition("\n\n")[2])

    async def is_gone():
        return not await is_set_up([inbox], [])

    await eventually(is_gone)


def test_a_command_that_fails_after_a_first_success_stops_the_script(cluster):
    # The real mqadmin, with a name server that is not there, after the line that a first broker causes.
    half_done = """mqadmin() {
        echo success; NAMESRV_ADDR=127.0.0.1:1 command mqadmin "$@"
    }\n"""
    with pytest.raises(RuntimeError, match="failed three times: mqadmin deleteTopic"):
        cluster.shell(half_done + Topology("t").removal_commands(Inbox("a", "order")))


async def test_the_documented_permissions_are_enough(site, mq, cluster):
    names, inbox = mq._session.backend._topology, Inbox("a", "order")
    topic, dead = f"Topic:{names.topic('order')}", f"Topic:{names.dead_topic(inbox)}"
    cluster.add_user("publisher", "hunter/2", {topic: ["Pub"]})
    grants = {topic: ["Pub", "Sub"], dead: ["Pub", "Sub"], f"Group:{names.group(inbox)}": ["Sub"]}
    cluster.add_user("worker", "hunter/2", grants)

    publisher = await site.client(site.url.replace("app:", "publisher:"))
    await publisher.publish("order", 0, delay="100ms")
    with pytest.raises(ConfigurationError, match="refused the credentials"):
        await site.run(Recorder().worker, site.url.replace("app:", "publisher:"))
    worker_url = site.url.replace("app:", "worker:")
    await site.record(url=worker_url, act=lambda message: 1 / message.body, retry=["10ms"])
    [letter] = await wait_for_dead(await site.client(worker_url), 1)
    assert letter.attempts == 2


async def test_a_secret_key_that_rotates_fails_no_publish(site, mq, cluster):
    secret_key, asked = "first", []

    def ask():
        asked.append(secret_key)
        return secret_key

    cluster.add_user(
        "rotating", secret_key, {f"Topic:{mq._session.backend._topology.topic('order')}": ["Pub"]}
    )
    rotating = await site.client(site.url.replace("app:hunter%2F2", "rotating"), password=ask)
    await rotating.publish("order", 1)
    cluster.change_password("rotating", secret_key := "second")

    async def has_asked_again():  # The proxy takes the old key until its cache is refreshed.
        await rotating.publish("order", 2)
        return "second" in asked

    await eventually(has_asked_again)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("hunter%2F2", "hunter3", "refused the credentials"),
        ("app:hunter%2F2@", "", "refused the credentials"),
        ("localhost", "127.0.0.1", "not trusted"),
        ("ca.pem", "absent.pem", "cannot be read"),
    ],
)
async def test_wrong_credentials_and_certificates_are_named(site, right, wrong, complaint):
    url = site.url.replace(right, wrong)
    with pytest.raises(ConfigurationError, match=complaint) as failure:
        await site.client(url)
    assert "hunter" not in str(failure.value)

    mq = Client(url)
    site.push_async_callback(mq.close)
    with pytest.raises(ConfigurationError, match=complaint):
        await mq.publish("order", 1)
