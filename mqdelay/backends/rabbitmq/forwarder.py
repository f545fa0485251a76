"""The way to a user's own exchange.

A rung stalls for everyone once 32 of its messages cannot be delivered, so no rung dead-letters to a
user's exchange. A forwarder, a queue with no wait, stands between them and stalls alone.
"""

import reprlib
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from mqdelay._errors import InvalidArgument
from mqdelay.backends.rabbitmq.topology import (
    Binding,
    Declaration,
    Exchange,
    Part,
    Queue,
    Topology,
    UsersExchange,
    forwarding_queue,
)

# What a queue name's 255 bytes leave beside the longest namespace and topic.
_MAX_EXCHANGE_NAME_BYTES = 100
_KEEP, _DROP = "out", "out-or-drop"


def name_after(exchange: str) -> str:
    """A user's exchange, as part of a name of ours."""
    quoted = quote(exchange, safe="", errors="replace")
    if len(quoted) > _MAX_EXCHANGE_NAME_BYTES:
        raise InvalidArgument(
            f"exchange {reprlib.repr(exchange)} has too long a name: the limit is "
            f"{_MAX_EXCHANGE_NAME_BYTES} characters once it is percent-encoded"
        )
    return quoted


@dataclass(frozen=True, slots=True)
class Forwarder:
    exchange: str
    topic: str | None = None
    """None for one that carries every routing key."""
    drop_unroutable: bool = False

    @classmethod
    def shared(cls, exchange: str, unroutable: str) -> "Forwarder":
        """The one for every routing key, from a user's arguments."""
        if unroutable not in ("keep", "drop"):
            raise InvalidArgument(f"unroutable takes keep or drop, not {unroutable!r}")
        if unroutable == "drop" and not exchange:
            raise InvalidArgument("unroutable=drop needs a named exchange: the default one cannot be bound")
        name_after(exchange)
        return cls(exchange, None, unroutable == "drop")

    @classmethod
    def parse(cls, to: str) -> "Forwarder | None":
        kind, _, rest = to.partition(".")
        exchange, _, topic = rest.partition(":")
        return cls(unquote(exchange), topic or None, kind == _DROP) if kind in (_KEEP, _DROP) else None

    @property
    def to(self) -> str:
        """Its `mqdelay-to` value."""
        target = f"{_DROP if self.drop_unroutable else _KEEP}.{name_after(self.exchange)}"
        return target if self.topic is None else f"{target}:{self.topic}"

    def onward(self, topology: Topology) -> str:
        """The exchange that it dead-letters to."""
        return topology.name(replace(self, topic=None).to) if self.drop_unroutable else self.exchange

    def part(self, topology: Topology) -> Part:
        name, onward = topology.name(self.to), self.onward(topology)
        declarations: list[Declaration] = [UsersExchange(self.exchange)] if self.exchange else []
        if self.drop_unroutable:
            # With a queue that accepts everything and keeps nothing, every message counts as routed.
            tee = Exchange(onward, "fanout")
            sink = Queue(topology.name("sink"), {"x-queue-type": "classic", "x-max-length": 0})
            users = Exchange(self.exchange, "")
            declarations += [tee, Binding(tee.name, users), sink, Binding(tee.name, sink)]
        queue = forwarding_queue(name, onward, {"x-message-ttl": 0})
        return Part(name, (*declarations, queue, topology.from_due(queue)))
