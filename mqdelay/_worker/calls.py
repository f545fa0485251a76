"""Calling the user's functions, async or plain."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress

from mqdelay._worker import django


class ThreadCalls:
    """Awaits plain functions on an executor. Unlike `run_in_executor`, it wakes the loop once for many."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self._ended: deque[asyncio.Future[None]] = deque()
        self._woken = False

    async def call(self, function: Callable[..., object], *arguments: object) -> object:
        """Cancelling it keeps the function from starting, but cannot stop one that has started."""
        waiter = self._loop.create_future()
        work = self._executor.submit(contextvars.copy_context().run, _call, function, arguments)
        work.add_done_callback(lambda _: self._note_ended(waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            work.cancel()
            raise
        if (error := work.exception()) is not None:
            raise error
        return work.result()

    def close(self) -> None:
        """Does not wait for the functions that are running."""
        self._executor.shutdown(wait=False, cancel_futures=True)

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


def _call(function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        with django.tended_connections():
            return function(*arguments)
    except (StopIteration, GeneratorExit) as error:  # These mean something else to what awaits it.
        raise RuntimeError(f"the handler raised {type(error).__name__}") from error


async def within(seconds: float, running: Awaitable[object]) -> object:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await running
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"the handler ran past its timeout of {seconds:g}s") from error
        raise
