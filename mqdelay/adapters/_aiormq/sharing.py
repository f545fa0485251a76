"""Which messages share a channel.

The broker turns a message down by closing its channel. The others that were on their way must then be sent
again, and may arrive twice. So a message goes alone until the broker has taken one like it.
"""

import asyncio
from collections.abc import Awaitable, Callable

from mqdelay._model.errors import OutcomeUnknown
from mqdelay.adapters._aiormq.channel import REQUESTS_AT_ONCE, AiormqChannel
from mqdelay.adapters._aiormq.pipeline import Interrupted
from mqdelay.adapters._channel_pool import ChannelPool
from mqdelay.adapters._driver import AmqpMessage, Progress
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal


class ChannelSharing:
    def __init__(self, open_channel: Callable[[], Awaitable[AiormqChannel]]) -> None:
        self._open_channel = open_channel
        self._shared: AiormqChannel | None = None
        self._opening = asyncio.Lock()
        self._pool = ChannelPool(open_channel)
        self._pool_size = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._largest_taken: dict[tuple[object, ...], int] = {}
        """The size of a body, for each kind of message."""

    async def publish(self, route: Route, amqp_message: AmqpMessage, progress: Progress) -> bool:
        kind, size = _kind_of(route.exchange, amqp_message), len(amqp_message.body)
        if size <= self._largest_taken.get(kind, -1) and not progress.maybe_stored:
            channel = self._shared if self._shared and self._shared.is_open else await self._open_shared()
            progress.failure = OutcomeUnknown
            try:
                return await channel.pipeline.publish(route, amqp_message)
            except BrokerRefusal:
                self._largest_taken.clear()
                raise
            except Interrupted as interruption:
                self._largest_taken.clear()
                progress.maybe_stored = interruption.was_written
        async with self._pool_size:
            if taken := await self._pool.publish(route, amqp_message, progress):
                self._largest_taken[kind] = max(size, self._largest_taken.get(kind, 0))
        return taken

    async def _open_shared(self) -> AiormqChannel:
        async with self._opening:
            if not (self._shared and self._shared.is_open):
                self._shared = await self._open_channel()
            return self._shared


def _kind_of(exchange: str, amqp_message: AmqpMessage) -> tuple[object, ...]:
    """What the broker checks, besides the size: the exchange, the user, a direct reply-to, and CC's type."""
    properties = amqp_message.properties
    headers = properties.headers or {}
    is_direct_reply = properties.reply_to == "amq.rabbitmq.reply-to"
    return exchange, properties.user_id, is_direct_reply, "CC" in headers and type(headers["CC"])
