"""Calling into an event loop from other threads."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from functools import partial
from typing import Any, TypeVar

from mqdelay._model.clock import elapsed
from mqdelay._runtime.threads import Mailbox, call_on_thread, threads

_log = logging.getLogger("mqdelay")
T = TypeVar("T")


def submit(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> Future[T]:
    """Run a call as a task, so that it is cancelled if the loop ends first."""

    async def run() -> T:
        return await call()

    return asyncio.run_coroutine_threadsafe(run(), loop)


class _Loop(asyncio.SelectorEventLoop):
    """Keeps working when a test has frozen the time, and while the process exits."""

    def time(self) -> float:
        return elapsed()

    def run_in_executor(  # type: ignore[override]
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        if executor:
            return super().run_in_executor(executor, func, *args)
        # The default executor, which looks up host names, refuses work once the main thread has ended.
        return call_on_thread(partial(func, *args), "mqdelay call")


class LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._calls: set[asyncio.Future[Any]] = set()
        self._inbox: deque[tuple[Context, Callable[[], None]]] = deque()
        self._is_woken = False
        self._threads = threads()
        # Under gevent this wait must not switch greenlets, since the caller may hold an unpatched lock.
        started = self._threads.new_native_lock()
        started.acquire()
        self._join = self._threads.start(lambda: self._run(started.release), "mqdelay loop")
        started.acquire()

    def start(self, call: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        """Queue a call, and return a function that wakes the loop and waits for the result.

        Waking is a system call, so it is best made with no lock held.
        """
        ended: Mailbox[asyncio.Future[T] | BaseException] = self._threads.new_mailbox()

        def begin() -> None:
            try:
                running = asyncio.ensure_future(call())
            except BaseException as error:
                ended.put(error)
            else:
                running.add_done_callback(end)
                self._calls.add(running)

        def end(running: asyncio.Future[T]) -> None:
            self._calls.discard(running)
            ended.put(running)

        def wait() -> T:
            try:
                if not self._is_woken:  # The calls that come together share one.
                    self._wake()
            except RuntimeError:  # The loop has closed. If it was stopped, it first ended the queued calls.
                if entry in self._inbox.copy():
                    raise
            if isinstance(outcome := ended.get(), BaseException):
                raise outcome
            return outcome.result()

        self._inbox.append(entry := (copy_context(), begin))
        return wait

    def stop_after(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        """Does not wait, so it is safe on any thread."""
        self._wake()  # The calls that were queued come first.
        last = submit(self.loop, call)
        last.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self._stopping.set))
        return last

    def join(self) -> None:
        self._join()

    def _wake(self) -> None:
        try:
            self._is_woken = True
            self.loop.call_soon_threadsafe(self._begin_calls)
        except BaseException:  # After a Ctrl-C just here, every later call would wait for ever.
            self._is_woken = False
            self.loop.call_soon_threadsafe(self._begin_calls)
            raise

    def _begin_calls(self) -> None:
        self._is_woken = False
        for _ in range(len(self._inbox)):
            context, begin = self._inbox.popleft()
            context.run(begin)

    def _run(self, on_start: Callable[[], None]) -> None:
        async def idle() -> None:
            self.loop = asyncio.get_running_loop()
            self._stopping = asyncio.Event()
            on_start()
            await self._stopping.wait()
            if self._calls:  # Cancelling them would leave their callers with no outcome.
                await asyncio.wait(self._calls)

        with asyncio.Runner(loop_factory=_Loop) as runner:
            runner.run(idle())


class CallersLoop:
    """Stands in for a `LoopThread` where none can start. Each caller in turn runs the loop for its call."""

    def __init__(self) -> None:
        self._loop = _Loop()
        self._turn = threading.Lock()

    def start(self, call: Callable[[], Awaitable[T]]) -> Callable[[], T]:
        async def run() -> T:
            return await call()

        def wait() -> T:
            with self._turn:
                callers_own = asyncio._get_running_loop()
                asyncio._set_running_loop(None)
                try:
                    return self._loop.run_until_complete(run())
                finally:
                    asyncio._set_running_loop(callers_own)

        return wait

    def stop_after(self, call: Callable[[], Awaitable[None]]) -> None:
        self._last = call

    def join(self) -> None:
        self.start(self._last)()
        self._loop.close()


def new_loop() -> LoopThread | CallersLoop:
    try:
        return LoopThread()
    except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
        return CallersLoop()


def run_async(work: Coroutine[Any, Any, T], *, survive_exits: bool = False) -> T:
    """`asyncio.run`, but pika cannot use the default loop of Windows.

    With `survive_exits`, a `sys.exit` in any other task or callback does not stop the loop.
    """
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        if not survive_exits:
            return runner.run(work)
        main = runner.get_loop().create_task(work)
        while not main.done():
            try:
                runner.get_loop().run_until_complete(main)
            except SystemExit:
                _log.exception("A task or a callback called sys.exit")
        return main.result()
