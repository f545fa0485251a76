"""Sharing a server that has only so many connections."""

import asyncio
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote

import psycopg
import pytest
import redis

from harness import RabbitMQ
from mqdelay import Client, NotSent, Unavailable
from mqdelay._runtime import pool
from mqdelay.admin import Admin
from tests.support import eventually
from tests.targets import with_options

FULL = "too many clients|max number of clients"


@pytest.fixture
def full(target, server, monkeypatch):
    """Inside `with full():` the server takes no new connection."""
    monkeypatch.setattr(pool, "IDLE_SECONDS", 600)  # Closing one would make room.

    @contextmanager
    def postgres():
        with ExitStack() as others:
            with suppress(psycopg.OperationalError):
                while True:
                    others.enter_context(psycopg.connect(server.url))
            yield

    @contextmanager
    def limited_redis():
        with redis.Redis.from_url(server.url) as raw:
            stock = raw.config_get("maxclients")["maxclients"]
            raw.config_set("maxclients", 1)
            try:
                yield
            finally:
                raw.config_set("maxclients", stock)

    return postgres if target.name == "postgres" else limited_redis


def every_call(site, url, **options):
    """Each on a client that has not connected yet."""
    calls = [
        lambda mq: mq.publish("order", 1, key="new", delay="1h"),
        lambda mq: mq.publish("order", 1, key="offered", delay="1h", replace=False),
        lambda mq: mq.cancel("order", key="gone"),
        lambda mq: mq.get("order", key="7"),
        lambda mq: mq.reschedule("order", key="7", delay="2h"),
        lambda mq: Admin(mq).waiting("order"),
    ]
    if "keys=" not in url:
        calls += [lambda mq: Admin(mq).stats(), lambda mq: mq.__aenter__()]
    clients = [Client(url, **options) for _ in calls]
    for mq in clients:
        site.push_async_callback(mq.close)
    return asyncio.gather(
        *(call(mq) for call, mq in zip(calls, clients, strict=True)), return_exceptions=True
    )


@pytest.mark.targets("postgres", "redis")
@pytest.mark.parametrize("role", ["store", "keys"])
async def test_a_refused_connection_is_tried_again_until_the_deadline(site, full, shared_server, role):
    url = site.url
    if role == "keys":
        store = quote(url.partition("&lease")[0], safe=":/@")
        url = with_options(shared_server("rabbitmq-4.3", RabbitMQ).new_vhost(), keys=store)
    mq = await site.client(url)
    receipt = await mq.publish("order", 1, key="7", delay="1h")
    with full():
        patient = every_call(site, url, timeout="30s")
        errors = await every_call(site, url, timeout="2s")
        assert not patient.done()
    assert [type(error) for error in errors] == [NotSent] * 2 + [Unavailable] * (len(errors) - 2)
    with pytest.raises(NotSent, match=FULL):
        raise errors[0]
    outcomes = await patient
    assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert outcomes[3].id == outcomes[4].id == receipt.id


@pytest.mark.targets("postgres")
async def test_a_connection_refused_between_two_batches_is_not_an_unknown_outcome(site, full, monkeypatch):
    mq = await site.client(timeout="3s")
    store = mq._session.backend._store
    monkeypatch.setattr(store, "connect", lambda: asyncio.sleep(0))  # As when a batch follows another.
    await store._db._writers._close_idle()
    await asyncio.sleep(0.1)
    with full(), pytest.raises(NotSent, match=FULL):
        await mq.publish("order", 1)


@pytest.mark.targets("postgres")
async def test_a_publisher_has_two_connections_and_closes_them_when_idle(site, server, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 1)
    mq = await site.client(with_options(site.url, application_name="counted"))

    async def use(key):
        await mq.publish("order", 1, key=key, delay="1h")
        assert await mq.reschedule("order", key=key, delay="2h")
        meanwhile = count()  # After a pause, one may have been idle for long enough.
        await mq.cancel("order", key=key)
        return max(meanwhile, count())

    with psycopg.connect(server.url, autocommit=True) as watcher:

        def count():
            query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'counted'"
            return watcher.execute(query).fetchone()[0]

        assert max(await asyncio.gather(*map(use, range(30)))) == 2
        await eventually(lambda: count() == 0)
        await use(7)
