"""Publishing to a user's exchange, and learning whether a queue took the message."""

import asyncio
from itertools import takewhile
from typing import Any, Literal, TypeAlias

from pika import BasicProperties
from pika.spec import Basic

from mqdelay._model.errors import ConfigurationError, MqdelayError
from mqdelay._runtime.deadlines import deadline
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal, Channel
from mqdelay.backends.rabbitmq.transport.connector import Connector

Answer: TypeAlias = Literal["taken", "unroutable", "refused"]

# A message that comes back has no delivery tag, and its id may be missing or shared.
_NUMBER_HEADER = "mqdelay-release"


class Offers:
    """Unlike `Publisher`, it never sends again: the queues that did not refuse would get a copy each time."""

    def __init__(self, connector: Connector, exchange: str) -> None:
        self._connector = connector
        self._exchange = exchange
        self._channel: Channel | None = None
        self._opening = asyncio.Lock()
        self._last_number = 0
        self._unanswered: dict[int, asyncio.Future[Answer | MqdelayError]] = {}

    async def check(self) -> None:
        """Raises `ConfigurationError` unless this user may publish. The transaction is never committed."""
        channel = await self._connector.channel()
        try:
            await channel.request("tx_select")
            channel.pika.basic_publish(self._exchange, "", b"")
            await channel.request("tx_rollback")
        except BrokerRefusal as refusal:
            if "access to topic" not in str(refusal):  # Other routing keys may be allowed.
                raise ConfigurationError(
                    f"cannot publish to exchange {self._exchange!r}: {refusal}"
                ) from None
        finally:
            channel.close()

    async def offer(self, routing_key: str, body: bytes, properties: BasicProperties) -> Answer:
        """Calls publish in the order they start. After an error, the message may have arrived or not."""
        async with self._opening:
            channel = self._channel if self._channel and self._channel.pika.is_open else await self._open()
            self._last_number += 1
            properties.headers = {**(properties.headers or {}), _NUMBER_HEADER: self._last_number}
            channel.pika.basic_publish(self._exchange, routing_key, body, properties, mandatory=True)
            answer = self._unanswered[self._last_number] = asyncio.get_running_loop().create_future()
        # An alarm has no deadline, because the broker reads the message when it ends.
        while not answer.done():
            try:
                async with deadline(self._connector.timeout, "the broker"):
                    await asyncio.shield(answer)
            except MqdelayError as error:
                if self._connector.blocked_seconds() is None:
                    channel.give_up(error)
                    raise
        result: Answer | MqdelayError = answer.result()
        if isinstance(result, MqdelayError):
            raise result
        return result

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    async def _open(self) -> Channel:
        unanswered: dict[int, asyncio.Future[Answer | MqdelayError]] = {}

        def settle(numbers: list[int], result: Answer | MqdelayError) -> None:
            for number in numbers:
                if answer := unanswered.pop(number, None):
                    answer.set_result(result)

        def on_confirm(frame: Any) -> None:
            last = frame.method.delivery_tag
            numbers = list(takewhile(last.__ge__, unanswered)) if frame.method.multiple else [last]
            settle(numbers, "taken" if isinstance(frame.method, Basic.Ack) else "refused")

        def on_return(_channel: object, _method: object, properties: Any, _body: bytes) -> None:
            settle([properties.headers[_NUMBER_HEADER]], "unroutable")

        channel = await self._connector.channel()
        try:
            await channel.call(channel.pika.confirm_delivery, on_confirm)
        except BaseException:
            channel.close()
            raise
        channel.pika.add_on_return_callback(on_return)
        channel.closed.add_done_callback(lambda closed: settle(list(unanswered), closed.result()))
        self._channel, self._unanswered, self._last_number = channel, unanswered, 0
        return channel
