"""Delayed publishing for a program that uses aio-pika."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any

from pika import BasicProperties

from mqdelay._durations import Duration, to_timeout
from mqdelay._errors import ConfigurationError, InvalidArgument, NotSent
from mqdelay._outgoing import Receipt
from mqdelay.adapters._courier import courier_of
from mqdelay.adapters._driver import Disconnected, Letter
from mqdelay.adapters._job import Job
from mqdelay.backends.rabbitmq.connection import ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED, BrokerRefusal
from mqdelay.backends.rabbitmq.forwarder import Forwarder

try:
    from aio_pika import Exchange, RobustChannel
    from aio_pika.abc import AbstractExchange, AbstractMessage
    from aiormq import exceptions, spec
    from aiormq.abc import AbstractChannel, AbstractConnection
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"this adapter needs {error.name}: install mqdelay with its extra, mqdelay[aio-pika]"
    ) from error

__all__ = ["publish_later"]

# aiormq queues ten frames. Past that it leaves a channel's close unanswered, which ends the connection.
_CALLS_AT_ONCE = 8
_REFUSALS: dict[type, int] = {
    exceptions.ChannelAccessRefused: ACCESS_REFUSED,
    exceptions.ChannelNotFoundEntity: NOT_FOUND,
    exceptions.ChannelPreconditionFailed: PRECONDITION_FAILED,
}
_SAME_IN_BOTH = (
    "app_id content_encoding content_type correlation_id delivery_mode expiration message_id priority "
    "reply_to user_id"
)


async def publish_later(
    exchange: AbstractExchange,
    message: AbstractMessage,
    routing_key: str,
    *,
    delay: Duration | None = None,
    at: datetime | None = None,
    unroutable: str = "keep",
    namespace: str = "mqdelay",
    timeout: Duration = "10s",
) -> Receipt:
    """`exchange.publish(message, routing_key)`, after `delay` or `at` a time. Returns once it is stored."""
    if not isinstance(exchange, Exchange) or not isinstance(message, AbstractMessage):
        raise InvalidArgument("publish_later takes an aio-pika Exchange, then a Message and a routing key")
    letter, seconds = Letter(routing_key, message.body, _for_pika(message.properties)), to_timeout(timeout)
    job = Job.check(Forwarder.shared(exchange.name, unroutable), letter, delay, at, namespace)
    started = asyncio.get_running_loop().time()
    try:
        async with asyncio.timeout(seconds):
            with _translated():
                if isinstance(exchange.channel, RobustChannel):
                    await exchange.channel.ready()
                connection = (await exchange.channel.get_underlay_channel()).connection
    except (Disconnected, TimeoutError) as error:
        raise NotSent(str(job.letter.properties.message_id), str(error) or "the connection is down") from None
    seconds = round(seconds - (asyncio.get_running_loop().time() - started), 2)
    return await courier_of(connection, lambda: _Driver(connection)).deliver(job, seconds)


class _Driver:
    def __init__(self, connection: AbstractConnection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def channel(self) -> "_Line":
        if self._connection.is_closed:
            raise Disconnected("the connection is closed")
        with _translated():
            return _Line(await self._connection.channel())

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds), self._turns:
            yield

    def alone(self) -> AbstractAsyncContextManager[object]:
        return self._lock

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


class _Line:
    def __init__(self, channel: AbstractChannel) -> None:
        self._channel = channel

    @property
    def is_open(self) -> bool:
        return not self._channel.is_closed

    async def confirm(self) -> None:
        """aiormq opens a channel with confirms on."""

    async def request(self, method: str, **arguments: Any) -> Any:
        with _translated():
            return await getattr(self._channel, method)(**arguments)

    async def publish(self, exchange: str, letter: Letter) -> bool:
        properties = _Encoded(letter.properties)
        with _translated(), suppress(exceptions.DeliveryError):
            await self._channel.basic_publish(
                letter.body, exchange=exchange, routing_key=letter.routing_key, properties=properties
            )
            return True
        return False

    async def get(self, queue: str) -> tuple[int, Letter] | None:
        taken = await self.request("basic_get", queue=queue)
        if taken.delivery_tag is None:
            return None
        return taken.delivery_tag, Letter(taken.routing_key, taken.body, _for_pika(taken.header.properties))

    async def ack(self, tag: int) -> None:
        await self.request("basic_ack", delivery_tag=tag)

    async def reject(self, tag: int) -> None:
        await self.request("basic_reject", delivery_tag=tag, requeue=False)

    async def release(self) -> None:
        if self.is_open:
            with suppress(Disconnected, BrokerRefusal, TimeoutError), _translated():
                async with asyncio.timeout(1):
                    await self._channel.close()


class _Encoded(spec.Basic.Properties):
    """Written by pika, since aiormq would cut a float in a header down to 32 bits."""

    def __init__(self, properties: BasicProperties) -> None:
        super().__init__(message_id=str(properties.message_id))
        self._bytes = b"".join(properties.encode())

    def marshal(self) -> bytes:
        return self._bytes


def _for_pika(properties: spec.Basic.Properties) -> BasicProperties:
    return BasicProperties(
        headers=_plain(properties.headers),
        timestamp=None if properties.timestamp is None else int(properties.timestamp.timestamp()),
        type=properties.message_type,
        **{name: getattr(properties, name) for name in _SAME_IN_BOTH.split()},
    )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return bytes(value) if isinstance(value, bytearray) else value


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except (exceptions.AMQPError, RuntimeError, OSError) as error:
        if code := _REFUSALS.get(type(error)):
            raise BrokerRefusal(code, str(error.args[0])) from None
        raise Disconnected(f"the connection was lost: {error!r}") from None
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise Disconnected("the connection was closed") from None  # aiormq cancels what was waiting on it.
