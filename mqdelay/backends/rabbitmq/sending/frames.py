"""A publish as AMQP frames. pika encodes every part, and the parts that a route repeats are encoded once."""

import struct
from functools import lru_cache

from pika import BasicProperties, frame, spec
from pika.channel import Channel

from mqdelay.backends.rabbitmq.topology.strategy import Route

_FRAME_START = struct.Struct(">BHI")
_FRAME_END = bytes([spec.FRAME_END])
_CONTENT_START = struct.Struct(">HxxQ")
_TABLE_SIZE = struct.Struct(">I")
_FLAGS_BYTES = 2


def publish(
    channel: Channel, route: Route, routing_key: str, properties: BasicProperties, body: bytes
) -> None:
    """As `basic_publish`, with the route's headers added. If it raises, it has written nothing."""
    max_body_bytes = channel.connection._body_max_length
    channel._publish_marshaled(
        [encode(channel.channel_number, max_body_bytes, route, routing_key, properties, body)]
    )


def encode(
    channel_number: int,
    max_body_bytes: int,
    route: Route,
    routing_key: str,
    properties: BasicProperties,
    body: bytes,
) -> bytes:
    """`max_body_bytes` is the most that one frame may hold of the body."""
    header = _CONTENT_START.pack(properties.INDEX, len(body)) + _with_route_headers(properties, route)
    parts = [
        _method_frame(channel_number, route.exchange, routing_key, route.mandatory),
        _FRAME_START.pack(spec.FRAME_HEADER, channel_number, len(header)),
        header,
        _FRAME_END,
    ]
    for start in range(0, len(body), max_body_bytes):
        fragment = body[start : start + max_body_bytes]
        parts += (_FRAME_START.pack(spec.FRAME_BODY, channel_number, len(fragment)), fragment, _FRAME_END)
    return b"".join(parts)


@lru_cache(maxsize=4096)
def _method_frame(channel_number: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    method = spec.Basic.Publish(exchange=exchange, routing_key=routing_key, mandatory=mandatory)
    return frame.Method(channel_number, method).marshal()


def _with_route_headers(properties: BasicProperties, route: Route) -> bytes:
    if properties.headers is None:
        properties.headers = {}
    encoded, table = b"".join(properties.encode()), _FLAGS_BYTES
    # Only these two come before the table, each as a length byte and its text.
    for text in (properties.content_type, properties.content_encoding):
        if text is not None:
            table += 1 + encoded[table]
    size = _TABLE_SIZE.pack(_TABLE_SIZE.unpack_from(encoded, table)[0] + len(route.encoded_headers))
    return b"".join((encoded[:table], size, route.encoded_headers, encoded[table + _TABLE_SIZE.size :]))
