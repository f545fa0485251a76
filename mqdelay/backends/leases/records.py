"""An envelope as a store keeps it: a line of JSON, then the body."""

from typing import Any

from pydantic_core import from_json, to_json

from mqdelay.backends.seam import Envelope


def encode(envelope: Envelope) -> bytes:
    fields: dict[str, Any] = {"id": envelope.id, "due": envelope.due_ms, "type": envelope.content_type}
    if envelope.headers:
        fields["headers"] = envelope.headers
    if envelope.key is not None:
        fields["key"] = envelope.key
    if envelope.key_version is not None:
        fields["key_version"] = envelope.key_version
    if envelope.attempt != 1:
        fields["attempt"] = envelope.attempt
    if envelope.error is not None:
        fields["error"] = envelope.error
    return b"%b\n%b" % (to_json(fields), envelope.body)


def decode(topic: str, record: bytes) -> Envelope:
    """A record that cannot be read comes back as a dead letter, whole."""
    line, _, body = record.partition(b"\n")
    try:
        fields = from_json(line)
        return Envelope(
            fields["id"],
            topic,
            body,
            int(fields["due"]),
            fields["type"],
            fields.get("headers", {}),
            fields.get("key"),
            fields.get("key_version"),
            fields.get("attempt", 1),
            fields.get("error"),
        )
    except (ValueError, TypeError, KeyError):
        error = "the stored record was not written by mqdelay"
        return Envelope("unreadable", topic, record, 0, "application/octet-stream", {}, error=error)
