"""How a message waits: a pure function from a wait to an exchange, headers and declarations."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from mqdelay.backends.rabbitmq.topology import Part
from mqdelay.backends.seam import Guarantees


@dataclass(frozen=True, slots=True)
class Route:
    exchange: str
    headers: Mapping[str, str | int]
    needs: tuple[Part, ...]
    mandatory: bool = False


class Strategy(Protocol):
    @property
    def guarantees(self) -> Guarantees:
        """Its `max_delay_ms` is the longest single wait."""

    @property
    def base(self) -> Part:
        """What every route needs."""

    def route(self, wait_ms: int) -> Route:
        """The way to the `due` exchange. The wait is positive, in range, and a multiple of the precision."""

    def parts(self) -> Iterable[Part]:
        """All that any route could need."""

    def parts_named_in(self, headers: Mapping[str, Any]) -> Iterable[Part]:
        """What a message with these headers was sent through."""
