"""Many unconfirmed messages on one aiormq channel.

aiormq's own `basic_publish` is not safe for this. It goes on writing for a moment after the broker has closed
the channel, and the broker then ends the whole connection. It also makes a system call for each message.
"""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

from aiormq import Channel, exceptions

from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.tasks import excuse
from mqdelay.adapters._aiormq.translation import translate
from mqdelay.adapters._driver import AmqpMessage
from mqdelay.backends.rabbitmq.sending import frames
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal


class Interrupted(MqdelayError):
    """The broker closed the channel, perhaps over another message."""

    def __init__(self, reason: str, was_written: bool) -> None:
        super().__init__(reason)
        self.was_written = was_written


class Pipeline:
    """Answers are matched by delivery tag, so messages may share an id."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._unwritten: dict[asyncio.Future[Any], bytes] = {}
        self._batch_is_queued = False
        channel.closing.add_done_callback(self._on_closed)

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        """Whether the broker took it. If this is cancelled, a message that is not yet written never is."""
        channel = self._channel
        answer = channel.loop.create_future()
        routing_key, body, properties = amqp_message
        # With pika, since aiormq would cut a float in a header down to 32 bits.
        self._unwritten[answer] = frames.encode(
            channel.number, channel.max_content_size, route, routing_key, properties, body
        )
        if channel.is_closed:
            self._on_closed(channel.closing)
        elif not self._batch_is_queued:
            self._batch_is_queued = True
            channel.create_task(channel.write_queue.put(cast(Any, _Batch(self._take_unwritten))))
        try:
            await asyncio.shield(answer)  # aiormq warns of an answer that nobody waits for.
        except exceptions.DeliveryError:
            return False
        except asyncio.CancelledError:
            excuse(answer)
            raise
        finally:
            self._unwritten.pop(answer, None)
        return True

    def _take_unwritten(self) -> bytes:
        channel = self._channel
        self._batch_is_queued = False
        # The connection forgets a channel as soon as it reads the broker's close, before `is_closed` says so.
        if channel.connection.channels.get(channel.number) is not channel:
            return b""
        taken, self._unwritten = self._unwritten, {}
        channel.confirmations.update(enumerate(taken, channel.delivery_tag + 1))
        channel.delivery_tag += len(taken)
        return b"".join(taken.values())

    def _on_closed(self, closing: asyncio.Future[Any]) -> None:
        cause = None if closing.cancelled() else closing.exception()
        unconfirmed = self._channel.confirmations.values()
        for answer in [*unconfirmed, *self._unwritten]:
            error, was_written = translate(cause), answer not in self._unwritten
            if isinstance(error, BrokerRefusal) and not (was_written and len(unconfirmed) == 1):
                error = Interrupted(str(error), was_written)
            if not answer.done():
                answer.set_exception(error)


class _Batch:
    """Stands in for a `ChannelFrame` in aiormq's write queue. It is filled at the moment it is written."""

    should_close = False
    should_drain = True

    def __init__(self, fill: Callable[[], bytes]) -> None:
        self._fill = fill

    @cached_property
    def payload(self) -> bytes:
        return self._fill()

    def drain(self) -> None:
        """The socket has taken it. Callers wait for the broker's answer instead."""
