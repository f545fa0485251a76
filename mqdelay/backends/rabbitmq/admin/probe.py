"""Asking after queues and exchanges by name, which creates nothing."""

from typing import Any, NamedTuple, Self

from mqdelay.backends.rabbitmq.connection import NOT_FOUND, BrokerRefusal, Channel, Uncounted
from mqdelay.backends.rabbitmq.link import Link


class Sighting(NamedTuple):
    """None where the user may not look, or the queue is too busy to answer, or its node is down."""

    exists: bool | None
    ready: int | None = None
    consumers: int | None = None


MISSING = Sighting(False, 0, 0)
UNCOUNTED = Sighting(True)

_PATIENCE_AFTER_A_BUSY_QUEUE = 0.5


class Probe:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._channel: Channel | None = None
        self._patience = link.timeout

    async def __aenter__(self) -> Self:
        await self.channel()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._channel:
            self._channel.close()

    async def channel(self) -> Channel:
        """An open channel: each refusal closes the last one."""
        if self._channel is None or self._channel.closed.done():
            self._channel = await self._link.persist(self._link.channel)
        return self._channel

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        channel = await self.channel()
        return await channel.call(getattr(channel.pika, method), *arguments, **options)

    async def queue(self, name: str) -> Sighting:
        try:
            return Sighting(True, *await (await self.channel()).count(name, self._patience))
        except Uncounted:
            self._patience = _PATIENCE_AFTER_A_BUSY_QUEUE  # There may be a hundred more.
            return UNCOUNTED
        except BrokerRefusal as refusal:
            return MISSING if refusal.code == NOT_FOUND and "no queue" in str(refusal) else Sighting(None)

    async def has_exchange(self, name: str) -> bool | None:
        try:
            await self.call("exchange_declare", name, passive=True)
        except BrokerRefusal as refusal:
            return False if refusal.code == NOT_FOUND else None
        return True
