"""The properties of a message that is only passing through, on its way to a user's exchange."""

import copy
import math
import re
from collections.abc import Mapping
from typing import Any

from pika import BasicProperties

from mqdelay._model.limits import steers_delivery
from mqdelay.backends.rabbitmq.topology import wire

DELAY_HEADER = "x-delay"
# From RabbitMQ 4.4 a quorum queue, and so a rung, holds a message until the time in this header.
DELIVERY_TIME_HEADER = "x-opt-delivery-time"
TO_BRIDGE = "stamp."
"""How the `mqdelay-to` value begins of a message that returns to its bridge, to have its key checked."""

_INTEGER = re.compile(r"([+-]?)([0-9]+)")


def highest_priority(broker_version: tuple[int, ...]) -> int:
    """On 4.0 to 4.2 one over 4 jumps a rung's queue, and the rest of the rung waits behind it.

    Earlier quorum queues ignore priorities, and later ones expire the messages of each priority apart.
    """
    return 4 if (4, 0) <= broker_version < (4, 3) else 255


def read_delay(value: object) -> int | None:
    """The milliseconds that the plugin would wait for this `x-delay`. None if it is not a number."""
    if value is None:
        return 0
    if isinstance(value, str) and (number := _INTEGER.fullmatch(value)):
        sign, digits = number[1], number[2].lstrip("0")[:20]  # Twenty are far past any limit.
        return max(0, int(sign + (digits or "0")))
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return max(0, int(value))
    return None


def forwarded(properties: BasicProperties, due_ms: int) -> BasicProperties:
    """A copy without the traces of any earlier trip. Raises `Unreadable` if it cannot be published."""
    result = copy.copy(properties)
    headers: dict[Any, Any] = properties.headers or {}
    kept = {name: value for name, value in headers.items() if not _is_trace(name)}
    result.headers = {**wire.check_resendable(kept), wire.DUE_HEADER: due_ms}
    result.delivery_mode = wire.PERSISTENT
    result.expiration = None  # It would cut the wait short.
    return result


def resent(properties: BasicProperties, due_ms: int) -> BasicProperties:
    """The same, for a message that someone else published."""
    result = forwarded(properties, due_ms)
    result.user_id = None  # The broker accepts only the name of the user who is publishing.
    return result


def with_key(properties: BasicProperties, headers: Mapping[str, Any]) -> BasicProperties:
    """A copy with the key and the key's version that are in `headers`."""
    result = copy.copy(properties)
    marks = {name: headers.get(name) for name in (wire.KEY_HEADER, wire.KEY_VERSION_HEADER)}
    result.headers = {**(properties.headers or {}), **marks}
    return result


def _is_trace(name: str | bytes) -> bool:
    return isinstance(name, str) and name not in ("CC", DELAY_HEADER) and steers_delivery(name)
