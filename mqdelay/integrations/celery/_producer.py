"""A kombu producer that puts one task into the ladder."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import amqp
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import Producer
from kombu.exceptions import OperationalError

from mqdelay._model.clock import to_epoch_ms
from mqdelay._model.errors import ConfigurationError, OutcomeUnknown, PublishError
from mqdelay.adapters._arguments import Request
from mqdelay.adapters._blocking import publish_blocking
from mqdelay.adapters._driver import BLOCKED, AmqpMessage
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.pass_through import highest_priority
from mqdelay.backends.rabbitmq.transport.connection import broker_version
from mqdelay.integrations._waits import wait_left
from mqdelay.integrations.celery._driver import PyAmqpDriver, from_py_amqp


class Options(NamedTuple):
    namespace: str
    timeout: float


class DelayingProducer(Producer):  # type: ignore[misc]
    """kombu still serializes, declares the queue, reconnects and retries. Only the last step is ours."""

    def __init__(
        self, original: Producer, task_message: Any, countdown: float | None, options: Options
    ) -> None:
        connection = original.connection
        if connection.transport.driver_name != "py-amqp":
            raise ConfigurationError(
                f"mqdelay delays Celery's tasks on RabbitMQ, not on {connection.transport.driver_name}: "
                "give the app a pyamqp:// broker, or remove install(app)"
            )
        self._original, self._task_message = original, task_message
        self._delay_ms = countdown and countdown * 1000
        self._namespace, self._timeout = options
        self._sent_into_alarm: OutcomeUnknown | None = None
        self._eta: datetime | None = None
        super().__init__(
            connection,
            original.exchange,
            original.routing_key,
            original.serializer,
            original.auto_declare,
            original.compression,
        )

    def publish(self, body: Any, *arguments: Any, **options: Any) -> Any:
        self._refuse_second_copy()
        # Celery sends its `task-sent` event through the same producer.
        self._eta = future_eta(self._task_message) if body is self._task_message.body else None
        return super().publish(body, *arguments, **options)

    @property
    def channel(self) -> Any:
        channel = super().channel
        return channel if self._eta is None else _DelayingChannel(channel, self._eta, self)

    def maybe_declare(self, entity: Any, *arguments: Any, **options: Any) -> Any:
        return self._original.maybe_declare(entity, *arguments, **options)

    def revive(self, channel: Any) -> None:
        super().revive(channel)
        if channel is not self.connection:  # After a reconnection. The original may have more to send.
            self._original.revive(channel)

    def store(self, connection: amqp.Connection, exchange: str, message: AmqpMessage, eta: datetime) -> None:
        properties = message.properties
        properties.expiration = None  # It would cut the wait short. The worker honours `expires` itself.
        if properties.priority:
            highest = highest_priority(broker_version(connection.server_properties))
            properties.priority = min(properties.priority, highest)
        wait = wait_left(to_epoch_ms(eta), self._delay_ms)
        request = Request.check(Forwarder.shared(exchange, "keep"), message, wait, None, self._namespace)
        try:
            publish_blocking(connection, lambda: PyAmqpDriver(connection), request, self._timeout)
        except PublishError as error:
            self.connection.collect()  # kombu would close it politely, and wait on a silent broker for ever.
            if isinstance(error, OutcomeUnknown) and error.reason == BLOCKED:
                self._sent_into_alarm = error
            self._refuse_second_copy()
            raise amqp.RecoverableConnectionError(str(error)) from error  # kombu retries on this kind.

    def _refuse_second_copy(self) -> None:
        """kombu does not retry on this error. Celery does for a callback, through the same producer."""
        if error := self._sent_into_alarm:
            task_id = self._task_message.properties["correlation_id"]
            raise OperationalError(f"task {task_id} was sent, but not confirmed: {error.reason}") from error


class _DelayingChannel:
    """The two calls that kombu publishes with."""

    def __init__(self, channel: Any, eta: datetime, producer: DelayingProducer) -> None:
        self.prepare_message = channel.prepare_message
        self._channel, self._eta, self._producer = channel, eta, producer

    def basic_publish(self, message: amqp.Message, exchange: str, routing_key: str, **_: object) -> None:
        if (connection := self._channel.connection) is None:
            raise amqp.RecoverableConnectionError("the connection is closed")
        self._producer.store(connection, exchange, from_py_amqp(routing_key, message), self._eta)


def future_eta(task_message: Any) -> datetime | None:
    """Read as the worker will read it. It stays in the message, so the worker holds one that comes early."""
    fields = task_message.body if isinstance(task_message.body, dict) else task_message.headers  # Protocol 1.
    eta = maybe_iso8601(fields.get("eta"))
    return eta if eta and (eta := maybe_make_aware(eta)) > datetime.now(UTC) else None
