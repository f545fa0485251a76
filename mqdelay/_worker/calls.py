"""Calling the user's functions, async or plain."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress

from mqdelay._worker import django
from mqdelay._worker.job import Job


class ThreadCalls:
    """Awaits plain functions on an executor. Unlike `run_in_executor`, it wakes the loop once for many.

    `on_free` is called when an abandoned function ends.
    """

    def __init__(self, executor: Executor, on_free: Callable[[], None] = lambda: None) -> None:
        self.abandoned: set[asyncio.Future[None]] = set()
        """One for each function that is still running, although its call was cancelled."""
        self._executor = executor
        self._on_free = on_free
        self._loop = asyncio.get_running_loop()
        self._ended: deque[asyncio.Future[None]] = deque()
        self._woken = False

    async def call(self, job: Job, function: Callable[..., object], *arguments: object) -> object:
        """Cancelling it keeps the function from starting, but cannot stop one that has started."""
        waiter = self._loop.create_future()
        work = self._executor.submit(contextvars.copy_context().run, _call, job, function, arguments)
        work.add_done_callback(lambda _: self._note_ended(waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            if not work.cancel():
                self.abandoned.add(ended := self._loop.create_future())
                ended.add_done_callback(self._forget)
                work.add_done_callback(lambda _: self._note_ended(ended))
            raise
        if (error := work.exception()) is not None:
            raise error
        return work.result()

    def close(self) -> None:
        """Does not wait for the functions that are running."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _forget(self, ended: asyncio.Future[None]) -> None:
        self.abandoned.remove(ended)
        self._on_free()

    def _note_ended(self, waiter: asyncio.Future[None]) -> None:
        self._ended.append(waiter)
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # The function has outlasted the loop.
                self._loop.call_soon_threadsafe(self._resume_waiters)

    def _resume_waiters(self) -> None:
        self._woken = False
        while self._ended:
            if not (waiter := self._ended.popleft()).done():
                waiter.set_result(None)


def _call(job: Job, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    job.thread, job.coroutine = threading.get_ident(), None
    try:
        with django.tended_connections():
            return function(*arguments)
    except (StopIteration, GeneratorExit) as error:  # These mean something else to what awaits it.
        raise RuntimeError(f"the handler raised {type(error).__name__}") from error


async def within(seconds: float, running: Awaitable[object], where: Callable[[], str]) -> object:
    """`where` describes a place that the error's traceback does not show."""
    try:
        async with asyncio.timeout(seconds) as limit:
            return await running
    except TimeoutError as error:
        if not limit.expired():
            raise
        cause = (
            TimeoutError(f"its thread cannot be stopped, and is at:\n{place}")
            if (place := where())
            else error
        )
        raise TimeoutError(f"the handler ran past its timeout of {seconds:g}s") from cause
