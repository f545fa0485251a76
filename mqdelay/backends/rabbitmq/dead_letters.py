"""Going through a dead queue, and leaving what stays as it was."""

import asyncio
import hashlib
from bisect import bisect_right
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from mqdelay._errors import Unsupported
from mqdelay._limits import steers_delivery
from mqdelay.backends.broker_admin import Unreplayable
from mqdelay.backends.rabbitmq import wire
from mqdelay.backends.rabbitmq.connection import Channel
from mqdelay.backends.rabbitmq.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.link import Link
from mqdelay.backends.rabbitmq.reader import Reader, Received
from mqdelay.backends.seam import Envelope, Inbox

_PAGE_SIZE = 200
_LULL_SECONDS = 0.25
_RETURN_STEP = 32
_RETURN_SECONDS = 3.0


class UnreadableLetter(RabbitDelivery, Unreplayable):
    async def replace(self, successor: Envelope) -> None:
        raise Unsupported(f"message {self.envelope.id!r} cannot be replayed: {self.envelope.error}")


class _Pass:
    """Like `read_through`, but what is not settled is back, in its order, by the time that it is closed."""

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
                    await asyncio.wait_for(self._arrived.wait(), _LULL_SECONDS)
            await self._reader.stop()
        self._left -= len(self._page)
        self._page_ends += [received.tag for received in self._page[-1:]]
        return self._page

    async def close(self) -> None:
        try:
            # What is given back goes behind what was given back before, so all of that must go round too.
            while self._page and self._page[-1].redelivered:
                await self.next_page()
            await self._give_back()
        finally:
            await self._reader.close()

    async def _give_back(self) -> None:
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


async def read_dead(
    link: Link, queue: str, inbox: Inbox, send: Callable[[Envelope, str], Awaitable[None]]
) -> AsyncGenerator[RabbitDelivery, None]:
    one_pass = _Pass(await link.channel(), queue)
    try:
        while page := await one_pass.next_page():
            for received in page:
                yield _to_letter(received, inbox, send)
    finally:
        await one_pass.close()


def _to_letter(
    received: Received, inbox: Inbox, send: Callable[[Envelope, str], Awaitable[None]]
) -> RabbitDelivery:
    properties, body = received.properties, received.body
    headers: dict[Any, Any] = properties.headers or {}
    own = {name: value for name, value in headers.items() if not steers_delivery(str(name))}
    # One with no id needs the same made-up one each time, to be shown or dropped by it.
    made_up_id = hashlib.sha256(body).hexdigest()[:32]
    death = _last_death(headers)
    died_at = death.get("time")
    died_ms = int(died_at.replace(tzinfo=UTC).timestamp() * 1000) if isinstance(died_at, datetime) else 0
    try:
        envelope = wire.to_envelope(inbox.topic, properties, body, 0)
    except wire.Unreadable as reason:
        id = properties.message_id if isinstance(properties.message_id, str) else None
        error = f"Unreadable: {reason}"
        envelope = Envelope(id or made_up_id, inbox.topic, body, died_ms, "", own, error=error)
        return UnreadableLetter(envelope, received, inbox, send)
    if not properties.message_id:
        envelope.id = made_up_id
    if wire.ERROR_HEADER in headers:
        envelope.error = str(headers[wire.ERROR_HEADER])
    else:
        envelope.error = f"The broker dead-lettered it: {death.get('reason', 'no reason is given')}"
        envelope.due_ms = died_ms
    return RabbitDelivery(envelope, received, inbox, send)


def _last_death(headers: dict[Any, Any]) -> dict[Any, Any]:
    match headers.get("x-death"):
        case [dict() as death, *_]:
            return death
    return {}
