"""aiormq's properties as pika's, and its errors as mqdelay's."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiormq import exceptions, spec
from pika import BasicProperties

from mqdelay._model.errors import MqdelayError
from mqdelay.adapters._driver import Disconnected
from mqdelay.backends.rabbitmq.sending.renewals import RESOURCE_LOCKED
from mqdelay.backends.rabbitmq.transport.connection import (
    ACCESS_REFUSED,
    NOT_FOUND,
    PRECONDITION_FAILED,
    BrokerRefusal,
)

_REFUSALS: dict[type, int] = {
    exceptions.ChannelAccessRefused: ACCESS_REFUSED,
    exceptions.ChannelNotFoundEntity: NOT_FOUND,
    exceptions.ChannelLockedResource: RESOURCE_LOCKED,
    exceptions.ChannelPreconditionFailed: PRECONDITION_FAILED,
}


def for_pika(properties: spec.Basic.Properties) -> BasicProperties:
    return BasicProperties(
        app_id=properties.app_id,
        content_encoding=properties.content_encoding,
        content_type=properties.content_type,
        correlation_id=properties.correlation_id,
        delivery_mode=properties.delivery_mode,
        expiration=properties.expiration,
        headers=_plain(properties.headers),
        message_id=properties.message_id,
        priority=properties.priority,
        reply_to=properties.reply_to,
        timestamp=None if properties.timestamp is None else int(properties.timestamp.timestamp()),
        type=properties.message_type,
        user_id=properties.user_id,
    )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return bytes(value) if isinstance(value, bytearray) else value


def translate(error: BaseException | None) -> MqdelayError:
    """Takes what a channel was closed with."""
    if error and (code := _REFUSALS.get(type(error))):
        return BrokerRefusal(code, str(error.args[0]))
    if error is None or isinstance(error, asyncio.CancelledError):
        return Disconnected("the connection was closed")
    return Disconnected(f"the connection was lost: {error!r}")


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise
    except (exceptions.AMQPError, RuntimeError, OSError) as error:
        raise translate(error) from None
    except asyncio.CancelledError as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise translate(error) from None  # aiormq cancels what was waiting on a connection that closes.
