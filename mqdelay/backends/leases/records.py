"""An envelope as a store keeps it: a line of JSON, then the body."""

from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema, to_json

from mqdelay._model.clock import EPOCH_MS_RANGE
from mqdelay._model.envelope import Envelope

_TEXT = core_schema.str_schema()
_TIME = core_schema.int_schema(ge=EPOCH_MS_RANGE[0], le=EPOCH_MS_RANGE[-1])
_FIELDS = SchemaValidator(
    core_schema.typed_dict_schema(
        {
            name: core_schema.typed_dict_field(schema, required=name in ("id", "due", "type"))
            for name, schema in {
                "id": _TEXT,
                "due": _TIME,
                "type": _TEXT,
                "headers": core_schema.dict_schema(),
                "key": _TEXT,
                "key_version": _TEXT,
                "attempt": core_schema.int_schema(ge=1),
                "error": _TEXT,
                "interruptions": core_schema.int_schema(ge=0),
                "first_due": _TIME,
                "late_since": _TIME,
                "expires": core_schema.int_schema(ge=0),
            }.items()
        }
    )
)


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
    if envelope.interruptions:
        fields["interruptions"] = envelope.interruptions
    if envelope.first_due_ms is not None:
        fields["first_due"] = envelope.first_due_ms
    if envelope.expires_ms is not None:
        fields["expires"] = envelope.expires_ms
    if envelope.late_since_ms is not None:
        fields["late_since"] = envelope.late_since_ms
    return b"%b\n%b" % (to_json(fields), envelope.body)


def decode(topic: str, record: bytes) -> Envelope:
    """A record that cannot be read comes back as a dead letter, whole."""
    line, _, body = record.partition(b"\n")
    try:
        fields = _FIELDS.validate_json(line)
        return Envelope(
            fields["id"],
            topic,
            body,
            fields["due"],
            fields["type"],
            fields.get("headers", {}),
            fields.get("key"),
            fields.get("key_version"),
            fields.get("attempt", 1),
            fields.get("error"),
            fields.get("interruptions", 0),
            None,
            fields.get("first_due"),
            fields.get("expires"),
            True,
            fields.get("late_since"),
        )
    except ValidationError:
        error = "the stored record was not written by mqdelay"
        return Envelope("unreadable", topic, record, 0, "application/octet-stream", {}, error=error)
