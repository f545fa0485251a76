"""The limits that hold on every backend, and the checks that enforce them."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import TypeAlias
from uuid import UUID

from mqdelay._model.errors import InvalidArgument

HeaderValue: TypeAlias = str | int | float | bool
Key: TypeAlias = str | int | UUID
"""A key is stored as text, so `7` and `"7"` are the same key, and `message.key` is `"7"`."""

DAY_MS = 86_400_000
MAX_DELAY_MS = 999 * DAY_MS
MAX_NAME_LENGTH = 100
MAX_NAMESPACE_LENGTH = 32
MAX_AHEAD_MS = 1000
MAX_BODY_BYTES = 1024 * 1024
MAX_HEADERS = 64
MAX_HEADER_BYTES = 8 * 1024
MAX_LABEL_BYTES = 255
MAX_ERROR_BYTES = 2000
WINDOW_BYTES = 2 * MAX_BODY_BYTES
"""How much may be on its way to a server at once. It crosses a 10 Mbit/s link well within a deadline."""

_NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_NAME_LENGTH}}}")
_NAMESPACE = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_NAMESPACE_LENGTH}}}")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_STEERING_HEADER = re.compile(
    r"(?is:mqdelay-.*|x-(delay|opt-delivery-time|death|(first|last)-death-.*|(delivery|acquired)-count))|B?CC"
)


def check_name(kind: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidArgument(
            f"{reprlib.repr(name)} is not a valid {kind} name: "
            f"use 1 to {MAX_NAME_LENGTH} ASCII letters, digits, '.', '_' and '-'"
        )
    return name


def check_namespace(name: str) -> str:
    if not _NAMESPACE.fullmatch(name):
        raise InvalidArgument(
            f"{reprlib.repr(name)} is not a valid namespace: "
            f"use 1 to {MAX_NAMESPACE_LENGTH} ASCII letters, digits, '_' and '-'"
        )
    return name


def check_label(kind: str, text: str) -> str:
    """Check an id, a key or a header's name."""
    if text is None:
        raise InvalidArgument(f"{kind} must be text, not None")
    if not isinstance(text, str):
        raise InvalidArgument(f"{kind} must be text, not {type(text).__name__}: wrap it in str()")
    if not 0 < _size(kind, text) <= MAX_LABEL_BYTES:
        raise InvalidArgument(f"{kind} must be 1 to {MAX_LABEL_BYTES} bytes long: {reprlib.repr(text)}")
    return text


def to_key(key: Key) -> str:
    """Check a key, and give the text that is stored for it."""
    if isinstance(key, UUID):
        return str(key)
    if isinstance(key, int) and not isinstance(key, bool):
        if key.bit_length() > 8 * MAX_LABEL_BYTES:  # Python refuses to write out a huge one.
            raise InvalidArgument(f"key must be 1 to {MAX_LABEL_BYTES} bytes long")
        key = str(int(key))  # A member of an enum would give its name.
    if not isinstance(key, str):
        kind = "None" if key is None else f"{type(key).__name__}: wrap it in str()"
        raise InvalidArgument(f"key must be text, an int or a UUID, not {kind}")
    return check_label("key", key)


def check_prefix(prefix: str) -> str:
    """Check the text that some keys start with."""
    if prefix == "":
        raise InvalidArgument("an empty prefix would match every key: give the text that the keys start with")
    return check_label("prefix", prefix)


def key_or_prefix(key: Key | None, prefix: str | None) -> tuple[str, bool]:
    """Check what a cancel names. Gives its text, and whether that is a prefix."""
    if prefix is None:
        if key is None:
            raise InvalidArgument("give key= or prefix=: key must be text, an int or a UUID, not None")
        return to_key(key), False
    if key is not None:
        raise InvalidArgument("give key= or prefix=, not both")
    return check_prefix(prefix), True


def check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise InvalidArgument(
            f"the body is {size:,} bytes and the limit is {MAX_BODY_BYTES:,}: "
            "store the data elsewhere and publish a reference to it"
        )


def steers_delivery(header: str) -> bool:
    """Whether a header belongs to mqdelay or the broker rather than to the user."""
    return _STEERING_HEADER.fullmatch(header) is not None


def check_headers(headers: Mapping[str, HeaderValue]) -> dict[str, HeaderValue]:
    if not isinstance(headers, Mapping):
        raise InvalidArgument(f"headers must be a dict, not {type(headers).__name__}")
    if len(headers) > MAX_HEADERS:
        raise InvalidArgument(f"{len(headers)} headers is over the limit of {MAX_HEADERS}: use the body")
    size = 0
    for name, value in headers.items():
        if steers_delivery(check_label("a header's name", name)):
            raise InvalidArgument(f"header {name!r} steers delivery: rename it, and use delay= or at=")
        size += len(name.encode()) + _header_value_size(name, value)
    if size > MAX_HEADER_BYTES:
        raise InvalidArgument(f"the headers are over the limit of {MAX_HEADER_BYTES:,} bytes: use the body")
    return dict(headers)


def fit_error(text: str) -> str:
    """Cut an error's text down to what every backend can store."""
    storable = _UNSTORABLE.sub("\ufffd", text[:MAX_ERROR_BYTES])
    return storable.encode()[:MAX_ERROR_BYTES].decode(errors="ignore")


def _header_value_size(name: str, value: HeaderValue) -> int:
    if isinstance(value, str):
        return _size(f"header {name!r}", value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return 8
    if isinstance(value, float) and math.isfinite(value):
        return 8
    raise InvalidArgument(
        f"header {name!r} must be text, a bool, a 64-bit integer or a finite float: wrap it in str()"
    )


def _size(kind: str, text: str) -> int:
    if len(text) > MAX_HEADER_BYTES:  # Over every limit already, so not worth a copy.
        return len(text)
    if _UNSTORABLE.search(text):
        raise InvalidArgument(f"{kind} holds a NUL or a lone surrogate, which servers cannot store")
    return len(text.encode())
