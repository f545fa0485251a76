"""The adapters' driver for py-amqp, so that delayed tasks use Celery's own connection, log-in and TLS."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import amqp
from amqp.exceptions import MessageNacked
from amqp.serialization import dumps
from pika import BasicProperties
from pika.data import decode_table

from mqdelay.adapters._blocking import BlockingDriver
from mqdelay.adapters._driver import BLOCKED, AmqpMessage, Disconnected
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal

_CLOSE_TIMEOUT_SECONDS = 1.0
_SAME_IN_BOTH = [name for name, _ in amqp.Message.PROPERTIES if name != "application_headers"]
_PLAIN = {str, int, bool, type(None)}
_ARGUMENT_NAMES = {"exchange_type": "type"}
# py-amqp's default is to delete whatever nobody uses, and nobody consumes from a rung.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "queue_declare": {"auto_delete": False},
    "exchange_declare": {"auto_delete": False, "type": "direct"},
}


def from_py_amqp(routing_key: str, message: amqp.Message) -> AmqpMessage:
    properties = BasicProperties(**{name: message.properties.get(name) for name in _SAME_IN_BOTH})
    headers = message.headers or {}
    # The rest go by way of the wire, since py-amqp takes values that pika does not, such as tuples.
    plain = {name: value for name, value in headers.items() if type(name) is str and type(value) in _PLAIN}
    rest, _ = decode_table(dumps("F", [{name: headers[name] for name in headers if name not in plain}]), 0)
    properties.headers = plain | rest
    body = message.body
    data = body.encode(message.content_encoding) if isinstance(body, str) else bytes(body)
    return AmqpMessage(routing_key, data, properties)


def _to_py_amqp(message: AmqpMessage) -> amqp.Message:
    fields = {name: getattr(message.properties, name) for name in _SAME_IN_BOTH}
    return amqp.Message(message.body, application_headers=message.properties.headers, **fields)


class PyAmqpDriver(BlockingDriver):
    def __init__(self, connection: amqp.Connection) -> None:
        login = connection.host, connection.virtual_host, connection.client.userid
        super().__init__(login, connection.server_properties)
        self._connection = connection
        self._is_blocked = False
        connection.on_blocked = partial(self._note_alarm, True, connection.on_blocked)
        connection.on_unblocked = partial(self._note_alarm, False, connection.on_unblocked)

    def _note_alarm(self, is_on: bool, users_callback: Callable[..., object] | None, *reason: str) -> None:
        self._is_blocked = is_on
        if users_callback:
            users_callback(*reason)

    async def channel(self) -> "_Channel":
        with self.calling():
            return _Channel(self._connection.channel(), self)

    @contextmanager
    def calling(self, seconds: float | None = None) -> Iterator[None]:
        """Gives the block's calls a deadline, which py-amqp does not, and translates their errors."""
        if not self._connection.connected:
            raise Disconnected("the connection is closed")
        try:
            with self._connection.transport.having_timeout(seconds or self.time_left()):
                yield
        except amqp.ChannelError as refusal:
            raise BrokerRefusal(refusal.reply_code, refusal.reply_text) from None
        except TimeoutError:
            if self._is_blocked:
                raise Disconnected(BLOCKED) from None
            raise
        except (amqp.ConnectionError, OSError, UnicodeDecodeError) as error:  # Or another sender's binary id.
            raise Disconnected(f"the connection was lost: {error!r}") from None


class _Channel:
    def __init__(self, channel: amqp.Channel, driver: PyAmqpDriver) -> None:
        channel.auto_decode = False
        self._channel = channel
        self._driver = driver

    @property
    def is_open(self) -> bool:
        return bool(self._channel.is_open)

    async def request(self, method: str, **arguments: Any) -> Any:
        renamed = {_ARGUMENT_NAMES.get(name, name): value for name, value in arguments.items()}
        return await self._call(method, **{**_DEFAULTS.get(method, {}), **renamed})

    send = request

    async def confirm(self) -> None:
        """`basic_publish_confirm` sees to it."""

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        with suppress(MessageNacked):
            await self._call(
                "basic_publish_confirm", _to_py_amqp(amqp_message), route.exchange, amqp_message.routing_key
            )
            return True
        return False

    async def get(self, queue: str) -> tuple[int, AmqpMessage] | None:
        if (message := await self._call("basic_get", queue)) is None:
            return None
        return message.delivery_tag, from_py_amqp(message.delivery_info["routing_key"], message)

    async def touch(self, queue: str) -> None:
        if (message := await self._call("basic_get", queue)) is not None:
            # py-amqp has no method for a nack, and from RabbitMQ 4.3 only a reject counts as a failure.
            await self._call("send_method", amqp.spec.Basic.Nack, "Lbb", (message.delivery_tag, False, True))

    async def ack(self, tag: int) -> None:
        await self._call("basic_ack", tag)

    async def reject(self, tag: int) -> None:
        await self._call("basic_reject", tag, requeue=False)

    async def release(self) -> None:
        if self.is_open:
            with (
                suppress(BrokerRefusal, Disconnected, TimeoutError),
                self._driver.calling(_CLOSE_TIMEOUT_SECONDS),
            ):
                self._channel.close()

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        try:
            with self._driver.calling():
                return getattr(self._channel, method)(*arguments, **options)
        except BrokerRefusal:
            await self.release()  # py-amqp has opened it again, and our callers take it for closed.
            raise
