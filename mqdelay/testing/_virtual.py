import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self, TypeVar

from mqdelay._client.blocking_client import BlockingClient
from mqdelay._client.client import Client, session_of
from mqdelay._client.session import Session
from mqdelay._contract.urls import Url
from mqdelay._model.clock import Clock, to_datetime, to_epoch_ms
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._model.pending import Pending
from mqdelay._runtime.loop_thread import LoopThread, submit
from mqdelay._worker.worker import Worker, waiting_for_a_turn
from mqdelay.backends.memory.store import Store
from mqdelay.backends.memory.timers import Heap
from mqdelay.hooks import Hook, Run
from mqdelay.testing._caller_thread import CallerThread
from mqdelay.testing._capture import VirtualCapture, VirtualSession
from mqdelay.testing._like import Like
from mqdelay.testing._timers import VirtualTimers

T = TypeVar("T")


class _Recorder(Hook):
    def __init__(self) -> None:
        self.runs: list[Run] = []

    @contextmanager
    def handling(self, run: Run) -> Iterator[None]:
        self.runs.append(run)
        yield


class VirtualClient(Client):
    """A client with a store of its own and a clock that you move. It runs the workers given.

    Use `async with`; or a plain `with`, which gives the same methods without `await`.

    `start` is the clock's first reading, with a time zone; the default is now. Only mqdelay reads that
    clock: `datetime.now()` and `asyncio.sleep` use the real one. `hooks` see every publish and every run.

    `like` is the URL of your real backend, or only its scheme, as in "amqp://". Calls that it would refuse,
    such as a key with too long a delay, then raise the same errors here. Nothing connects to it.

    With `capture`, every `Client`, `BlockingClient`, `Outbox` and `AsyncOutbox` of the process uses this
    store and this clock while the block runs, whenever it was made and on whichever thread. An outbox's
    write arrives once its transaction commits. Workers and relays that the app starts meanwhile stay idle,
    so give the workers here. Only one client can capture at a time.
    """

    def __init__(
        self,
        *workers: Worker,
        start: datetime | None = None,
        hooks: Iterable[Hook] = (),
        capture: bool = False,
        like: Url = "memory://",
    ) -> None:
        if not all(isinstance(worker, Worker) for worker in workers):
            raise InvalidArgument("give each Worker as an argument, as in VirtualClient(orders, emails)")
        self._now_ms = to_epoch_ms(start or datetime.now(UTC).replace(microsecond=0))
        self._recorder = _Recorder()

        def now_ns() -> int:
            return self._now_ms * 1_000_000

        store = Store(Heap(), lambda: self._now_ms)
        self._capture = VirtualCapture(store, Clock(now_ns), [self._recorder, *hooks], Like(like, now_ns))
        self._captures = capture
        self._own_session = session = VirtualSession(self._capture, ())
        self._stepped = session.backend
        self._timers = session.virtual_timers = VirtualTimers(lambda: self._now_ms)
        self._workers = workers
        self._running = AsyncExitStack()
        self._plain: BlockingVirtualClient | None = None

    @property
    def _session(self) -> Session:
        return self._own_session  # Another virtual client does not capture this one.

    @property
    def now(self) -> datetime:
        """The virtual time."""
        return to_datetime(self._now_ms)

    @property
    def runs(self) -> list[Run]:
        """Every attempt so far, in the order they started."""
        return list(self._recorder.runs)

    @property
    def published(self) -> list[Pending[Any]]:
        """Every message that was published, in order, as it was then, whether or not a handler here reads it.

        One that has since run, or been cancelled, stays in the list. Retries and periodic ticks are left out.
        """
        self._capture.relay()
        return self._capture.publications.listed()

    async def advance(self, duration: Duration) -> list[Run]:
        """Move the clock, running what falls due on the way, retries too. Returns those runs.

        A failed `assert` in a handler is raised here. Any other error is in its run's `error`.
        """
        self._session.use()
        if self._workers and not self._stepped.subscriptions:
            raise ConfigurationError("the workers are not running: enter the VirtualClient with `async with`")
        target_ms = self._now_ms + to_ms(duration)
        store, runs, first = self._stepped.store, self._recorder.runs, len(self._recorder.runs)
        while True:
            checked = len(runs)
            with store.lock:
                store.promote()
            await self._stepped.run_what_is_due(lambda: sum(map(waiting_for_a_turn, self._workers)))
            for run in runs[checked:]:
                if run.error and _is_test_verdict(run.error):
                    raise run.error
            self._capture.relay()
            if self._timers.fire_next():
                continue
            with store.lock:
                wakes = [store.timers.next_wake_ms(), self._timers.next_ms()]
            wake_ms = min((each for each in wakes if each is not None), default=None)
            if wake_ms is None or wake_ms > target_ms:
                self._now_ms = target_ms
                return runs[first:]
            self._now_ms = wake_ms

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        async with AsyncExitStack() as running:
            if self._captures:
                running.enter_context(self._capture.activated())
            for worker in self._workers:
                for handler in worker._handlers.values():  # An outbox's write names no type.
                    self._capture.publications.note_topic(handler.topic)
                await running.enter_async_context(worker.running(self, grace="0s"))
            self._running = running.pop_all()
        return self

    async def close(self) -> None:
        """Stop the workers, and end the capture. Leaving the `with` block does this."""
        with self._capture.lock:
            self._capture.polls.clear()  # The test's database may be gone by now.
        await self._running.aclose()
        await super().close()

    def __enter__(self) -> "BlockingVirtualClient":
        self._plain = BlockingVirtualClient(self)
        caller = self._plain._caller
        self._session.new_executor = lambda count, name: caller
        self._plain._open()
        return self._plain

    def __exit__(self, *exc_info: object) -> None:
        assert self._plain
        self._plain._close()


class BlockingVirtualClient(BlockingClient):
    """What `with VirtualClient(...)` gives. It can be used wherever a `BlockingClient` can.

    Plain handlers run on the thread that calls `advance`, so they see that thread's transaction.
    """

    def __init__(self, client: VirtualClient) -> None:
        self._client = client
        self._caller = CallerThread(after_each=client._capture.relay)
        self._loop_thread = LoopThread()

    def __repr__(self) -> str:
        return "<BlockingVirtualClient>"

    def close(self) -> None:
        """Does nothing: a `BlockingClient` can be used again after a close, and so can this one."""

    @property
    def now(self) -> datetime:
        """The virtual time."""
        return self._client.now

    @property
    def runs(self) -> list[Run]:
        """Every attempt so far, in the order they started."""
        return self._client.runs

    @property
    def published(self) -> list[Pending[Any]]:
        """Every message that was published, in order. See `VirtualClient.published`."""
        return self._client.published

    def advance(self, duration: Duration) -> list[Run]:
        """Move the clock, and return the runs that fell due on the way. See `VirtualClient.advance`."""
        self._client._capture.relay()
        advancing = submit(self._loop_thread.loop, partial(self._client.advance, duration))
        return self._caller.work_until(advancing)

    def _call(self, call: Callable[[Session], Awaitable[T]]) -> T:
        self._client._capture.relay()  # Here too, since SQLite in memory answers only its own thread.
        return self._loop_thread.start(partial(call, session_of(self._client)))()

    def _open(self) -> None:
        try:
            self._call(lambda _: self._client.__aenter__())
        except BaseException:
            self._close()
            raise

    def _close(self) -> None:
        closed = self._loop_thread.stop_after(self._client.close)
        self._loop_thread.join()
        closed.result()


def _is_test_verdict(error: BaseException) -> bool:
    """A failed `assert`, or what `pytest.fail` raises so that no `except Exception` can swallow it."""
    return isinstance(error, AssertionError) or not isinstance(
        error, Exception | SystemExit | asyncio.CancelledError
    )
