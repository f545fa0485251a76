"""One pass over what a queue holds now."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncGenerator
from contextlib import suppress

from mqdelay.backends.rabbitmq.connection import Channel
from mqdelay.backends.rabbitmq.link import Link
from mqdelay.backends.rabbitmq.reader import Reader, Received

_PAGE_SIZE = 200
_LULL_SECONDS = 0.25
_RETURN_STEP = 32
_RETURN_SECONDS = 3.0


async def read_through(
    link: Link, queue: str, *, keep_order: bool = False
) -> AsyncGenerator[list[Received], None]:
    """What is not settled goes back when this is closed: with `keep_order`, as it was and by then."""
    one_pass = _Pass(await link.channel(), queue)
    try:
        while page := await one_pass.next_page():
            yield page
    finally:
        try:
            if keep_order:
                await one_pass.put_back_in_order()
        finally:
            await one_pass.close()


class _Pass:
    def __init__(self, channel: Channel, queue: str) -> None:
        self._channel = channel
        self._reader = Reader(channel, queue, self._receive)
        self._left: int | None = None
        self._page: list[Received] = []
        self._page_ends: list[int] = []
        self._arrived = asyncio.Event()

    async def next_page(self) -> list[Received]:
        self._page = []
        if self._left is None:
            self._left = await self._depth()
        while not self._page and (wanted := min(self._left, _PAGE_SIZE, await self._depth())) > 0:
            # A consumer for each page, because a quorum queue lets one hold only so many.
            await self._reader.start(wanted)
            with suppress(TimeoutError):
                while len(self._page) < wanted:
                    self._arrived.clear()
                    async with asyncio.timeout(_LULL_SECONDS):
                        await self._arrived.wait()
            await self._reader.stop()
        self._left -= len(self._page)
        self._page_ends += [received.tag for received in self._page[-1:]]
        return self._page

    async def close(self) -> None:
        await self._reader.close()

    async def put_back_in_order(self) -> None:
        # What is given back goes behind what was given back before, so all of that must go round too.
        while self._page and self._page[-1].redelivered:
            await self.next_page()
        await asyncio.sleep(0)  # The acks leave.
        held = list(self._reader.unsettled)
        expected = await self._depth() + len(held)
        # In small steps, each within a page, since the broker shuffles what it gets back in one go.
        steps = {bisect_right(held, end) for end in self._page_ends} | set(range(0, len(held), _RETURN_STEP))
        for count in sorted(steps - {0}):
            self._channel.pika.basic_nack(held[count - 1], multiple=True, requeue=True)
            await self._depth()
        # Requeueing is not confirmed, so watch for it; not for long, as someone else may be reading.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RETURN_SECONDS):
                while await self._depth() < expected:
                    await asyncio.sleep(0.01)

    async def _depth(self) -> int:
        return await self._channel.depth(self._reader.queue)

    def _receive(self, received: Received) -> None:
        self._page.append(received)
        self._arrived.set()
