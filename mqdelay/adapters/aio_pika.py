"""Delayed publishing for a program that uses aio-pika."""

import asyncio
from datetime import datetime

from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.errors import ConfigurationError, InvalidArgument, NotSent
from mqdelay._model.receipt import Receipt
from mqdelay.adapters._arguments import Request
from mqdelay.adapters._driver import AmqpMessage, Disconnected
from mqdelay.adapters._publisher import publisher_of
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder

try:
    from aio_pika import Exchange, RobustChannel
    from aio_pika.abc import AbstractExchange, AbstractMessage
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"this adapter needs {error.name}: install mqdelay with its extra, mqdelay[aio-pika]"
    ) from error

from mqdelay.adapters._aiormq.driver import AiormqDriver
from mqdelay.adapters._aiormq.translation import for_pika, translated

__all__ = ["publish_later"]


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
    """Like `exchange.publish(message, routing_key)`, but delivered later.

    `exchange` and `message` are aio-pika's own. Consumers need nothing of mqdelay.

    Give either `delay`, such as "30m" or a timedelta, or `at`, a datetime with a time zone. The exchange
    must exist, and its bindings are applied when the message is due, not now. `unroutable` says what
    happens if no queue takes it then: "keep" holds it until one does, and "drop" discards it. `namespace`
    is the prefix of the queues that it waits in, which are declared on first use.

    It returns once the broker has confirmed the message, on a channel of its own. So your channel's mode
    does not matter, and the publish is not part of your channel's transaction. The message is made
    persistent, gets an id if it has none, and cannot be cancelled. An expiration and the headers BCC and
    x-delay raise `InvalidArgument`. So does a priority over 4, on RabbitMQ 4.0 to 4.2.

    Concurrent calls on one connection are pipelined, so use `asyncio.gather` to send many. They may arrive
    in any order.

    If it is not confirmed within `timeout`, this raises `NotSent`, `Refused` or `OutcomeUnknown`. The time
    includes waiting for a robust connection to come back.
    """
    if not isinstance(exchange, Exchange) or not isinstance(message, AbstractMessage):
        raise InvalidArgument("publish_later takes an aio-pika Exchange, then a Message and a routing key")
    amqp_message, seconds = (
        AmqpMessage(routing_key, message.body, for_pika(message.properties)),
        to_timeout(timeout),
    )
    request = Request.check(Forwarder.shared(exchange.name, unroutable), amqp_message, delay, at, namespace)
    channel, now = exchange.channel, asyncio.get_running_loop().time
    started = now()
    try:
        with translated():
            if isinstance(channel, RobustChannel):
                async with asyncio.timeout(seconds):
                    await channel.ready()
                    underlay = await channel.get_underlay_channel()
            else:
                underlay = await channel.get_underlay_channel()
    except (Disconnected, TimeoutError) as error:
        raise NotSent(
            str(request.amqp_message.properties.message_id), str(error) or "the connection is down"
        ) from None
    connection, seconds = underlay.connection, round(seconds - (now() - started), 2)
    return await publisher_of(connection, lambda: AiormqDriver(connection)).publish(request, seconds)
