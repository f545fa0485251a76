"""Celery's own producers and workers, with `install(app)`."""

import asyncio
import json
import os
import pickle
import time
import zlib
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from amqp import spec
from amqp.abstract_channel import AbstractChannel
from celery import Celery, chain, group
from kombu.exceptions import OperationalError

from mqdelay import ConfigurationError, InvalidArgument
from mqdelay.adapters import _publisher
from mqdelay.integrations.celery import install
from tests.processes.integrations.apps.celery_app import Shop, make_app
from tests.support import ROOT, eventually

pytestmark = pytest.mark.targets("rabbitmq-4.3")
MONTH = 30 * 86400


@pytest.fixture
def app(site):
    app = make_app(site.url)
    yield app
    app.pool.force_close_all()


@pytest.fixture
def job(app):
    return app.tasks["job"]


@pytest.fixture
async def worker(site, start):
    start("-m", "celery", "-A", "tests.processes.integrations.apps.celery_app", "-q", "worker", "-c", "1")
    await eventually(lambda: site.journal("ready"))


def epoch(eta):
    return datetime.fromisoformat(eta).timestamp()


async def test_a_worker_sees_no_task_until_it_is_due(site, app, job, queues, worker):
    for queue in ("classic", "quorum"):
        for _ in range(50):
            job.apply_async(["far"], countdown=MONTH, queue=queue)
        app.tasks["retry_next_month"].apply_async(queue=queue)
        job.apply_async([f"{queue} countdown"], countdown=1, queue=queue)
        job.apply_async([f"{queue} eta"], eta=datetime.now(UTC) + timedelta(seconds=1), queue=queue)
        job.apply_async([f"{queue} retried", 2], queue=queue)
    group(job.si("group") for _ in range(2)).apply_async(countdown=1)
    chain(job.si("first"), job.si("second").set(countdown=0.5)).delay()
    job.apply_async(["expired"], countdown=1, expires=0.2)
    job.apply_async(["in time"], countdown=1, expires=600)

    await eventually(lambda: len(site.journal("ran")) == 15 and len(site.journal("retrying")) == 2)
    runs, received = site.journal("ran"), site.journal("received")
    assert "expired" not in [run["label"] for run in runs]
    assert [run["retries"] for run in runs if run["label"] == "quorum retried"] == [0, 1, 2]
    delayed = [run for run in runs if run["eta"]]
    assert len(delayed) == 12
    for run in delayed:
        assert run["at"] >= epoch(run["eta"])
        assert max(one["at"] for one in received if one["args"][:1] == [run["label"]]) >= epoch(run["eta"])
    assert ["far"] not in [one["args"] for one in received]
    await eventually(lambda: queues.waiting() == 102)
    assert not [name for name in queues.names() if name.startswith("celery_delayed") and queues.depth(name)]


async def test_a_task_that_leaves_the_ladder_early_still_runs_on_time(site, job, queues, worker):
    queues.set_policy(r"^mqdelay\.wait\.", {"message-ttl": 10})
    job.apply_async(["far"], countdown=MONTH)
    job.apply_async(["near"], countdown=1)
    await eventually(lambda: len(site.journal("received")) == 2 and site.journal("ran"))
    [run] = site.journal("ran")
    assert run["label"] == "near" and run["at"] >= epoch(run["eta"])


async def test_the_message_arrives_as_celery_made_it(job, queues):
    headers = {"pair": (1, 2.5), "large": 2**40, "negative": -(2**40), "nested": {"none": None}, "é": "é"}
    options = {"headers": headers, "compression": "zlib", "task_id": "t1", "priority": 3, "time_limit": 1.5}
    job.apply_async(["é"], **options)
    plain, plain_body = await eventually(lambda: queues.take("classic"))
    job.apply_async(["é"], countdown=0.2, **options)
    delayed, body = await eventually(lambda: queues.take("classic"))

    assert body == plain_body and json.loads(zlib.decompress(body))[0] == ["é"]
    assert time.time() >= epoch(delayed.headers["eta"])
    assert {name: delayed.headers[name] for name in plain.headers} | {"eta": None} == plain.headers
    assert vars(delayed) | {"headers": None, "message_id": None} == vars(plain) | {"headers": None}


async def test_every_way_to_name_a_time_or_a_destination(app, job, queues):
    later = datetime.now(UTC) + timedelta(hours=1)
    job.apply_async(eta=later.replace(tzinfo=None), args=["naive is UTC, whatever the app's zone"])
    job.apply_async(["text"], eta=later.isoformat())
    job.apply_async(["priority"], countdown=3600, priority=9)
    job.apply_async(["new queue"], countdown=3600, queue="made.on.demand")
    job.apply_async(["by key"], countdown=3600, exchange="jobs", routing_key="jobs.all", queue="quorum")
    app.send_task("unknown here", None, None, 3600)
    with app.connection_for_write() as connection:
        job.apply_async(["as beat does"], countdown=3600, producer=app.amqp.Producer(connection))
    old = make_app(app.conf.broker_url)
    old.conf.task_protocol = 1
    old.tasks["job"].apply_async(["protocol 1"], countdown=3600)
    await eventually(lambda: queues.waiting() == 8)
    assert [queues.depth(name) for name in ("classic", "quorum", "made.on.demand")] == [0, 0, 0]


async def test_what_is_not_in_the_future_is_sent_as_before(job, queues):
    job.delay("now")
    job.apply_async(["zero"], countdown=0)
    job.apply_async(["negative"], countdown=-5)
    job.apply_async(["past"], eta=datetime.now(UTC) - timedelta(days=1))
    await eventually(lambda: queues.depth("classic") == 4)
    assert queues.names() == ["classic"]


async def test_monitors_hear_of_a_task_when_it_is_sent(site, queues):
    app = make_app(site.url, namespace="mine")
    app.conf.task_send_sent_event = True
    site.callback(app.pool.force_close_all)
    queues.channel.exchange_declare("celeryev", "topic", durable=True)
    queues.channel.queue_declare("monitor", durable=True)
    queues.channel.queue_bind("monitor", "celeryev", "#")
    app.tasks["job"].apply_async(["a"], countdown=MONTH)
    _, body = await eventually(lambda: queues.take("monitor"))
    assert epoch(json.loads(body)["eta"]) == pytest.approx(time.time() + MONTH, abs=300)
    await eventually(lambda: queues.depth("mine.wait.30d") == 1)


async def test_it_reconnects_and_gives_up_as_celery_does(site, proxy, queues):
    app = make_app(proxy.url)
    site.callback(app.pool.force_close_all)
    send = partial(app.tasks["job"].apply_async, ["a"], countdown=MONTH)
    send()
    proxy.cut()
    send()
    # In one hop, though connecting took some of the time.
    await eventually(lambda: queues.depth("mqdelay.wait.30d") == 2)

    install(app, timeout="200ms")
    proxy.stall()
    with pytest.raises(OperationalError, match="does not answer"):
        send(retry=False)
    proxy.heal()


async def test_a_task_that_missed_its_forwarder_is_sent_on(job, queues, monkeypatch):
    monkeypatch.setattr(_publisher, "_SWEEP_EVERY_SECONDS", 0)
    job.apply_async(["parked"], countdown=5, headers={"large": 2**40})
    queues.channel.queue_delete("mqdelay.out.:classic")
    await eventually(lambda: queues.depth("mqdelay.parked") == 1)
    job.apply_async(["far"], countdown=MONTH)
    properties, body = await eventually(lambda: queues.take("classic"))
    assert (json.loads(body)[0], properties.headers["large"]) == (["parked"], 2**40)


class Blunt(Celery):
    def send_task(self, *arguments, **options):
        return Celery.send_task(self, *arguments, **options)


async def test_a_subclass_sees_the_arguments_as_given_and_survives_pickling(site, queues):
    app = make_app(site.url, Shop, namespace="mine")
    site.callback(app.pool.force_close_all)
    app.tasks["job"].delay("now")
    app.tasks["job"].apply_async(["a"], countdown="next month", queue="quorum")
    rebuilt = pickle.loads(pickle.dumps(app))
    rebuilt.send_task("job", ["b"], countdown="next month", queue="quorum")
    pickle.loads(pickle.dumps(make_app(site.url, namespace="mine"))).send_task("job", countdown=MONTH)
    make_app(site.url, Blunt, namespace="mine").send_task("job", countdown=MONTH)
    assert isinstance(rebuilt, Shop)
    await eventually(lambda: (queues.depth("classic"), queues.waiting()) == (1, 4))
    await eventually(lambda: queues.depth("mine.wait.30d") >= 3)


async def test_a_spawned_childs_retry_waits_in_the_ladder(site, app, start, queues):
    app.send_task("retry_when_spawned", queue="spawned")
    start("-m", "celery", "-A", "tests.processes.integrations.apps.celery_spawned", "-q", "worker", "-c", "1")
    [retry] = await eventually(lambda: site.journal("retrying"))
    assert not retry["is_main_app"]  # Celery built the child's app anew.
    await eventually(lambda: "mine.wait.30d" in queues.names() and queues.waiting() == 1)


async def test_without_a_pool_a_task_declares_nothing_again(site, queues, monkeypatch):
    app, sent = make_app(site.url), []
    send_method = AbstractChannel.send_method

    def spy(channel, method, *arguments, **options):
        sent.append(method)
        return send_method(channel, method, *arguments, **options)

    def methods_for(**options):
        sent.clear()
        with app.connection_for_write() as connection:  # As for each task with broker_pool_limit=None.
            app.send_task("job", connection=connection, **options)
        return Counter(sent)

    monkeypatch.setattr(_publisher, "_SWEEP_EVERY_SECONDS", 600)
    monkeypatch.setattr(AbstractChannel, "send_method", spy)
    for _ in range(2):  # A slow first call leaves its look at the parked queue to the next.
        methods_for(countdown=MONTH)
    assert methods_for(countdown=MONTH) - methods_for() == {spec.Channel.Open: 1, spec.Confirm.Select: 1}
    await eventually(lambda: queues.depth("mqdelay.wait.30d") == 3)


async def test_mistakes_are_named(app, job):
    with pytest.raises(InvalidArgument, match="999 days"):
        job.apply_async(["a"], countdown=1000 * 86400)
    with pytest.raises(ConfigurationError, match="'missing' does not exist"):
        job.apply_async(["a"], countdown=5, exchange="missing", routing_key="k")
    with pytest.raises(InvalidArgument, match="your Celery app"):
        install(job)


def test_other_brokers_are_refused_but_tests_keep_theirs(tmp_path):
    app = make_app("memory://")
    install(app)  # Twice does no harm.
    app.tasks["job"].apply_async(["a"], countdown=60)
    with app.connection_for_read() as connection:
        assert connection.default_channel.basic_get("classic").headers["eta"]

    app = make_app("filesystem://")
    app.conf.broker_transport_options = {"control_folder": str(tmp_path)}
    with pytest.raises(ConfigurationError, match="on RabbitMQ, not on filesystem"):
        app.tasks["job"].apply_async(["a"], countdown=60)


async def test_the_example_passes_its_own_test(site, start):
    example = ROOT / "examples/celery_reminders"
    arguments = ["-m", "pytest", "-c", os.devnull, "-p", "no:cacheprovider", "-p", "no:asyncio", str(example)]
    assert await asyncio.to_thread(start(*arguments, CELERY_BROKER_URL=site.url).wait) == 0
