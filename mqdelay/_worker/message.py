import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar, cast

from mqdelay._client.blocking_calls import BlockingCalls
from mqdelay._client.client import Client
from mqdelay._model.clock import to_datetime
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Message(Generic[T_co]):
    """What a handler is given: one attempt at one message.

    A message can arrive more than once, for example if its worker dies just before the ack. Make the
    handler safe to repeat, using `id` if nothing in the body will do.
    """

    body: T_co
    """The payload, as the topic's type. In `on_dead`, it is the stored bytes if they could not be read."""
    id: str
    """The same on every retry and duplicate."""
    topic: str
    """The topic's name."""
    key: str | None
    """The key that it was published with, as text."""
    headers: Mapping[str, Any]
    """The publisher's headers, and any that its hooks added. Changes do not carry over to a retry."""
    due_at: datetime
    """When this attempt fell due. A retry or a snooze moves it, unlike `first_due_at`."""
    attempt: int
    """Counted from 1. A snooze does not add to it, and a replay starts it again."""
    client: Client = field(repr=False)
    """Publishes and cancels. A plain handler uses `client.blocking`."""
    properties: Mapping[str, str] = field(default_factory=dict)
    """The AMQP properties that another publisher set, of `content_encoding`, `correlation_id`, `reply_to`,
    `type` and `app_id`. They survive retries and dead letters."""
    _first_due_at: datetime | None = field(default=None, repr=False)

    @property
    def first_due_at(self) -> datetime:
        """The time that the publisher asked for, even if that had passed. For a periodic job, the tick.

        Retries, snoozes and replays leave it as it is.
        """
        return self._first_due_at or self.due_at


def to_message(envelope: Envelope, body: Any, client: Client) -> Message[Any]:
    return Message(
        body,
        envelope.id,
        envelope.topic,
        envelope.key,
        dict(envelope.headers),
        to_datetime(envelope.attempt_due_ms),
        envelope.attempt,
        client,
        envelope.properties or {},
        None if envelope.first_due_ms is None else to_datetime(envelope.first_due_ms),
    )


def client_for(client: Client, is_async: bool) -> Client:
    return client if is_async else cast(Client, PlainHandlersClient(client))


class PlainHandlersClient:
    """A plain handler's `message.client`. A publish that nobody can await would vanish, so it raises."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        has_blocking_form = not name.startswith("_") and hasattr(BlockingCalls, name)
        if has_blocking_form and asyncio._get_running_loop() is None:
            raise ConfigurationError(f"a plain handler cannot await: use message.client.blocking.{name}")
        return getattr(self._client, name)
