"""Clients and workers that are dropped, cancelled or forked rather than closed in good order."""

import asyncio
import gc
import secrets
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mqdelay import BlockingClient, Client, NotSent, Outgoing, PublishManyError, Unavailable
from mqdelay._model.envelope import Inbox
from mqdelay._runtime.loop_thread import LoopThread
from mqdelay.backends.memory.backend import MemoryKeys
from mqdelay.backends.memory.subscription import MemoryDelivery
from mqdelay.hooks import Hook
from tests.support import Recorder, eventually


def test_a_dropped_blocking_client_ends_its_thread():
    before = set(threading.enumerate())
    mq = BlockingClient(f"memory://?namespace=t{secrets.token_hex(4)}")
    mq.publish("order", 1)
    [thread] = set(threading.enumerate()) - before
    del mq
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.parametrize("hooks", [[], [Hook()]])
async def test_a_batch_that_a_close_cuts_short_gives_each_outcome(tmp_path, hooks):
    url = f"sqlite:///{tmp_path}/messages.db"
    mq = Client(url, hooks=hooks)
    batch = asyncio.create_task(mq.publish_many(Outgoing("order", n, key=str(n)) for n in range(600)))
    await asyncio.sleep(0)
    await mq.close()
    with pytest.raises(PublishManyError, match="closed") as failure:
        await batch
    assert [type(outcome) for outcome in failure.value.outcomes] == [NotSent] * 600


def test_closing_a_blocking_client_lets_its_calls_end():
    mq, began = BlockingClient("memory://"), threading.Event()

    async def slow_call(client):
        began.set()
        await asyncio.sleep(0.3)
        return "ended"

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(mq._call, slow_call)
        began.wait()
        mq.close()
        assert call.result() == "ended"


def test_a_call_that_is_queued_as_the_loop_stops_is_made_and_a_later_one_raises():
    async def nothing():
        return "made"

    thread = LoopThread()
    wait = thread.start(nothing)
    thread.stop_after(nothing)
    thread.join()
    assert wait() == "made"
    for _ in range(2):
        with pytest.raises(RuntimeError, match="closed"):
            thread.start(nothing)()


def test_a_blocking_client_works_after_an_interrupted_close(monkeypatch):
    def interrupt(thread):
        raise KeyboardInterrupt

    with BlockingClient(f"memory://?namespace=t{secrets.token_hex(4)}") as mq:
        mq.publish("order", 1)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(LoopThread, "join", interrupt)
            mq.close()
        assert mq.publish("order", 2, id="again").id == "again"


def test_a_blocking_client_works_after_a_ctrl_c_while_it_wakes_its_loop(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    with BlockingClient(f"memory://?namespace=t{secrets.token_hex(4)}") as mq:
        mq.publish("order", 1)
        monkeypatch.setattr(mq._thread.loop, "call_soon_threadsafe", interrupt)
        with pytest.raises(KeyboardInterrupt):
            mq.publish("order", 2)
        assert mq.publish("order", 3, id="again").id == "again"


def test_a_program_can_end_while_a_plain_handler_uses_the_client():
    program = """
        import asyncio, time
        from mqdelay import Client, Worker

        worker, started = Worker("a"), []

        @worker.on("order")
        def handler(message):
            started.append(1)
            time.sleep(0.5)
            message.client.blocking.publish("other", 1)

        async def serve():
            async with Client("memory://") as mq, worker.running(mq):
                await mq.publish("order", 1)
                await asyncio.Event().wait()

        async def main():
            serving = asyncio.create_task(serve())
            while not started:
                await asyncio.sleep(0.01)

        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)


def test_a_daemons_child_process_ends_on_sigterm():
    program = """
        import asyncio, multiprocessing, time
        from mqdelay._runner.lifetime import stop_signal

        async def main():
            stop_signal()
            fork = multiprocessing.get_context("fork")
            started = fork.Event()
            child = fork.Process(target=lambda: (started.set(), time.sleep(30)))
            child.start()
            started.wait()
            child.terminate()
            child.join()
            assert child.exitcode == -15

        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)


async def test_a_suspect_does_not_stop_a_worker_that_cannot_give_messages_back(monkeypatch):
    async def blocked(self, successor):
        await asyncio.Event().wait()

    def act(message):
        if message.body == "fails":
            monkeypatch.setattr(MemoryDelivery, "replace", blocked)
            raise RuntimeError

    async with Client(f"memory://?namespace=t{secrets.token_hex(4)}", timeout="100ms") as mq:
        await mq.publish("other", "suspect")
        for _ in range(2):
            held = []
            subscription = await mq._session.backend.subscribe(Inbox("b", "other"), 1, held.append)
            await eventually(held.__len__)
            await subscription.close()

        failing, suspicious = Recorder(act=act), Recorder("b", ["other"])
        async with failing.worker.running(mq, grace="0s"):
            await mq.publish("order", "fails")
            await failing.wait_for(1)
            async with suspicious.worker.running(mq):
                assert await suspicious.wait_for(1) == ["suspect"]
                await mq.publish("order", "next")
                assert await failing.wait_for(2) == ["fails", "next"]


async def test_silent_key_records_do_not_hold_up_messages_with_no_key(monkeypatch):
    checks = []

    async def fail_then_hang(self, delivery):
        checks.append(delivery)
        if len(checks) == 1:
            raise Unavailable("no answer")
        await asyncio.Event().wait()

    monkeypatch.setattr(MemoryKeys, "is_current", fail_then_hang)
    seen = Recorder(concurrency=2)
    async with (
        Client(f"memory://?namespace=t{secrets.token_hex(4)}") as mq,
        seen.worker.running(mq, grace="0s"),
    ):
        await mq.publish("order", "keyed", key="first")
        await eventually(lambda: checks)
        await mq.publish_many(Outgoing("order", "keyed", key=str(n)) for n in range(10))
        assert await seen.up_to_now(mq) == []
