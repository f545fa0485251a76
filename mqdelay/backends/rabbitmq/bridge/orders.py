"""What a message to a bridge asks for, read from its headers. Pure."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from mqdelay._contract.ledger import MAX_KEYED_DELAY_MS
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS, to_key
from mqdelay.backends.rabbitmq.topology.pass_through import DELAY_HEADER, read_delay
from mqdelay.backends.rabbitmq.topology.wire import Unreadable

KEY_HEADER = "x-delay-key"
CANCEL_HEADER = "x-delay-cancel"


class Order(NamedTuple):
    key: str | None
    delay_ms: int | None
    """None for a cancel."""


def read_order(headers: Mapping[str, Any]) -> Order:
    """`x-delay-cancel` is the key to cancel, or is true beside an `x-delay-key`."""
    key, cancel = _read_key(headers, KEY_HEADER), headers.get(CANCEL_HEADER)
    if key is not None and str(cancel).lower() in ("true", "1", key.lower()):
        return Order(key, None)
    if cancel is not None and cancel is not False:
        if key is None and cancel is not True:
            return Order(_read_key(headers, CANCEL_HEADER), None)
        if key is None or str(cancel).lower() not in ("false", "0"):
            raise Unreadable(f"its {CANCEL_HEADER} must be the key to cancel, or true beside {KEY_HEADER}")

    delay_ms = read_delay(headers.get(DELAY_HEADER))
    if delay_ms is None:
        written = reprlib.repr(headers.get(DELAY_HEADER))
        raise Unreadable(f"its x-delay is {written}, which is not a number of milliseconds")
    if delay_ms > (limit_ms := MAX_DELAY_MS if key is None else MAX_KEYED_DELAY_MS):
        which = "" if key is None else " for a message with a key"
        raise Unreadable(f"its x-delay is over the limit of {limit_ms // DAY_MS} days{which}")
    return Order(key, delay_ms)


def _read_key(headers: Mapping[str, Any], name: str) -> str | None:
    value = headers.get(name)
    if isinstance(value, float) and value.is_integer():  # JavaScript has no other kind of number.
        value = int(value)
    try:
        return None if value is None else to_key(value.decode() if isinstance(value, bytes) else value)
    except (InvalidArgument, UnicodeDecodeError):
        raise Unreadable(f"its {name} is neither a whole number nor 1 to 255 bytes of text") from None
