"""The script that exports the plugin's messages, and the file that it writes."""

import io
import json
from base64 import b64decode
from collections.abc import Iterator
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import unquote_plus, unquote_to_bytes

from pika import BasicProperties

from mqdelay._model.clock import EPOCH_MS_RANGE
from mqdelay._model.errors import InvalidArgument

_VERSION = 1
_MAX_ROUTING_KEY_BYTES = 255


class Heading(NamedTuple):
    """The first line of an export."""

    vhost: str
    exchange: str
    messages: int
    left: int
    """How many messages the plugin kept, to deliver them itself."""


class Exported(NamedTuple):
    line: int
    id: str
    """The same in every export of this message."""
    due_ms: int
    """By the broker's clock."""
    routing_keys: list[str]
    """Its own, and then those of `CC` and `BCC`."""
    properties: BasicProperties
    body: bytes


class BadLine(NamedTuple):
    line: int
    reason: str


def export_script(exchange: str | None, vhost: str | None, leave_ms: int, undo: bool) -> str:
    def erlang(name: str | None) -> str:
        # As numbers, so that no name can be read as code.
        return "any" if name is None else f"<<{','.join(map(str, name.encode()))}>>"

    return (
        f"From = {erlang(exchange)}, VHost = {erlang(vhost)},\n"
        f"LeaveMs = {leave_ms}, Undo = {str(undo).lower()},\n"
    ) + files(__package__).joinpath("export.erl").read_text("ascii")


def read_export(file: io.BufferedReader) -> Iterator[Heading | Exported | BadLine]:
    # PowerShell's `>` writes UTF-16.
    lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors="replace")
    for number, line in enumerate(lines, 1):
        # `rabbitmqctl eval` ends with "ok". A byte order mark stays inside files that were joined.
        if (text := line.strip().lstrip("\ufeff")) not in ("", "ok"):
            try:
                yield _read_line(number, json.loads(text))
            except json.JSONDecodeError as error:
                yield BadLine(number, f"it is not whole JSON ({error.msg}): {text[:60]!r}")
            except (_Malformed, RecursionError) as error:
                yield BadLine(number, str(error))


class _Malformed(Exception):
    pass


def _read_line(number: int, fields: object) -> Heading | Exported:
    if not isinstance(fields, dict):
        raise _Malformed("it is not a JSON object")
    if "mqdelay_export" in fields:
        if fields["mqdelay_export"] != _VERSION:
            raise InvalidArgument("another release of mqdelay wrote this file: export again with this one")
        vhost, exchange = (unquote_plus(_field(fields, name, str)) for name in ("vhost", "exchange"))
        return Heading(vhost, exchange, _field(fields, "messages", int), _field(fields, "left", int))
    if (due_ms := _field(fields, "due_ms", int)) not in EPOCH_MS_RANGE:
        raise _Malformed("its 'due_ms' is not a time")
    keys, body = _routing_keys(fields), _bytes(fields, "body")
    return Exported(number, _field(fields, "id", str), due_ms, keys, _properties(fields), body)


def _field(fields: dict[str, Any], name: str, kind: type) -> Any:
    if type(fields.get(name)) is not kind:
        raise _Malformed(f"its {name!r} is missing, or is not of type {kind.__name__}")
    return fields[name]


def _bytes(fields: dict[str, Any], name: str) -> bytes:
    try:
        return b64decode(_field(fields, name, str), validate=True)
    except ValueError:
        raise _Malformed(f"its {name!r} is not base64") from None


def _routing_keys(fields: dict[str, Any]) -> list[str]:
    try:
        keys = [unquote_to_bytes(key.replace("+", " ")) for key in _field(fields, "routing_keys", list)]
        if keys and len(keys[0]) <= _MAX_ROUTING_KEY_BYTES:
            return [key.decode() for key in keys]
    except (AttributeError, ValueError):
        pass
    raise _Malformed("its 'routing_keys' are not routing keys in UTF-8")


def _properties(fields: dict[str, Any]) -> BasicProperties:
    encoded = _bytes(fields, "properties")
    try:
        return BasicProperties().decode(encoded)
    except Exception as error:  # pika lets through whatever `struct` or a table's value raises.
        raise _Malformed(f"its 'properties' are not AMQP properties: {error!r}") from None
