"""The `Driver` of one aiormq connection."""

import asyncio
from collections.abc import AsyncIterator, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cached_property

from aiormq.abc import AbstractConnection

from mqdelay.adapters._aiormq.channel import AiormqChannel, Requests
from mqdelay.adapters._aiormq.sharing import ChannelSharing
from mqdelay.adapters._aiormq.spare import Spare
from mqdelay.adapters._driver import AmqpMessage, Disconnected, Progress
from mqdelay.backends.rabbitmq.sending.renewals import Renewals
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import broker_version

# The rest wait unsent, so an outage leaves no more than these in doubt.
_CALLS_AT_ONCE = 256


class AiormqDriver:
    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self.login: Hashable = connection.url.with_password(None)
        self.broker_version = broker_version(connection.server_properties)
        self._lock = asyncio.Lock()
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._requests = Requests()
        self._sharing = ChannelSharing(self.channel)

    async def channel(self) -> AiormqChannel:
        channel = AiormqChannel(self._requests)
        try:
            await channel.open(self._connection)
        except BaseException:
            await channel.release()
            raise
        return channel

    @cached_property
    def _spare(self) -> Spare:
        return Spare(self._connection)

    async def renew(self, renewals: Renewals, resources: ResourceSet) -> None:
        spare = await self._spare.connection()
        with suppress(Disconnected):  # If that was the user's connection, the publish finds out.
            await renewals.renew(resources, self if spare is self._connection else AiormqDriver(spare))

    async def publish(self, route: Route, amqp_message: AmqpMessage, progress: Progress) -> bool:
        return await self._sharing.publish(route, amqp_message, progress)

    @asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds), self._turns:
            yield

    def exclusive(self) -> AbstractAsyncContextManager[object]:
        return self._lock

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
