"""One connection at a time to any of the listed hosts, with what has been declared on it."""

import asyncio
import copy
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeVar

from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.lanes import for_each
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.transport.connection import Channel, Connection, NoAnswer
from mqdelay.backends.rabbitmq.transport.declaring import Declarer
from mqdelay.backends.rabbitmq.transport.endpoints import Endpoint

_log = logging.getLogger("mqdelay")
T = TypeVar("T")


class Connector:
    """Each method makes one try, and connects first if it must. `retry` repeats one until the deadline."""

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float, silence_timeout: float) -> None:
        self.timeout = timeout
        self.silence_timeout = silence_timeout
        """How long a silence may last before the connection is given up. Heartbeats take longer."""
        self.connection: Connection | None = None
        self.trouble: str | None = None
        """Why the last try failed, until one succeeds."""
        self._endpoints = deque(endpoints)
        self._declarer: Declarer | None = None
        self._connecting = asyncio.Lock()
        self._closed = False

    def with_heartbeat(self, seconds: int) -> "Connector":
        """Another connector to the same hosts."""
        endpoints = [copy.copy(endpoint) for endpoint in self._endpoints]
        for endpoint in endpoints:
            endpoint.heartbeat = seconds
        return Connector(endpoints, self.timeout, self.silence_timeout)

    async def channel(self) -> Channel:
        connection, _ = await self._connect()
        return await connection.channel()

    def has(self, resource_sets: Iterable[ResourceSet]) -> bool:
        declared = self._declarer.declared if self._declarer else ()
        return all(resources.name in declared for resources in resource_sets)

    async def declare(self, resource_sets: Iterable[ResourceSet], *, again: bool = False) -> None:
        """Declare the resource sets that this connection has not; or, `again`, all of them."""
        connection, declarer = await self._connect()
        try:
            await declarer.declare(
                resources for resources in resource_sets if again or resources.name not in declarer.declared
            )
        except NoAnswer:
            # A node that is cut off from its cluster sends heartbeats, but can declare nothing.
            if len(self._endpoints) > 1 and not connection.blocked:
                connection.abort("the broker does not answer")
            raise

    async def declare_each(self, resource_sets: Collection[ResourceSet], *, again: bool = False) -> None:
        """Declare sets that do not build on one another, many at once, each with its own `retry`."""
        await for_each(resource_sets, lambda one: self.retry(partial(self.declare, [one], again=again)))

    def forget_declarations(self) -> None:
        if self._declarer:
            self._declarer.declared.clear()

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff()
        try:
            async with asyncio.timeout(self.timeout):
                while True:
                    try:
                        result = await attempt()
                    except Unavailable as error:
                        self.trouble = str(error)
                        await backoff.pause()
                    else:
                        self.trouble = None
                        return result
        except TimeoutError:
            raise Unavailable(f"{self.explain()} (gave up after {self.timeout:g}s)") from None

    def blocked_seconds(self) -> float | None:
        """For how long an alarm has kept the broker from reading what is published here, if one has."""
        connection = self.connection
        is_blocked = connection and connection.is_open and connection.blocked
        return time.monotonic() - connection.blocked_at if connection and is_blocked else None

    def explain(self) -> str:
        if self.connection and self.connection.is_open and self.connection.blocked:
            return f"the broker is blocking publishers: {self.connection.blocked}"
        return self.trouble or "the broker does not answer"

    async def close(self) -> None:
        self._closed = True
        if self.connection:
            await self.connection.close()

    async def _connect(self) -> tuple[Connection, Declarer]:
        async with self._connecting:
            if self._closed:
                raise ConfigurationError("the client was closed")
            if not (self.connection and self.connection.is_open and self._declarer):
                self.connection = await self._open_any()
                declarer_for = self._declarer.successor if self._declarer else Declarer
                self._declarer = declarer_for(self.connection)
                if self._closed:
                    await self.connection.close()
            return self.connection, self._declarer

    async def _open_any(self) -> Connection:
        failures: list[MqdelayError] = []
        reasons = []
        for _ in range(len(self._endpoints)):
            # The next try starts at the next host, whether this one fails now or later.
            endpoint = self._endpoints[0]
            self._endpoints.rotate(-1)
            connection = Connection(self.timeout, self.silence_timeout)
            try:
                await connection.open(await endpoint.with_password())
            except MqdelayError as error:
                failures.append(error)
                reasons.append(f"cannot connect to {endpoint.host}:{endpoint.port}: {error}")
            else:
                _log.debug("Connected to %s:%s", endpoint.host, endpoint.port)
                return connection
        is_final = all(isinstance(failure, ConfigurationError) for failure in failures)
        raise (ConfigurationError if is_final else Unavailable)("; ".join(reasons))
