"""Envelopes as AMQP properties and headers."""

import copy
import secrets
from collections.abc import Hashable
from functools import lru_cache
from operator import attrgetter
from typing import Any

from pika import BasicProperties
from pika.data import encode_table
from pika.exceptions import AMQPError

from mqdelay._model.clock import EPOCH_MS_RANGE
from mqdelay._model.envelope import Envelope
from mqdelay._model.limits import MAX_ERROR_BYTES, steers_delivery

DUE_HEADER = "mqdelay-due"
ATTEMPT_HEADER = "mqdelay-attempt"
KEY_HEADER = "mqdelay-key"
KEY_VERSION_HEADER = "mqdelay-key-version"
ERROR_HEADER = "mqdelay-error"
INTERRUPTIONS_HEADER = "mqdelay-interruptions"
FIRST_DUE_HEADER = "mqdelay-first-due"
LATE_SINCE_HEADER = "mqdelay-late-since"
EXPIRES_HEADER = "mqdelay-expires"
PERSISTENT = 2

_ENVELOPE_HEADERS = {
    DUE_HEADER,
    ATTEMPT_HEADER,
    KEY_HEADER,
    KEY_VERSION_HEADER,
    ERROR_HEADER,
    INTERRUPTIONS_HEADER,
    FIRST_DUE_HEADER,
    LATE_SINCE_HEADER,
    EXPIRES_HEADER,
}
_KEPT_PROPERTIES = ("content_encoding", "correlation_id", "reply_to", "type", "app_id")
_kept_properties_of = attrgetter(*_KEPT_PROPERTIES)
# Headers must fit in one frame of 128 KiB, together with what mqdelay and the broker add.
_MAX_FOREIGN_HEADER_BYTES = 64 * 1024
_YEAR_9999_MS = 253_370_764_800_000
_DURATIONS_MS = range(_YEAR_9999_MS)


class Unreadable(Exception):
    """The message could not be published again, so it can only be set aside whole."""


def to_properties(envelope: Envelope) -> BasicProperties:
    headers = {**envelope.headers, DUE_HEADER: envelope.due_ms}
    if envelope.attempt > 1:
        headers[ATTEMPT_HEADER] = envelope.attempt
    if envelope.key is not None:
        headers[KEY_HEADER] = envelope.key
    if envelope.key_version is not None:
        headers[KEY_VERSION_HEADER] = envelope.key_version
    if envelope.error is not None:
        headers[ERROR_HEADER] = envelope.error
    if envelope.interruptions:
        headers[INTERRUPTIONS_HEADER] = envelope.interruptions
    if envelope.first_due_ms is not None:
        headers[FIRST_DUE_HEADER] = envelope.first_due_ms
    if envelope.late_since_ms is not None:
        headers[LATE_SINCE_HEADER] = envelope.late_since_ms
    if envelope.expires_ms is not None:
        headers[EXPIRES_HEADER] = envelope.expires_ms
    properties = BasicProperties(
        content_type=envelope.content_type or None,
        headers=headers,
        delivery_mode=PERSISTENT,
        message_id=envelope.id,
    )
    if envelope.properties:
        vars(properties).update(envelope.properties)
    return properties


def to_envelope(topic: str, properties: BasicProperties, body: bytes, now_ms: int) -> Envelope:
    """Read a message from any AMQP client. One with no mqdelay headers is due now."""
    headers: dict[Any, Any] = properties.headers or {}
    return Envelope(
        id=_text(properties.message_id) or secrets.token_hex(16),
        topic=topic,
        body=body,
        due_ms=due_time(headers, now_ms),
        content_type=_text(properties.content_type),
        headers=check_resendable({name: value for name, value in headers.items() if not _is_steering(name)}),
        key=_label(headers, KEY_HEADER),
        key_version=_label(headers, KEY_VERSION_HEADER),
        attempt=max(1, _number(headers, ATTEMPT_HEADER, 1, 2**31)),
        interruptions=_number(headers, INTERRUPTIONS_HEADER, 0, 2**31),
        properties=_kept_properties(properties),
        first_due_ms=_optional_number(headers, FIRST_DUE_HEADER, EPOCH_MS_RANGE),
        expires_ms=_optional_number(headers, EXPIRES_HEADER, _DURATIONS_MS),
        late_since_ms=_optional_number(headers, LATE_SINCE_HEADER, EPOCH_MS_RANGE),
    )


def fingerprint(properties: BasicProperties, body: bytes) -> Hashable:
    """All that the publisher sent. The broker has no name for a copy, and an id may be missing or reused."""
    headers: dict[Any, Any] = properties.headers or {}
    sent = [pair for pair in headers.items() if pair[0] in _ENVELOPE_HEADERS or not _is_steering(pair[0])]
    return properties.message_id, _kept_properties_of(properties), repr(sorted(sent, key=repr)), body


def due_time(headers: dict[Any, Any], now_ms: int) -> int:
    return _number(headers, DUE_HEADER, now_ms, _YEAR_9999_MS)


def fresh(properties: BasicProperties) -> BasicProperties:
    """A copy to publish again, without the traces of its last trip. RabbitMQ takes those for a cycle."""
    result = copy.copy(properties)
    headers: dict[Any, Any] = properties.headers or {}
    kept = {
        name: value for name, value in headers.items() if name in _ENVELOPE_HEADERS or not _is_steering(name)
    }
    result.headers = check_resendable(kept)
    result.delivery_mode = PERSISTENT
    result.expiration = None  # It would cut the wait short.
    result.user_id = None  # The broker accepts only the name of the user who is publishing.
    return result


def check_resendable(headers: dict[Any, Any]) -> dict[Any, Any]:
    try:
        size = encode_table([], headers) if headers else 0
    except (AMQPError, ValueError) as error:
        raise Unreadable(f"a header cannot be encoded: {error!r}") from None
    if size > _MAX_FOREIGN_HEADER_BYTES:
        raise Unreadable(f"its headers are over {_MAX_FOREIGN_HEADER_BYTES:,} bytes")
    return headers


def _kept_properties(properties: BasicProperties) -> dict[str, str] | None:
    if not any(values := _kept_properties_of(properties)):
        return None
    return {name: _text(value) for name, value in zip(_KEPT_PROPERTIES, values, strict=True) if value}


@lru_cache(maxsize=1024)
def _is_steering(name: str | bytes) -> bool:
    return isinstance(name, str) and steers_delivery(name)


def _text(value: str | bytes | None) -> str:
    # Dropping what is not UTF-8 keeps it within the 255 bytes that it came in.
    return value.decode(errors="ignore") if isinstance(value, bytes) else value or ""


def _label(headers: dict[Any, Any], name: str) -> str | None:
    value = headers.get(name)
    if value is None or (isinstance(value, str) and len(value) <= MAX_ERROR_BYTES):
        return value
    raise Unreadable(f"its {name} header is not a short text")


def _optional_number(headers: dict[Any, Any], name: str, allowed: range) -> int | None:
    value = headers.get(name)
    if value is None or (isinstance(value, int) and allowed.start <= value < allowed.stop):
        return value
    raise Unreadable(f"its {name} header is not an integer in range")


def _number(headers: dict[Any, Any], name: str, default: int, limit: int) -> int:
    value = headers.get(name, default)
    if isinstance(value, int) and 0 <= value < limit:
        return value
    raise Unreadable(f"its {name} header is not an integer in range")
