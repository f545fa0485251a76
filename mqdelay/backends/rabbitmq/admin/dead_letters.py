"""Going through a dead queue, and leaving what stays as it was."""

import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any

from mqdelay._contract.admin import LettersHidden, Unreplayable
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import Unsupported
from mqdelay._model.limits import steers_delivery
from mqdelay.backends.rabbitmq.inspection.counts import hiding_messages
from mqdelay.backends.rabbitmq.inspection.management import Management, NoManagement
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.scan import scan_queue


class UnreadableLetter(RabbitDelivery, Unreplayable):
    async def replace(self, successor: Envelope) -> None:
        raise Unsupported(f"message {self.envelope.id!r} cannot be replayed: {self.envelope.error}")


async def read_dead(
    connector: Connector,
    queue: str,
    inbox: Inbox,
    send: Callable[[Envelope, str], Awaitable[None]],
    management: Management,
) -> AsyncGenerator[list[RabbitDelivery], None]:
    """Ends with `LettersHidden` if a policy may be keeping others out of sight."""
    reason = await why_hidden(management, queue)
    async with aclosing(scan_queue(connector, queue, exact=True, hides=bool(reason))) as pages:
        async for page in pages:
            yield [to_letter(received, inbox, send) for received in page]
    if reason:
        raise LettersHidden(reason)


async def why_hidden(management: Management, queue: str) -> str | None:
    with suppress(NoManagement):
        listed = {queue: await management.queue(queue, "name,messages_delayed")}
        return (await hiding_messages(management, Topology(queue.partition(".")[0]), listed)).get(queue)
    return None


def to_letter(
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
        envelope.first_due_ms = envelope.origin_ms or None
        envelope.due_ms = died_ms
    return RabbitDelivery(envelope, received, inbox, send)


def _last_death(headers: dict[Any, Any]) -> dict[Any, Any]:
    match headers.get("x-death"):
        case [dict() as death, *_]:
            return death
    return {}
