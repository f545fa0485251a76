"""From an adapter's arguments to a checked message."""

import secrets
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from pika import BasicProperties

from mqdelay._model.clock import Clock
from mqdelay._model.durations import Duration
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import MAX_LABEL_BYTES, check_namespace
from mqdelay._model.outgoing import due_time
from mqdelay.adapters._driver import AmqpMessage
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.ladder import is_slight_hold_up
from mqdelay.backends.rabbitmq.topology.pass_through import (
    DELAY_HEADER,
    DELIVERY_TIME_HEADER,
    forwarded,
    read_delay,
)
from mqdelay.backends.rabbitmq.topology.routing import Router

clock = Clock()


class Request(NamedTuple):
    """A checked message."""

    router: Router
    forwarder: Forwarder
    """The shared forwarder of the exchange that it goes to."""
    due_ms: int
    wait_ms: int
    """When it was checked."""
    amqp_message: AmqpMessage

    @classmethod
    def check(
        cls,
        forwarder: Forwarder,
        amqp_message: AmqpMessage,
        delay: Duration | None,
        at: datetime | None,
        namespace: str,
    ) -> "Request":
        _refuse_steering(amqp_message.properties)
        due_ms = due_time(delay, at, clock)
        wait_ms = clock.wait_until(due_ms)
        if (
            not isinstance(amqp_message.routing_key, str)
            or len(amqp_message.routing_key.encode()) > MAX_LABEL_BYTES
        ):
            raise InvalidArgument(f"the routing key must be text of at most {MAX_LABEL_BYTES} bytes")
        try:
            properties = forwarded(amqp_message.properties, due_ms)
            properties.message_id = properties.message_id or secrets.token_hex(16)
            headers, properties.headers = properties.headers, None  # `forwarded` has tried these.
            properties.encode()
            properties.headers = headers
        except Exception as error:  # pika raises many kinds.
            raise InvalidArgument(f"the message's properties cannot be sent: {error}") from None
        checked = AmqpMessage(amqp_message.routing_key, amqp_message.body, properties)
        return cls(_router(namespace), forwarder, due_ms, wait_ms, checked)


def wait_left_ms(due_ms: int, first_wait_ms: int) -> int:
    """What is left of a wait that began earlier. After a slight hold-up, a round one stays round."""
    left_ms = clock.wait_until(due_ms)
    return max(left_ms, first_wait_ms) if is_slight_hold_up(first_wait_ms - left_ms, left_ms) else left_ms


@lru_cache
def _router(namespace: str) -> Router:
    return Router(check_namespace(namespace))


def _refuse_steering(properties: BasicProperties) -> None:
    headers = properties.headers or {}
    if properties.expiration is not None:
        raise InvalidArgument(
            "an expiration would cut the delay short: set a message-ttl on the consumers' queues instead"
        )
    if "BCC" in headers:
        raise InvalidArgument("a BCC header does not survive the wait: use CC, or publish once for each key")
    if read_delay(headers.get(DELAY_HEADER)) != 0:
        raise InvalidArgument("remove the x-delay header, and use delay= or at=")
    if DELIVERY_TIME_HEADER in headers:
        raise InvalidArgument(f"remove the {DELIVERY_TIME_HEADER} header, and use delay= or at=")
