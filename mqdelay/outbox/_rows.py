"""What a row of the outbox says. Any program may insert one, so the relay checks each."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from mqdelay._client.capture import Cancel, Change, Reschedule
from mqdelay._model.clock import EPOCH_MS_RANGE
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import (
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    check_body_size,
    check_headers,
    check_label,
    check_name,
)

# From 1973 on. A smaller number is a delay, or a time in seconds, and its message would run at once.
_DUE_MS_RANGE = range(10**11, EPOCH_MS_RANGE.stop)
JSON = "application/json"


class Row(NamedTuple):
    """The columns that a writer fills."""

    operation: str
    """`publish`, `keep` (a publish with `replace=False`), `reschedule`, `cancel` or `cancel-prefix`."""
    topic: str
    message_key: str | None
    written_ms: int
    due_ms: int | None = None
    id: str | None = None
    first_due_ms: int | None = None
    expires_ms: int | None = None
    content_type: str | None = None
    headers: str | None = None
    body: bytes | None = None

    @classmethod
    def of(cls, change: Change, now_ms: int) -> Self:
        if isinstance(change, Cancel):
            return cls("cancel-prefix" if change.is_prefix else "cancel", change.topic, change.key, now_ms)
        if isinstance(change, Reschedule):
            return cls("reschedule", change.topic, change.key, now_ms, change.due_ms)
        return cls(
            *("publish" if change.replace else "keep", change.topic, change.key, now_ms, change.due_ms),
            *(change.id, change.first_due_ms, change.expires_ms, change.content_type),
            *(json.dumps(change.headers) if change.headers else None, change.body),
        )

    @classmethod
    def read(cls, ordinal: int, values: Sequence[Any]) -> Self:
        """Fills in what a plain INSERT may leave out. It never raises: see `fault`."""
        row = cls._make((*map(as_text, values[:-1]), values[-1]))
        if row.is_message and row.id is None:  # It must be the same each time that the row is sent.
            row = row._replace(id=hashlib.sha256(repr((ordinal, row[:4])).encode()).hexdigest()[:32])
        if row.is_message and row.due_ms is None:
            row = row._replace(due_ms=row.written_ms)
        return row

    def __str__(self) -> str:
        what = (
            f"message {self.id!r}" if self.is_message else f"{self.operation!r} of key {self.message_key!r}"
        )
        return f"{what} on {self.topic!r}"

    @property
    def is_message(self) -> bool:
        return self.operation in ("publish", "keep")

    def fault(self, body_size: int | None) -> str | None:
        """Why no backend could take it. The size is given, so that a row can be checked without its body."""
        try:
            self._check(body_size)
        except InvalidArgument as error:
            return str(error)
        return None

    def envelope(self) -> Envelope:
        assert self.id is not None and self.due_ms is not None and self.body is not None
        return Envelope(
            *(self.id, self.topic, self.body, self.due_ms, self.content_type or JSON),
            *(self._read_headers(), self.message_key),
            first_due_ms=self.first_due_ms,
            expires_ms=self.expires_ms,
            replace=self.operation == "publish",
        )

    def _check(self, body_size: int | None) -> None:
        if not self.is_message and self.operation not in ("reschedule", "cancel", "cancel-prefix"):
            raise InvalidArgument("operation must be publish, keep, reschedule, cancel or cancel-prefix")
        check_name("topic", self.topic)
        if self.message_key is not None or self.operation != "publish":
            check_label("message_key", self.message_key)  # type: ignore[arg-type]
        if self.operation in ("cancel", "cancel-prefix"):
            return
        _check_time("due_ms", self.due_ms, _DUE_MS_RANGE)
        _check_time("written_ms", self.written_ms, EPOCH_MS_RANGE)
        if self.is_message:
            self._check_message(body_size)

    def _check_message(self, body_size: int | None) -> None:
        if body_size is None:
            raise InvalidArgument("a message needs a body")
        check_body_size(body_size)
        check_label("id", self.id or "")
        check_label("content_type", self.content_type or JSON)
        if self.first_due_ms is not None:
            _check_time("first_due_ms", self.first_due_ms, EPOCH_MS_RANGE)
        if self.expires_ms is not None and not (isinstance(self.expires_ms, int) and self.expires_ms > 0):
            raise InvalidArgument("expires_ms must be a whole number above 0")
        if headers := self._read_headers():
            # Hooks may add as much again as the publisher gave, and a number is longer as text.
            size = sum(len(f"{name}{value}".encode(errors="replace")) for name, value in headers.items())
            if len(headers) > 2 * MAX_HEADERS or size > 3 * MAX_HEADER_BYTES:
                check_headers(headers)
            for name, value in headers.items():
                check_headers({name: value})

    def _read_headers(self) -> dict[str, Any]:
        try:
            headers = json.loads(self.headers) if self.headers else {}
        except (ValueError, RecursionError):
            headers = None
        if not isinstance(headers, dict):
            raise InvalidArgument("headers must be a JSON object")
        return headers


def as_text(value: Any) -> Any:
    """Bytes that are not UTF-8 become lone surrogates, which every check of text refuses."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _check_time(column: str, value: object, allowed: range) -> None:
    if not isinstance(value, int) or value not in allowed:
        raise InvalidArgument(f"{column} must be a time in milliseconds since 1970, not {value!r}")
