"""The way to a user's own exchange.

A rung stalls for everyone once 32 of its messages cannot be delivered, so no rung dead-letters to a
user's exchange. A forwarder, a queue with no wait, stands between them and stalls alone.
"""

from dataclasses import dataclass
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

_MAX_QUEUE_NAME_BYTES = 255
_KEEP, _DROP = "out", "out-or-drop"


@dataclass(frozen=True, slots=True)
class Forwarder:
    exchange: str
    topic: str | None = None
    """None for one that carries every routing key."""
    drop_unroutable: bool = False

    @classmethod
    def parse(cls, to: str) -> "Forwarder | None":
        kind, _, rest = to.partition(".")
        exchange, _, topic = rest.partition(":")
        return cls(unquote(exchange), topic or None, kind == _DROP) if kind in (_KEEP, _DROP) else None

    @property
    def to(self) -> str:
        """Its `mqdelay-to` value."""
        target = f"{_DROP if self.drop_unroutable else _KEEP}.{quote(self.exchange, safe='')}"
        return target if self.topic is None else f"{target}:{self.topic}"

    def part(self, topology: Topology) -> Part:
        name, onward = topology.name(self.to), self.exchange
        if len(name) > _MAX_QUEUE_NAME_BYTES:
            raise InvalidArgument(f"the name of exchange {self.exchange!r} is too long to name a queue after")
        declarations: list[Declaration] = [UsersExchange(self.exchange)] if self.exchange else []
        if self.drop_unroutable:
            if not self.exchange:
                raise InvalidArgument(
                    "unroutable=drop needs a named exchange: the default one cannot be bound"
                )
            # With a queue that accepts everything and keeps nothing, every message counts as routed.
            tee = Exchange(topology.name(Forwarder(self.exchange, None, True).to), "fanout")
            sink = Queue(topology.name("sink"), {"x-queue-type": "classic", "x-max-length": 0})
            users = Exchange(self.exchange, "")
            declarations += [tee, Binding(tee.name, users), sink, Binding(tee.name, sink)]
            onward = tee.name
        queue = forwarding_queue(name, onward, {"x-message-ttl": 0})
        return Part(name, (*declarations, queue, topology.from_due(queue)))
