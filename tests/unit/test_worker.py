"""The worker's policy, on the virtual clock."""

import asyncio
import contextvars
import sys
import threading
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest

from mqdelay import ConfigurationError, Outgoing, Reject, Retry, Snooze, Worker
from mqdelay.hooks import Hook
from mqdelay.testing import VirtualClient


def worker_for(handler, **options):
    worker = Worker("a")
    worker.on("order", **options)(handler)
    return worker


async def test_the_default_retries_after_90_days():
    async with VirtualClient(worker_for(lambda message: 1 / 0)) as mq:
        due = (await mq.publish("order", 1, delay="90 days")).due_at
        assert await mq.advance(timedelta(days=90, milliseconds=-1)) == []
        runs = await mq.advance("1d")
    assert [(run.started_at - due).total_seconds() for run in runs] == [0, 1, 11, 71, 671, 4271]
    assert [run.outcome for run in runs] == ["retry"] * 5 + ["dead"]
    assert all(isinstance(run.error, ZeroDivisionError) for run in runs)


async def test_runs_come_in_order_across_workers_with_what_handlers_publish():
    async def first(message):
        await message.client.publish("other", message.body, delay="90m")

    second = Worker("b")
    second.on("other")(lambda message: None)
    async with VirtualClient(worker_for(first), second) as mq:
        await mq.publish_many(Outgoing("order", hours, delay=f"{hours}h") for hours in (3, 1, 2))
        runs = await mq.advance("4h")
    assert [(run.group, run.body) for run in runs] == [("a", 1), ("a", 2), ("b", 1), ("a", 3), ("b", 2)]


async def test_an_explicit_retry_still_runs_out_of_attempts():
    def handler(message):
        raise Retry(after="1d")

    async with VirtualClient(worker_for(handler, retry=["1s"])) as mq:
        await mq.publish("order", 1)
        assert [run.outcome for run in await mq.advance("23h")] == ["retry"]
        assert [run.outcome for run in await mq.advance("9d")] == ["dead"]


async def test_a_failed_assert_in_a_handler_fails_the_test():
    def handler(message):
        assert message.body == 2

    async with VirtualClient(worker_for(handler)) as mq:
        await mq.publish("order", 1)
        with pytest.raises(AssertionError):
            await mq.advance("0s")


async def awaits_something_cancelled(message):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def exits(message):
    sys.exit(1)


async def cancels_itself(message):
    asyncio.current_task().cancel()
    await asyncio.sleep(60)


async def closes(message):
    raise GeneratorExit


async def fails(message):
    raise RuntimeError


@pytest.mark.parametrize(
    "handler",
    [
        awaits_something_cancelled,
        cancels_itself,
        closes,
        exits,
        lambda message: next(iter([])),
        lambda message: fails(message),
    ],
    ids=[
        "cancelled",
        "self-cancelled",
        "generator-exit",
        "exit",
        "stop-iteration",
        "async behind a plain wrapper",
    ],
)
async def test_any_way_of_failing_counts_as_a_failure(handler):
    async with VirtualClient(worker_for(handler, retry=["1s"])) as mq:
        await mq.publish("order", 1)
        assert [run.outcome for run in await mq.advance("1m")] == ["retry", "dead"]


async def in_a_task_group(*errors):
    async def fail(error):
        raise error

    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(fail(error))


@pytest.mark.parametrize(
    ("errors", "deciding", "outcome"),
    [
        ([Snooze("1h")], 0, "snooze"),
        ([Snooze("1m"), Snooze("1h")], 1, "snooze"),
        ([Retry("1h")], 0, "retry"),
        ([Snooze("1h"), KeyError("card")], 1, "retry"),
        ([KeyError("card"), Reject("no")], 1, "dead"),
        ([ExceptionGroup("inner", [Snooze("1h")])], None, "snooze"),
    ],
)
async def test_what_a_task_group_wraps_counts_as_raised_directly(errors, deciding, outcome):
    async def handler(message):
        await in_a_task_group(*errors)

    async with VirtualClient(worker_for(handler)) as mq:
        await mq.publish("order", 1)
        [run] = await mq.advance("0s")
    assert run.outcome == outcome
    assert run.error is (errors[0].exceptions[0] if deciding is None else errors[deciding])


async def exits_in_a_task_group(message):
    async with asyncio.TaskGroup() as group:
        group.create_task(exits(message))


@pytest.mark.parametrize(
    "handler",
    [
        lambda message: exits_in_a_task_group(message),
        lambda message: awaiting(lambda: asyncio.create_task(exits(message))),
        lambda message: awaiting(lambda: asyncio.gather(exits(message))),
        lambda message: awaiting(lambda: asyncio.wait_for(exits(message), 60)),
        lambda message: awaiting(lambda: asyncio.to_thread(sys.exit, 0)),
    ],
    ids=["task group", "task", "gather", "wait_for", "thread"],
)
async def test_an_exit_in_anything_that_the_handler_awaits_is_a_failed_attempt(handler):
    create_task = asyncio.get_running_loop().create_task
    async with VirtualClient(worker_for(handler, retry=["1s"])) as mq:
        await mq.publish("order", 1)
        assert [run.outcome for run in await mq.advance("1m")] == ["retry", "dead"]
    assert asyncio.get_running_loop().create_task == create_task


async def awaiting(start):
    await start()


async def test_concurrency_is_reached_and_not_passed():
    running, peaks = set(), []

    async def handler(message):
        running.add(message.id)
        await asyncio.sleep(0)
        peaks.append(len(running))
        running.remove(message.id)

    async with VirtualClient(worker_for(handler, concurrency=5)) as mq:
        await mq.publish_many(Outgoing("order", n) for n in range(500))
        await mq.advance("0s")
    assert (len(peaks), max(peaks)) == (500, 5)


async def test_one_message_leaves_no_context_for_the_next():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def handler(message):
        seen.append(tenant.get())
        tenant.set(message.body)

    async with VirtualClient(worker_for(handler, concurrency=1)) as mq:
        await mq.publish_many(Outgoing("order", n) for n in range(100))
        await mq.advance("0s")
    assert seen == [None] * 100


@pytest.mark.parametrize("called", [True, False])
async def test_the_lifespan_surrounds_the_handlers(called):
    events = []

    @asynccontextmanager
    async def lifespan():
        events.append("open")
        yield
        events.append("close")

    worker = Worker("a", lifespan=lifespan() if called else lifespan)
    worker.on("order")(lambda message: events.append("run"))
    async with VirtualClient(worker) as mq:
        await mq.publish("order", 1)
        await mq.advance("0s")
    assert events == ["open", "run", "close"]


async def test_a_broken_hook_changes_nothing():
    class Broken(Hook):
        def publishing(self, publication):
            raise RuntimeError

        handling = publishing

    async with VirtualClient(worker_for(lambda message: None), hooks=[Broken()]) as mq:
        await mq.publish("order", 1)
        assert [run.outcome for run in await mq.advance("1d")] == ["done"]


async def test_blocking_from_an_async_handler_is_an_error_not_a_deadlock():
    async def handler(message):
        message.client.blocking.publish("other", 1)

    async with VirtualClient(worker_for(handler, retry=[])) as mq:
        await mq.publish("order", 1)
        [run] = await mq.advance("0s")
    assert isinstance(run.error, ConfigurationError)


def test_a_plain_test_runs_plain_handlers_on_its_own_thread():
    threads = []

    def handler(message):
        threads.append(threading.current_thread())
        if message.body == "first":
            message.client.blocking.publish("order", "second", delay="1d")

    with VirtualClient(worker_for(handler)) as mq:
        start = mq.now
        mq.publish("order", "first")
        assert [run.body for run in mq.advance("2d")] == ["first", "second"]
        assert mq.now - start == timedelta(days=2)
    assert threads == [threading.current_thread()] * 2


async def test_a_plain_handler_that_publishes_without_blocking_fails_rather_than_loses_the_message():
    def handler(message):
        message.client.publish("other", 1)

    async with VirtualClient(worker_for(handler, retry=[])) as mq:
        await mq.publish("order", 1)
        [run] = await mq.advance("0s")
    assert (run.outcome, "message.client.blocking.publish" in str(run.error)) == ("dead", True)


async def test_a_retry_that_is_returned_counts_as_raised():
    async def handler(message):
        return Retry("1h")

    async with VirtualClient(worker_for(handler, retry=["1s"])) as mq:
        await mq.publish("order", 1)
        assert [run.outcome for run in await mq.advance("1h")] == ["retry", "dead"]
