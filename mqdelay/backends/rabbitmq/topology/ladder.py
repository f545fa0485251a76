"""The ladder: a wait is written in human units, and each non-zero digit is a queue with that TTL.

All the messages in a queue have the same TTL, so none waits behind a longer delay.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mqdelay._contract.backend import Guarantees
from mqdelay._model.durations import format_ms, to_ms
from mqdelay.backends.rabbitmq.topology.resources import (
    Declaration,
    ResourceSet,
    Topology,
    forwarding_queue,
    on_header,
)
from mqdelay.backends.rabbitmq.topology.strategy import Route


class Level(NamedTuple):
    name: str
    unit_ms: int
    base: int
    header: str


_UNITS = ("10ms", "100ms", "1s", "10s", "1m", "10m", "1h", "6h", "1d", "10d", "100d")
_BASES = (10, 10, 10, 6, 10, 6, 6, 4, 10, 10, 10)
LEVELS = tuple(
    Level(name, to_ms(name), base, f"mqdelay-{name}") for name, base in zip(_UNITS, _BASES, strict=True)
)

LONG_WAIT_MS = 50_000
"""From here on, fewer rungs count for more than a few milliseconds."""


def is_slight_hold_up(held_ms: int, left_ms: int) -> bool:
    """Whether a wait is better left whole than shortened. A round 30m is one hop, and 29m59.95s is six."""
    return left_ms >= LONG_WAIT_MS and held_ms <= left_ms / 100


class Ladder:
    guarantees = Guarantees(durable=True, precision_ms=LEVELS[0].unit_ms)

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._exchanges = [topology.headers_exchange(f"level.{level.name}") for level in LEVELS]
        self._onward = [*self._exchanges[1:], topology.due]
        self.base = self._levels()
        self._rungs = {
            (level.header, str(digit)): self._rung(index, digit)
            for index, level in enumerate(LEVELS)
            for digit in range(1, level.base)
        }

    def route(self, wait_ms: int) -> Route:
        entrance, headers, left = "", {}, wait_ms // LEVELS[0].unit_ms
        for level, exchange in zip(LEVELS, self._exchanges, strict=True):
            if not left:
                headers[level.header] = "end"
                break
            left, digit = divmod(left, level.base)
            if digit or entrance:
                headers[level.header] = str(digit or "skip")
                entrance = entrance or exchange.name
        return Route(entrance, headers, (self.base, *filter(None, map(self._rungs.get, headers.items()))))

    def resource_sets(self) -> Iterable[ResourceSet]:
        return [self.base, *self._rungs.values()]

    def resources_named_in(self, headers: Mapping[str, Any]) -> Iterable[ResourceSet]:
        steps = [(level.header, str(headers[level.header])) for level in LEVELS if level.header in headers]
        return [self.base, *(self._rungs[step] for step in steps if step in self._rungs)] if steps else []

    def _levels(self) -> ResourceSet:
        declarations: list[Declaration] = list(self._exchanges)
        for level, exchange, onward in zip(LEVELS, self._exchanges, self._onward, strict=True):
            declarations.append(on_header(exchange.name, onward, level.header, "skip"))
            declarations.append(on_header(exchange.name, self._topology.due, level.header, "end"))
        return ResourceSet(self._topology.name("level"), tuple(declarations))

    def _rung(self, index: int, digit: int) -> ResourceSet:
        level = LEVELS[index]
        ttl_ms = digit * level.unit_ms
        name = self._topology.name(f"wait.{format_ms(ttl_ms)}")
        queue = forwarding_queue(name, self._onward[index].name, {"x-message-ttl": ttl_ms})
        binding = on_header(self._exchanges[index].name, queue, level.header, str(digit))
        return ResourceSet(name, (queue, binding), parks=True)
