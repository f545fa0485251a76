"""The way to a user's own exchange.

A rung stalls for everyone once 32 of its messages cannot be delivered, so no rung dead-letters to a
user's exchange. A forwarder, a queue with no wait, stands between them and stalls alone.
A bridge's *outlet* is a forwarder whose messages wait for a process to deliver them, so it does not stall.
"""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from mqdelay._model.errors import InvalidArgument
from mqdelay.backends.rabbitmq.topology.key_patterns import pattern_of
from mqdelay.backends.rabbitmq.topology.resources import (
    Binding,
    Declaration,
    Exchange,
    Queue,
    ResourceSet,
    Topology,
    UsersExchange,
    forwarding_queue,
    on_header,
)

KEEP_HEADER = "mqdelay-keep"
"""Lets an exchange of ours catch our unroutable messages, and leave the user's own unroutable."""

# What a queue name's 255 bytes leave beside the longest namespace and pattern.
_MAX_EXCHANGE_NAME_BYTES = 100
_KEEP, _DROP, _OUTLET = "out", "drop", "outlet"
# Version 1's name for `drop`. Its route lost every message while the user's exchange was missing.
_FORMER_DROP = "out-or-drop"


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
    pattern: str | None = None
    """The kind of routing key that it carries. None for the shared one, which carries the rest."""
    drop_unroutable: bool = False
    bridged: bool = False
    """Whether it is the exchange's outlet."""

    @classmethod
    def shared(cls, exchange: str, unroutable: str) -> "Forwarder":
        """The shared one, from a user's arguments."""
        if unroutable not in ("keep", "drop"):
            raise InvalidArgument(f"unroutable takes keep or drop, not {unroutable!r}")
        if unroutable == "drop" and not exchange:
            raise InvalidArgument("unroutable=drop needs a named exchange: the default one cannot be bound")
        name_after(exchange)
        return cls(exchange, None, unroutable == "drop")

    @classmethod
    def parse(cls, to: str) -> "Forwarder | None":
        kind, _, rest = to.partition(".")
        exchange, _, pattern = rest.partition(":")
        if kind not in (_KEEP, _DROP, _OUTLET):
            return None
        return cls(unquote(exchange), pattern or None, kind == _DROP, kind == _OUTLET)

    @classmethod
    def for_parked(cls, to: str) -> "Forwarder | None":
        """The one for a parked message with this `mqdelay-to`, which an earlier release may have set."""
        kind, _, rest = to.partition(".")
        return cls.parse(f"{_DROP}.{rest.partition(':')[0]}" if kind == _FORMER_DROP else to)

    @property
    def to(self) -> str:
        """Its `mqdelay-to` value."""
        kind = _OUTLET if self.bridged else _DROP if self.drop_unroutable else _KEEP
        target = f"{kind}.{name_after(self.exchange)}"
        return target if self.pattern is None else f"{target}:{self.pattern}"

    def onward(self, topology: Topology) -> str:
        """The exchange that it dead-letters to."""
        return topology.name(replace(self, pattern=None).to) if self.drop_unroutable else self.exchange

    def target(self) -> ResourceSet:
        """Checks that the user's exchange exists."""
        return ResourceSet(
            f"exchange {self.exchange!r}", (UsersExchange(self.exchange),) if self.exchange else ()
        )

    def resources(self, topology: Topology) -> ResourceSet:
        name, onward = topology.name(self.to), self.onward(topology)
        declarations: list[Declaration] = list(self.target().declarations)
        if self.drop_unroutable:
            # With a queue that accepts everything and keeps nothing, every message counts as routed.
            tee = Exchange(onward, "fanout")
            sink = Queue(topology.name("sink"), {"x-queue-type": "classic", "x-max-length": 0})
            # Deleting the user's exchange takes this one's only binding away, and then messages are parked.
            guard_name = topology.name(f"guard.{name_after(self.exchange)}")
            guard = Exchange(guard_name, "fanout", {"alternate-exchange": topology.parked})
            declarations += [guard, Binding(guard.name, Exchange(self.exchange, ""))]
            declarations += [tee, Binding(tee.name, guard), sink, Binding(tee.name, sink)]
        queue = forwarding_queue(name, onward, None if self.bridged else {"x-message-ttl": 0})
        return ResourceSet(name, (*declarations, queue, topology.from_due(queue)))

    def setup_resources(self, topology: Topology, keys: Iterable[str]) -> list[ResourceSet]:
        """All that a user who may not configure needs, to keep keys like these apart."""
        patterns = dict.fromkeys([None, *map(pattern_of, keys)])
        resource_sets = [replace(self, pattern=pattern).resources(topology) for pattern in patterns]
        return (
            resource_sets
            if self.drop_unroutable
            else [*resource_sets, kept_resources(topology, self.exchange)]
        )


def kept_queue(topology: Topology, exchange: str) -> Queue:
    return forwarding_queue(topology.name(f"kept.{name_after(exchange)}"), topology.unreadable)


def kept_resources(topology: Topology, exchange: str) -> ResourceSet:
    """Where unroutable messages are set aside. It can serve as an alternate exchange for the user's too."""
    queue = kept_queue(topology, exchange)
    catcher = Exchange(queue.name, "headers")
    return ResourceSet(queue.name, (catcher, queue, on_header(catcher.name, queue, KEEP_HEADER, "yes")))
