"""One pass over what a queue holds now."""

import asyncio
import logging
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator
from contextlib import suppress
from math import inf

from mqdelay._runtime.tasks import cancel_and_wait
from mqdelay.backends.rabbitmq.transport.connection import Channel
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Reader, Received

_log = logging.getLogger("mqdelay")

_PAGE_SIZE = 200
_IDLE_SECONDS = 0.25
_RETURN_STEP = 32
_STEPS_AT_ONCE = 8


async def scan_queue(
    connector: Connector, queue: str, *, exact: bool = False, hides: bool = False
) -> AsyncGenerator[list[Received], None]:
    """What is not settled goes back when this is closed.

    A sweep comes round again, so its pass may end early on a busy queue. An `exact` one shows
    everything or raises, and by its end has put the rest back as it was. If the queue
    `hides` what is given back, that is not waited for.
    """
    channel = await connector.channel()
    scan = _ExactScan(channel, queue, connector.timeout, hides) if exact else _Scan(channel, queue)
    try:
        while page := await scan.take_page():
            yield page
    finally:
        await scan.close()


class _Scan:
    def __init__(self, channel: Channel, queue: str) -> None:
        self._channel = channel
        self._reader = Reader(channel, queue, self._receive)
        self._left: int | None = None
        self._page: list[Received] = []
        self._page_ends: list[int] = []
        self._taken_up_to = 0
        self._arrived = asyncio.Event()
        self._ahead: asyncio.Task[list[Received]] | None = None

    async def take_page(self) -> list[Received]:
        """While the caller settles all that it gets, the broker reads one page ahead of it."""
        is_emptying = bool(self._page_ends) and next(iter(self._reader.unsettled), inf) > self._taken_up_to
        page = await self._finish_reading() if self._ahead else await self.next_page()
        if page:
            self._taken_up_to = page[-1].tag
            self._ahead = asyncio.create_task(self.next_page()) if is_emptying else None
        return page

    async def _finish_reading(self) -> list[Received]:
        assert self._ahead
        try:  # Shielded, since a read that stopped halfway would leave a consumer running.
            return await asyncio.shield(self._ahead)
        finally:
            self._ahead = None if self._ahead.done() else self._ahead

    async def next_page(self) -> list[Received]:
        self._page = []
        if self._left is None:
            self._left = await self._total()
        while not self._page and (wanted := min(self._left, _PAGE_SIZE, await self._depth())) > 0:
            # A consumer for each page, because a quorum queue lets one hold only so many.
            await self._reader.start(wanted)
            with suppress(TimeoutError):
                while len(self._page) < wanted:
                    self._arrived.clear()
                    async with asyncio.timeout(_IDLE_SECONDS):
                        await self._arrived.wait()
            await self._reader.stop()
        self._left -= len(self._page)
        self._page_ends += [received.tag for received in self._page[-1:]]
        return self._page

    async def close(self) -> None:
        try:
            await cancel_and_wait(self._ahead)
        finally:
            await self._reader.close()

    async def _total(self) -> int:
        return await self._depth()

    async def _depth(self) -> int:
        return (await self._channel.count_once(self._reader.queue)).ready

    def _receive(self, received: Received) -> None:
        self._page.append(received)
        self._arrived.set()


class _ExactScan(_Scan):
    def __init__(self, channel: Channel, queue: str, timeout: float, hides: bool) -> None:
        super().__init__(channel, queue)
        self._hides = hides
        self._timeout = timeout

    async def close(self) -> None:
        try:
            if self._ahead:
                await self._finish_reading()
            await self._put_back_in_order()
        finally:
            await super().close()

    async def _total(self) -> int:
        if depth := await self._depth():
            return depth
        # A queue with no leader is counted as empty too, but takes no consumer.
        await self._reader.start(1)
        await self._reader.stop()
        return await self._depth() + len(self._page)

    async def _depth(self) -> int:
        return (await self._channel.count(self._reader.queue, self._timeout)).ready

    async def _put_back_in_order(self) -> None:
        # What is given back goes behind what was given back before, so all of that must go round too.
        while self._page and self._page[-1].redelivered:
            await self.next_page()
        await asyncio.sleep(0)  # The acks leave.
        held = list(self._reader.unsettled)
        before = await self._depth()
        # In small steps, each within a page, since the broker shuffles what it gets back in one go.
        ends = {bisect_right(held, end) for end in self._page_ends} | set(range(0, len(held), _RETURN_STEP))
        in_sight = not self._hides
        for step, count in enumerate(sorted(ends - {0})):
            self._channel.pika.basic_nack(held[count - 1], multiple=True, requeue=True)
            # It merges steps once 32 commands await its disk. The first may stand behind any number of acks.
            if in_sight and (step % _STEPS_AT_ONCE == 0 or count == len(held)):
                in_sight = await self._fills_to(before + count)

    async def _fills_to(self, depth: int) -> bool:
        """Requeueing is not confirmed, so watch for it; not for ever, as someone else may be reading."""
        deadline = time.monotonic() + self._timeout
        while await self._depth() < depth:
            if time.monotonic() > deadline:
                _log.warning(
                    "Messages that were read from %s have not reappeared. Another command is reading "
                    "them, or a delayed-retry policy hides them for a while",
                    self._reader.queue,
                )
                return False
            await asyncio.sleep(0.002)
        return True
