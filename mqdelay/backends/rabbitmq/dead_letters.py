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
from mqdelay.backends.rabbitmq.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.link import Link
from mqdelay.backends.rabbitmq.reader import Reader, Received
from mqdelay.backends.seam import Envelope, Inbox

_PAGE_SIZE = 200
_LULL_SECONDS = 0.25
_RETURN_SECONDS = 3.0


class UnreadableLetter(RabbitDelivery, Unreplayable):
    async def replace(self, successor: Envelope) -> None:
        raise Unsupported(f"message {self.envelope.id!r} cannot be replayed: {self.envelope.error}")


async def read_dead(
    link: Link, queue: str, inbox: Inbox, send: Callable[[Envelope, str], Awaitable[None]]
) -> AsyncGenerator[RabbitDelivery, None]:
    """The letters that are there now. Once it is closed, those not settled are back, in their order."""
    page: list[Received] = []

    def receive(received: Received) -> None:
        page.append(received)
        arrived.set()

    arrived, page_ends = asyncio.Event(), []
    reader = Reader(await link.channel(), queue, receive)

    async def next_page() -> list[Received]:
        nonlocal left, seen_before
        page.clear()
        # A consumer for each page, because a quorum queue lets one hold only so many.
        while not page and (wanted := min(left, _PAGE_SIZE, await reader.channel.depth(queue))) > 0:
            await reader.start(wanted)
            with suppress(TimeoutError):
                while len(page) < wanted:
                    arrived.clear()
                    await asyncio.wait_for(arrived.wait(), _LULL_SECONDS)
            await reader.stop()
        left -= len(page)
        seen_before = bool(page) and page[-1].redelivered
        page_ends.extend(received.tag for received in page[-1:])
        return list(page)

    seen_before = False
    try:
        left = await reader.channel.depth(queue)
        try:
            while letters := await next_page():
                for received in letters:
                    yield _to_letter(received, inbox, send)
        finally:
            # What is given back goes behind what was given back before, so that must all go round too.
            while seen_before:
                await next_page()
            await _give_back(reader, page_ends)
    finally:
        await reader.close()


async def _give_back(reader: Reader, page_ends: list[int]) -> None:
    """Requeueing is not confirmed, so watch for it: the next reader must find every letter."""
    channel = reader.channel
    await asyncio.sleep(0)  # The acks leave.
    expected = await channel.depth(reader.queue) + len(reader.unsettled)
    held = list(reader.unsettled)
    for last_held in sorted({held[count - 1] for end in page_ends if (count := bisect_right(held, end))}):
        channel.pika.basic_nack(last_held, multiple=True, requeue=True)
    with suppress(TimeoutError):  # Someone else may be reading too.
        async with asyncio.timeout(_RETURN_SECONDS):
            while await channel.depth(reader.queue) < expected:
                await asyncio.sleep(0.01)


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
