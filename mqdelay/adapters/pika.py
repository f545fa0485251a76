"""Delayed publishing for a program that uses pika's `Connection` or `BlockingConnection`."""

import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from pika import BasicProperties, BlockingConnection, Connection, exceptions
from pika.adapters.blocking_connection import BlockingChannel
from pika.adapters.thread_safe_connection import Channel
from pika.spec import Basic

from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.receipt import Receipt
from mqdelay.adapters._arguments import Request
from mqdelay.adapters._blocking import BlockingDriver, publish_blocking
from mqdelay.adapters._driver import BLOCKED, AmqpMessage, Disconnected
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal, keep_quiet

__all__ = ["publish_later"]


def publish_later(
    channel: Channel | BlockingChannel,
    exchange: str,
    routing_key: str,
    body: bytes | str,
    properties: BasicProperties | None = None,
    *,
    delay: Duration | None = None,
    at: datetime | None = None,
    unroutable: str = "keep",
    namespace: str = "mqdelay",
    timeout: Duration = "10s",
) -> Receipt:
    """Like `channel.basic_publish(exchange, routing_key, body, properties)`, but delivered later.

    `channel` belongs to a pika `Connection` or `BlockingConnection`. Call this on the thread that owns a
    blocking one.

    Give either `delay`, such as "30m" or a timedelta, or `at`, a datetime with a time zone. The exchange
    must exist, and its bindings are applied when the message is due, not now. `unroutable` says what
    happens if no queue takes it then: "keep" holds it until one does, and "drop" discards it. `namespace`
    is the prefix of the queues that it waits in, which are declared on first use.

    It returns once the broker has confirmed the message, on a channel of its own. So your channel's mode
    does not matter, and the publish is not part of your channel's transaction. The message is made
    persistent, gets an id if it has none, and cannot be cancelled. An expiration and the headers BCC and
    x-delay raise `InvalidArgument`. So does a priority over 4, on RabbitMQ 4.0 to 4.2.

    If it is not confirmed within `timeout`, this raises `NotSent`, `Refused` or `OutcomeUnknown`. On a
    `BlockingConnection`, pika cannot interrupt a call, so a silent broker can hold it up for longer.
    """
    if not isinstance(channel, Channel | BlockingChannel):
        raise InvalidArgument(
            "publish_later takes a channel of a pika Connection or BlockingConnection; "
            "beside pika's callback-style connections, use an mqdelay client with ?exchange="
        )
    if not isinstance(exchange, str) or not isinstance(body, bytes | str):
        raise InvalidArgument("publish_later takes the exchange's name, and a body of bytes or text")
    data = body.encode() if isinstance(body, str) else body
    amqp_message = AmqpMessage(routing_key, data, properties or BasicProperties())
    request = Request.check(Forwarder.shared(exchange, unroutable), amqp_message, delay, at, namespace)
    # The thread-safe channel has no public way to its connection.
    connection = channel.connection if isinstance(channel, BlockingChannel) else channel._wrapper
    return publish_blocking(connection, lambda: _Driver(connection), request, to_timeout(timeout))


class _Driver(BlockingDriver):
    def __init__(self, connection: Connection | BlockingConnection) -> None:
        # Neither kind has a public way to its address or to the broker's version.
        inner = connection._impl if isinstance(connection, BlockingConnection) else connection._connection
        where = inner.params
        user = getattr(where.credentials, "username", None)
        super().__init__((where.host, where.port, where.virtual_host, user), inner.server_properties)
        self._connection = connection

    async def channel(self) -> "_Channel":
        with _translated():
            if isinstance(self._connection, BlockingConnection):
                return _Channel(quiet_channel(self._connection))
            thread_safe = self._connection.channel(self.time_left())
            keep_quiet(thread_safe._channel)
            return _ThreadSafeChannel(thread_safe, self)


class _Channel:
    """A blocking channel, whose calls pika gives no deadline."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    @property
    def is_open(self) -> bool:
        return bool(self._channel.is_open)

    def _call(self, method: str, **arguments: Any) -> Any:
        with _translated():
            return getattr(self._channel, method)(**arguments)

    async def request(self, method: str, **arguments: Any) -> Any:
        return self._call(method, **arguments).method

    send = request

    async def confirm(self) -> None:
        self._call("confirm_delivery")

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        with _translated(), suppress(exceptions.NackError):
            self._channel.basic_publish(route.exchange, *amqp_message)
            return True
        return False

    async def get(self, queue: str) -> tuple[int, AmqpMessage] | None:
        method, properties, body = self._call("basic_get", queue=queue)
        return (method.delivery_tag, AmqpMessage(method.routing_key, body, properties)) if method else None

    async def touch(self, queue: str) -> None:
        if taken := await self.get(queue):
            with _translated():
                self._channel.basic_nack(taken[0], requeue=True)

    async def ack(self, tag: int) -> None:
        with _translated():
            self._channel.basic_ack(tag)

    async def reject(self, tag: int) -> None:
        with _translated():
            self._channel.basic_reject(tag, requeue=False)

    async def release(self) -> None:
        if self.is_open:
            with suppress(exceptions.AMQPError):
                self._channel.close()


class _ThreadSafeChannel(_Channel):
    def __init__(self, channel: Channel, driver: _Driver) -> None:
        super().__init__(channel)
        self._driver = driver
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def _call(self, method: str, **arguments: Any) -> Any:
        return super()._call(method, **arguments, timeout=self._driver.time_left())

    async def confirm(self) -> None:
        def report_close() -> None:  # Nor has it a public way to hear that the broker closed it.
            self._channel._channel.add_on_close_callback(lambda _, reason: self._answers.put(reason))

        with _translated():
            self._channel._wrapper.add_callback_threadsafe(report_close)
        self._call("confirm_delivery", ack_nack_callback=self._answers.put)

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        with _translated():
            seconds = self._driver.time_left()
            self._channel.basic_publish(route.exchange, *amqp_message)
            try:
                answer = self._answers.get(timeout=seconds)
            except queue.Empty:
                raise TimeoutError from None
            if isinstance(answer, BaseException):
                raise answer
        return isinstance(answer.method, Basic.Ack)

    async def release(self) -> None:
        if self._channel.is_open:
            with suppress(exceptions.AMQPError):
                self._channel.close(timeout=1)


def quiet_channel(connection: BlockingConnection) -> BlockingChannel:
    """One whose refusals reach only their caller, and not the log or the connection's other users."""
    channel = connection.channel()
    keep_quiet(channel._impl)
    channel._impl.add_on_close_callback(partial(_hide_closure, connection))
    return channel


def _hide_closure(connection: BlockingConnection, _channel: object, reason: Exception) -> None:
    """pika would raise the refusal that closed our channel again, from the user's `start_consuming`."""
    if reason in connection._server_channel_closures:
        connection._server_channel_closures.remove(reason)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exceptions.ChannelClosedByBroker as refusal:
        raise BrokerRefusal(refusal.reply_code, refusal.reply_text) from None
    except exceptions.ConnectionBlockedTimeout:
        raise Disconnected(BLOCKED) from None
    except exceptions.AMQPError as error:
        raise Disconnected(f"the connection was lost: {error!r}") from None
