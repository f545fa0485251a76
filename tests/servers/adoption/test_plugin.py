"""What is particular to `?delay=plugin`. The conformance suite covers the rest."""

import pytest

from mqdelay import Client, ConfigurationError, Unsupported
from mqdelay._model.limits import DAY_MS
from mqdelay.backends.rabbitmq.topology.routing import Router
from tests.support import Recorder
from tests.targets import with_options
from tests.targets.rabbitmq import LADDERS

on_plugin = pytest.mark.targets("plugin")


@pytest.mark.targets(*LADDERS)
async def test_a_broker_without_it_gives_an_error_that_names_the_way_out(site):
    url = with_options(site.url, delay="plugin")
    with pytest.raises(ConfigurationError, match=r"\?delay=ttl"):
        await site.client(url, timeout="10m")
    lazy = Client(url, timeout="10m")
    site.push_async_callback(lazy.close)
    with pytest.raises(ConfigurationError, match=r"\?delay=ttl"):
        await lazy.publish("order", 1, delay="1s")


@on_plugin
async def test_a_delay_past_its_ceiling_is_not_delivered_at_once(site, mq, theirs):
    await site.client()
    tap = await theirs.listen(mq._session.backend.broker.router.topology.due.name, name="tap", match={})
    await mq.publish("order", "long", delay="50d")
    await mq.publish("order", "short", delay="500ms")
    assert await tap.wait_for(1) == [b'"short"']


@on_plugin
async def test_a_worker_waits_again_for_the_rest_of_a_long_delay(site, mq):
    mq._session.backend.broker.router._longest_ms = 300  # As 49.7 days would, but within a test's patience.
    seen = Recorder(retry=[])
    await site.enter_async_context(seen.worker.running(mq))
    await mq.publish("order", 1, delay="1500ms")
    assert await seen.wait_for(1) == [1]
    assert seen.messages[0].attempt == 1


@on_plugin
async def test_a_delay_past_its_ceiling_is_refused_where_no_worker_would_wait(site, theirs):
    await theirs.exchange()
    mq = await site.client(with_options(site.url, exchange="events"))
    await mq.publish("order", 1, delay="49d")
    with pytest.raises(Unsupported, match=r"49\.71 days"):
        await mq.publish("order", 1, delay="50d")


def test_a_parked_message_for_an_exchange_is_never_cut_to_its_ceiling():
    assert Router("n", "plugin").route("out.events", 60 * DAY_MS) == Router("n").route(
        "out.events", 60 * DAY_MS
    )


@on_plugin
@pytest.mark.parametrize(("old", "new"), [("plugin", "ttl"), ("ttl", "plugin")])
async def test_changing_the_option_strands_nothing(site, old, new):
    def url(strategy):
        return site.url.replace("delay=plugin", f"delay={strategy}")

    def fail_once(message):
        assert message.attempt > 1

    async with Client(url(old)) as before:
        await before.publish("order", "plain", delay="1s")
        await before.publish("order", "keyed", delay="1s", key="kept")
        await before.publish("order", "cancelled", delay="1s", key="gone")
    await (await site.client(url(new))).cancel("order", key="gone")
    seen = await site.record(url=url(new), act=fail_once, retry=["300ms"])
    assert sorted(await seen.wait_for(4)) == ["keyed", "keyed", "plain", "plain"]
