"""An envelope as a RocketMQ message: its body, and the rest as JSON in the property `mqdelay`."""

import os
import re
import zlib
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from mqdelay._model.clock import EPOCH_MS_RANGE
from mqdelay._model.envelope import Envelope
from mqdelay._model.limits import MAX_BODY_BYTES, HeaderValue, steers_delivery
from mqdelay.backends.rocketmq.protocol import COMPRESSED, DELAY_MESSAGE, from_time, to_time

_PROPERTY = "mqdelay"
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
_IN_BODY = "in-body"
_MAX_PROPERTY_BYTES = 15 * 1024
_CONTROLS_THAT_JSON_ALLOWS = re.compile("[\x7f-\x9f]")
_SEARCHABLE = re.compile("[!-~]+")


class _Metadata(BaseModel):
    model_config = ConfigDict(strict=True)

    id: str
    due_ms: int = Field(ge=EPOCH_MS_RANGE[0], le=EPOCH_MS_RANGE[-1])
    content_type: str = "application/json"
    headers: dict[str, HeaderValue] = {}
    key: str | None = None
    key_version: str | None = None
    attempt: int = Field(default=1, ge=1)
    error: str | None = None
    interruptions: int = Field(default=0, ge=0)
    first_due_ms: int | None = Field(default=None, ge=EPOCH_MS_RANGE[0], le=EPOCH_MS_RANGE[-1])
    expires_ms: int | None = Field(default=None, ge=0)
    late_since_ms: int | None = Field(default=None, ge=EPOCH_MS_RANGE[0], le=EPOCH_MS_RANGE[-1])
    group: str | None = None


_DEFAULTS = [(name, field.default) for name, field in _Metadata.model_fields.items() if name != "group"]


def encode(
    envelope: Envelope, group: str | None, topic: dict[str, str], now_ms: int, wait_ms: int
) -> dict[str, Any]:
    """A message for one group, or for all. `now_ms` is by the server's clock."""
    fields = {name: value for name, default in _DEFAULTS if (value := getattr(envelope, name)) != default}
    metadata = to_json(fields if group is None else fields | {"group": group}).decode()
    metadata = _CONTROLS_THAT_JSON_ALLOWS.sub(lambda found: f"\\u{ord(found[0]):04x}", metadata)
    body = envelope.body
    # RocketMQ refuses an empty body, and headers that escaping has made too long for a property.
    if not body or len(metadata.encode()) > _MAX_PROPERTY_BYTES:
        metadata, body = _IN_BODY, metadata.encode() + b"\n" + body
    return {
        "topic": topic,
        "properties": [{"name": _PROPERTY, "value": metadata}],
        "body": body,
        "system": {
            "message_id": os.urandom(16).hex().upper(),
            "keys": [envelope.id] if _SEARCHABLE.fullmatch(envelope.id) else [],
            "type": DELAY_MESSAGE,
            "born": to_time(now_ms),
            # A DELAY topic wants a time even for "now", and only a past one skips the timer's next tick.
            "deliver_at": to_time(now_ms + wait_ms if wait_ms else 0),
        },
    }


def decode(message: Any, topic: str, now_ms: int) -> tuple[Envelope, str | None]:
    """The envelope, and the one group that it is for, if any. Another producer's message is due now."""
    text = next((pair.value for pair in message.properties if pair.name == _PROPERTY), "")
    body = whole = message.body
    if message.system.body_encoding == COMPRESSED:
        try:
            body = whole = _decompress(body)
        except ValueError as error:
            reason = f"its body is left compressed, since {error}"
            return replace(_foreign(message, topic, body, now_ms), due_ms=now_ms, error=reason), None
    if text == _IN_BODY:
        text, _, body = body.partition(b"\n")
    try:
        fields = dict(_Metadata.model_validate_json(text))
    except ValidationError:
        return _foreign(message, topic, whole, now_ms), None
    group = fields.pop("group")
    return Envelope(topic=topic, body=body, **fields), group


def _foreign(message: Any, topic: str, body: bytes, now_ms: int) -> Envelope:
    due_ms = min(now_ms, max(from_time(message.system.deliver_at), from_time(message.system.stored)))
    headers = {
        pair.name: pair.value
        for pair in message.properties
        if pair.name != _PROPERTY and not steers_delivery(pair.name)
    }
    return Envelope(message.system.message_id, topic, body, due_ms, "application/json", headers)


def _decompress(body: bytes) -> bytes:
    stream = zlib.decompressobj(_ZLIB_OR_GZIP)
    try:
        data = stream.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        raise ValueError("it is neither zlib nor gzip: have its producer use one of them") from None
    if len(data) > MAX_BODY_BYTES:
        raise ValueError(f"it expands to over the limit of {MAX_BODY_BYTES:,} bytes")
    if not stream.eof or stream.unused_data:
        raise ValueError("it is cut short, or has other data after its end")
    return data
