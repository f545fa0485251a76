"""A few connections, each lent for one call with a deadline."""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Generic, Protocol, TypeVar

from mqdelay._model.errors import Unavailable
from mqdelay._runtime.tasks import spawn

IDLE_SECONDS = 7.0
"""Longer than a worker sleeps. Shorter than the default timeout, so a call outwaits others' idle ones."""


class Connection(Protocol):
    async def is_alive(self) -> bool:
        """False if the server is known to have hung up. Sends nothing."""

    async def close(self) -> None:
        """Neither waits for the server nor raises."""


C = TypeVar("C", bound=Connection)


def discard_unsent_on_close(link: socket.socket) -> None:
    """Or the system goes on sending a write that was given up on, and it lands on top of later ones."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Pool(Generic[C]):
    def __init__(self, connect: Callable[[], Awaitable[C]], size: int, *, keep_idle: bool = False) -> None:
        self._connect = connect
        self._slots = asyncio.Semaphore(size)
        self._size = size
        self._keep_idle = keep_idle
        self._idle: deque[tuple[float, C]] = deque()
        """With the time at which each is closed, soonest first."""
        self._timer: asyncio.TimerHandle | None = None
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def grow_to(self, size: int) -> None:
        while self._size < size:
            self._size += 1
            self._slots.release()

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[C]:
        async with self._slots:
            connection = await self._take()
            try:
                yield connection
            except BaseException:
                # Whatever broke this one has likely broken the others, each at the price of a timeout.
                await connection.close()
                await self._close_idle()
                raise
            loop = asyncio.get_running_loop()
            self._idle.append((loop.time() + IDLE_SECONDS, connection))
            if self._closed:
                await self._close_idle()
            elif not self._timer and not self._keep_idle:
                self._timer = loop.call_later(IDLE_SECONDS, self._close_unused)

    async def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        await self._close_idle()
        await asyncio.gather(*self._closing)

    async def _take(self) -> C:
        if self._closed:
            raise Unavailable("the client was closed")
        while self._idle:
            (_, connection), alive = self._idle.pop(), False
            try:
                if alive := await connection.is_alive():
                    return connection
            finally:
                if not alive:
                    await connection.close()
        return await self._connect()

    async def _close_idle(self) -> None:
        while self._idle:
            await self._idle.pop()[1].close()

    def _close_unused(self) -> None:
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[0][0] <= loop.time():
            closing = spawn(self._idle.popleft()[1].close(), "close an idle connection")
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        self._timer = loop.call_at(self._idle[0][0], self._close_unused) if self._idle else None
