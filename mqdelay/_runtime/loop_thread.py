"""Calling into an event loop from other threads."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context, copy_context
from typing import Any, TypeVar

from mqdelay._runtime.threads import Mailbox, threads

_log = logging.getLogger("mqdelay")
T = TypeVar("T")


def submit(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> Future[T]:
    """Run a call as a task, so that it is cancelled if the loop ends first."""

    async def run() -> T:
        return await call()

    return asyncio.run_coroutine_threadsafe(run(), loop)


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
        """Returns a function that waits for the result. It takes fewer turns of the loop than `submit`."""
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
            if isinstance(outcome := ended.get(), BaseException):
                raise outcome
            return outcome.result()

        self._inbox.append((copy_context(), begin))
        if not self._is_woken:  # Waking the loop is a system call, so the calls that come together share one.
            try:
                self._is_woken = True
                self.loop.call_soon_threadsafe(self._begin_calls)
            except BaseException:  # After a Ctrl-C just here, every later call would wait for ever.
                self._is_woken = False
                self.loop.call_soon_threadsafe(self._begin_calls)
                raise
        return wait

    def stop_after(self, call: Callable[[], Awaitable[T]]) -> Future[T]:
        """Does not wait, so it is safe on any thread."""
        last = submit(self.loop, call)
        last.add_done_callback(lambda _: self.loop.call_soon_threadsafe(self._stopping.set))
        return last

    def join(self) -> None:
        self._join()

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

        run_async(idle())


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
