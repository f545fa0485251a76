"""What the drivers of libraries that block, rather than suspend, have in common."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from mqdelay._model.receipt import Receipt
from mqdelay.adapters._arguments import Request
from mqdelay.adapters._channel_pool import ChannelPool
from mqdelay.adapters._driver import AmqpMessage, Driver, DriverChannel, Progress
from mqdelay.adapters._publisher import publisher_of
from mqdelay.backends.rabbitmq.sending.renewals import Renewals
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import broker_version


class BlockingDriver(ABC):
    """All of a `Driver` but `channel`. Calls take turns on the connection, each under its own deadline."""

    def __init__(self, login: Hashable, server_properties: Mapping[str, Any] | None) -> None:
        self.login = login
        self.broker_version = broker_version(server_properties)
        self._lock = threading.Lock()
        self._deadline = 0.0
        self._pool = ChannelPool(self.channel)

    @abstractmethod
    async def channel(self) -> DriverChannel: ...

    async def renew(self, renewals: Renewals, resources: ResourceSet) -> None:
        await renewals.renew(resources, self)

    async def publish(self, route: Route, amqp_message: AmqpMessage, progress: Progress) -> bool:
        amqp_message.properties.headers = {**(amqp_message.properties.headers or {}), **route.headers}
        return await self._pool.publish(route, amqp_message, progress)

    def time_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    @asynccontextmanager
    async def turn(self, seconds: float) -> AsyncIterator[None]:
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(timeout=seconds):
            raise TimeoutError
        try:
            self._deadline = deadline
            yield
        finally:
            self._lock.release()

    def exclusive(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()  # `turn` has seen to it.

    async def pause(self, seconds: float) -> None:
        time.sleep(min(seconds, self.time_left()))
        self.time_left()  # If it is up, end on the last answer rather than begin a try that has none.


def publish_blocking(
    connection: object, new_driver: Callable[[], Driver], request: Request, seconds: float
) -> Receipt:
    publishing = publisher_of(connection, new_driver).publish(request, seconds)
    try:
        publishing.send(None)  # The driver never suspends, so one step is all of it.
    except StopIteration as done:
        receipt: Receipt = done.value
    return receipt
