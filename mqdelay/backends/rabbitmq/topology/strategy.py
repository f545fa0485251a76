"""How a message waits: a pure function from a wait to an exchange, headers and declarations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import starmap
from typing import Any, Protocol

from pika.data import encode_short_string, encode_value

from mqdelay._contract.backend import Guarantees
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet


@dataclass(frozen=True)
class Route:
    exchange: str
    headers: Mapping[str, str | int]
    """Added to a message's own, which must not have these names."""
    needs: tuple[ResourceSet, ...]
    mandatory: bool = False
    wait_ms: int = 0

    @cached_property
    def encoded_headers(self) -> bytes:
        """The entries of an AMQP table, without its size."""
        return b"".join(starmap(_encode_header, self.headers.items()))


@lru_cache(maxsize=1024)
def _encode_header(name: str, value: str | int) -> bytes:
    """Odd delays seldom share a route, but they share its digits."""
    pieces: list[bytes] = []
    encode_short_string(pieces, name)
    encode_value(pieces, value)
    return b"".join(pieces)


class Strategy(Protocol):
    @property
    def guarantees(self) -> Guarantees:
        """Its `max_delay_ms` is the longest single wait."""

    @property
    def base(self) -> ResourceSet:
        """What every route needs."""

    def route(self, wait_ms: int) -> Route:
        """The way to the `due` exchange. The wait is positive, in range, and a multiple of the precision."""

    def resource_sets(self) -> Iterable[ResourceSet]:
        """All that any route could need."""

    def resources_named_in(self, headers: Mapping[str, Any]) -> Iterable[ResourceSet]:
        """What a message with these headers was sent through."""
