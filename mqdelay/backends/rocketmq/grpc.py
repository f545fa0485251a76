"""What gRPC adds to an HTTP/2 request and its response."""

import math
import struct
from collections.abc import Iterator
from urllib.parse import unquote

from mqdelay.backends.rocketmq.http2 import Headers, Response

_MESSAGE_START = struct.Struct(">?I")
_LONGEST_TIMEOUT_MS = 99_999_999
_NO_PERMISSION = ("7", "16", "HTTP 401", "HTTP 403")


class CallFailed(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(f"status {status}, {message!r}")
        self.message = message
        self.is_refusal = status in _NO_PERMISSION


def request_headers(authority: str, tls: bool, path: str, timeout: float) -> Headers:
    return (
        (":method", "POST"),
        (":scheme", "https" if tls else "http"),
        (":path", path),
        (":authority", authority),
        ("grpc-timeout", f"{min(math.ceil(timeout * 1000), _LONGEST_TIMEOUT_MS)}m"),
        ("te", "trailers"),
        ("content-type", "application/grpc"),
    )


def request_body(message: bytes) -> bytes:
    return _MESSAGE_START.pack(False, len(message)) + message


def messages_in(response: Response) -> Iterator[memoryview]:
    """Raises `CallFailed`, or `struct.error` if the body is cut short."""
    headers, body = response.headers, memoryview(response.body)
    if (status := headers.get("grpc-status")) != "0":
        raise CallFailed(status or f"HTTP {headers.get(':status')}", unquote(headers.get("grpc-message", "")))
    while body:
        end = _MESSAGE_START.size + _MESSAGE_START.unpack_from(body)[1]
        if end > len(body):
            raise struct.error("a message is cut short")
        yield body[_MESSAGE_START.size : end]
        body = body[end:]
