"""Keeping the event loop turning under `async` handlers that block it.

The loop runs all that is ready before it looks at its sockets again. So 64 handlers that each block for 0.2 s
would keep it from acking, renewing and sending heartbeats for 13 s.
"""

import asyncio
import time
import types
from collections.abc import Awaitable, Generator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

_TURN_SECONDS = 0.25
_BREAK_SECONDS = 0.01


class Pacer:
    """Once handlers have had the loop for a whole turn, the rest of them wait through a short break."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._turn_ends: float | None = None
        self._break: asyncio.Future[None] | None = None

    @classmethod
    def of_running_loop(cls) -> "Pacer":
        return _by_loop.setdefault(asyncio.get_running_loop(), cls())

    @types.coroutine
    def pace(self, handler: Awaitable[T]) -> Generator[Any, None, T]:
        """Await `handler`, and check before each of its steps."""
        steps = handler.__await__()
        error: BaseException | None = None
        while True:
            try:
                while self.must_wait():
                    yield from self.wait().__await__()
            except asyncio.CancelledError as cancellation:
                error = cancellation
            try:
                awaited = steps.send(None) if error is None else steps.throw(error)
            except StopIteration as end:
                result: T = end.value
                return result
            except GeneratorExit as raised:  # It would pass for the closing of the task itself.
                raise RuntimeError("the handler raised GeneratorExit") from raised
            finally:
                error = None
            try:
                yield awaited
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as thrown:
                error = thrown

    def must_wait(self) -> bool:
        if self._turn_ends is None:
            self._turn_ends = time.monotonic() + _TURN_SECONDS
            self._loop.call_soon(self._end_turn)
            return False
        return time.monotonic() > self._turn_ends

    async def wait(self) -> None:
        self._break = self._break or self._loop.create_future()
        await asyncio.shield(self._break)

    def _end_turn(self) -> None:
        if self._break:
            self._loop.call_later(_BREAK_SECONDS, self._end_break, self._break)
        else:
            self._turn_ends = None

    def _end_break(self, over: asyncio.Future[None]) -> None:
        self._turn_ends = self._break = None
        over.set_result(None)


_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, Pacer] = WeakValueDictionary()
