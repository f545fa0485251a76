"""Dramatiq's own producers and workers, on mqdelay's `Broker`."""

import json
import time
from datetime import timedelta
from functools import partial

import dramatiq
import pytest

from mqdelay import InvalidArgument, Unsupported
from mqdelay.integrations import _dramatiq_waiting
from tests.processes.integrations.apps.dramatiq_app import make_actor
from tests.support import eventually

pytestmark = [
    pytest.mark.targets("rabbitmq-4.3"),
    pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated"),  # Dramatiq's choice.
]
MONTH = timedelta(days=30)
WORKER = ("-m", "dramatiq", "tests.processes.integrations.apps.dramatiq_app:broker", "-p", "1", "-t", "2")


@pytest.fixture
def job(site):
    job = make_actor(site.url)
    yield job
    job.broker.close()


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
async def test_a_worker_sees_no_message_until_it_is_due(site, server, start, job, queues, queue_type):
    server.api("PUT", f"vhosts/{queues.vhost}", {"default_queue_type": queue_type})
    start(*WORKER)
    for _ in range(50):
        job.send_with_options(args=["far"], delay=MONTH)
    job.send("next month", 1, 30 * 86_400_000)
    job.send("retry too far", 1, 1000 * 86_400_000)
    job.send("retried", 2)
    await eventually(lambda: site.journal("ran"))
    sent = job.send_with_options(args=["soon"], delay=1000)

    await eventually(lambda: len(site.journal("ran")) == 6)
    runs, received = site.journal("ran"), site.journal("received")
    assert [run["retries"] for run in runs if run["label"] == "retried"] == [0, 1, 2]
    assert [run["at"] >= sent.options["eta"] / 1000 for run in runs if run["label"] == "soon"] == [True]
    assert sorted(one["label"] for one in received) == ["retried", "retried", "soon"]
    assert all(one["at"] >= one["eta"] for one in received)
    await eventually(lambda: (queues.waiting(), queues.depth("default.XQ")) == (51, 1))
    assert server.api("GET", f"queues/{queues.vhost}/default")["type"] == queue_type


async def test_a_message_that_leaves_the_ladder_early_still_runs_on_time(site, start, job, queues):
    queues.set_policy(r"^mqdelay\.wait\.", {"message-ttl": 10})
    start(*WORKER)
    job.send_with_options(args=["far"], delay=MONTH)
    sent = job.send_with_options(args=["near"], delay=1000)
    await eventually(lambda: len(site.journal("received")) == 2 and site.journal("ran"))
    [run] = site.journal("ran")
    assert run["label"] == "near" and run["at"] >= sent.options["eta"] / 1000


async def test_the_message_and_the_hooks_are_dramatiqs_own(job, queues):
    events = []

    class Spy(dramatiq.Middleware):
        def before_enqueue(self, broker, message, delay):
            events.append(("before", message, delay))

        def after_enqueue(self, broker, message, delay):
            events.append(("after", message, delay))

    job.broker.add_middleware(Spy())
    sent = job.send_with_options(args=["é"], delay=200, broker_priority=9)
    _, body = await eventually(lambda: queues.take("default.DQ"))
    assert time.time() * 1000 >= sent.options["eta"]
    assert dramatiq.Message.decode(body) == sent
    assert json.loads(body)["options"]["broker_priority"] == 9
    assert events == [("before", sent, 200), ("after", sent, 200)]


async def test_a_workers_move_of_a_due_message_is_confirmed(site, job, queues):
    assert not job.broker.confirm_delivery
    site.callback(job.broker.consume("default.DQ").close)
    queues.channel.queue_delete("default")
    job.send("only a confirmed publish notices that its queue is gone")
    await eventually(lambda: queues.depth("default") == 1)


async def test_what_is_not_in_the_future_is_sent_as_before(job, queues):
    job.send("now")
    job.send_with_options(args=["zero"], delay=0)
    job.send_with_options(args=["past"], delay=-5)
    await eventually(lambda: (queues.depth("default"), queues.depth("default.DQ")) == (1, 2))
    assert sorted(queues.names()) == ["default", "default.DQ", "default.XQ"]


async def test_it_reconnects_and_gives_up_as_dramatiq_does(site, proxy, queues):
    job = make_actor(proxy.url)
    site.callback(job.broker.close)
    with pytest.raises(InvalidArgument, match="999 days"):
        job.send_with_options(args=["too far"], delay=timedelta(days=1000))
    job.send_with_options(args=["before"], delay=MONTH)
    proxy.cut()
    job.send_with_options(args=["after"], delay=MONTH)
    # In one hop, though connecting took some of the time.
    await eventually(lambda: queues.depth("mqdelay.wait.30d") == 2)

    proxy.refuse()
    with pytest.raises(dramatiq.ConnectionClosed):
        job.send_with_options(args=["never"], delay=MONTH)


async def test_join_waits_for_a_delayed_message_and_flush_drops_only_its_queues(job, queues, monkeypatch):
    broker = job.broker
    join = partial(broker.join, "default", min_successes=1, idle_time=1)
    broker.enqueue(job.message("another queue's").copy(queue_name="other"), delay=30 * 86_400_000)
    job.send_with_options(args=["flushed"], delay=MONTH)
    with pytest.raises(dramatiq.QueueJoinTimeout):
        join(timeout=200)

    broker.flush("default")
    join(timeout=60_000)
    await eventually(lambda: queues.waiting() == 1)
    with monkeypatch.context() as patch, pytest.raises(Unsupported, match="namespace= of their own"):
        patch.setattr(_dramatiq_waiting, "_MOST_WAITING", 0)
        broker.flush_all()
    broker.flush_all()
    assert queues.waiting() == 0


async def test_flush_leaves_other_queues_messages_in_their_order(job, queues):
    for number in range(40):
        job.broker.enqueue(job.message(number).copy(queue_name="other"), delay=30 * 86_400_000)
    job.broker.flush("default")
    await eventually(lambda: queues.waiting() == 40)
    assert [json.loads(queues.take("mqdelay.wait.30d")[1])["args"][0] for _ in range(40)] == [*range(40)]
