"""Sharing round trips between concurrent requests."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from mqdelay._model.errors import Unavailable
from mqdelay._runtime.supervision import BackgroundLoop

Request = TypeVar("Request")
Answer = TypeVar("Answer")


def halves(batch: list[Request]) -> tuple[list[Request], list[Request]]:
    """For finding the one request that makes a server turn down a whole batch."""
    return batch[: len(batch) // 2], batch[len(batch) // 2 :]


class Batcher(Generic[Request, Answer]):
    """Lets concurrent requests share a round trip, in order, one batch at a time.

    A request joins only a batch that starts after it was made. `send` returns an answer for each
    request, and bounds its own time. An answer that is an exception is raised to that request alone.

    With `linger`, a batch waits up to that many seconds to grow as large as the one before it. That keeps
    callers together who make several requests in a row, and costs a lone caller nothing.
    """

    def __init__(
        self,
        send: Callable[[list[Request]], Awaitable[Sequence[Answer | Exception]]],
        name: str,
        limit: int = 500,
        linger: float = 0,
    ) -> None:
        self._send = send
        self._limit = limit
        self._linger = linger
        self._last_size = 0
        self._grown = asyncio.Event()
        self._queue: deque[tuple[Request, asyncio.Future[Answer]]] = deque()
        self._loop = BackgroundLoop(name, self._send_next_batch, done=lambda: not self._queue)

    def submit(self, request: Request) -> asyncio.Future[Answer]:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue.append((request, future))
        if len(self._queue) == self._last_size:
            self._grown.set()
        self._loop.start()
        return future

    async def close(self) -> None:
        await self._loop.stop()
        self._fail(self._queue, Unavailable("the client was closed"))
        self._queue.clear()

    async def _send_next_batch(self) -> None:
        # Under freezegun the clock stands still, and the alarm would never ring.
        if self._linger and len(self._queue) < self._last_size and time.monotonic() < time.monotonic():
            self._grown.clear()
            alarm = asyncio.get_running_loop().call_later(self._linger, self._grown.set)
            await self._grown.wait()
            alarm.cancel()
        self._last_size = min(self._limit, len(self._queue))
        taken = (self._queue.popleft() for _ in range(self._last_size))
        batch = [(request, future) for request, future in taken if not future.done()]
        try:
            answers = await self._send([request for request, _ in batch]) if batch else []
        except asyncio.CancelledError:
            self._queue.extendleft(reversed(batch))
            raise
        except Exception as error:
            self._fail(batch, error)
            return
        for (_, future), answer in zip(batch, answers, strict=True):
            if future.done():
                continue
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    def _fail(self, batch: Sequence[tuple[Request, asyncio.Future[Answer]]], error: Exception) -> None:
        for _, future in batch:
            if not future.done():
                future.set_exception(error)


class SharedCall(Generic[Answer]):
    """Lets concurrent callers share one call that starts after they asked. It needs no task of its own."""

    _answer: Answer

    def __init__(self, call: Callable[[], Awaitable[Answer]]) -> None:
        self._call = call
        self._lock = asyncio.Lock()
        self._started = self._answered = 0

    async def __call__(self) -> Answer:
        started_before = self._started
        async with self._lock:
            if self._answered <= started_before:
                self._started += 1
                self._answer = await self._call()
                self._answered = self._started
            return self._answer
