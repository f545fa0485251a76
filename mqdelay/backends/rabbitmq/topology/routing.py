"""From a wait and a destination to a route. Pure, and shared by everything that publishes or declares."""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from mqdelay.backends.rabbitmq.topology.forwarder import KEEP_HEADER, Forwarder
from mqdelay.backends.rabbitmq.topology.ladder import LONG_WAIT_MS, Ladder
from mqdelay.backends.rabbitmq.topology.plugin import Plugin
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, ResourceSet, Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route, Strategy

STRATEGIES: Mapping[str, Callable[[Topology], Strategy]] = {"ttl": Ladder, "plugin": Plugin}

_TRIP_MS = 10


class Router:
    def __init__(self, namespace: str, strategy: str = "ttl") -> None:
        self.topology = Topology(namespace)
        self.strategy = STRATEGIES[strategy](self.topology)
        self.base = (self.topology.core, self.strategy.base)
        self._step_ms = self.strategy.guarantees.precision_ms
        self._longest_ms = self.strategy.guarantees.max_delay_ms
        self._ladder = None if strategy == "ttl" else Router(namespace)
        self._route = lru_cache(maxsize=2048)(self._work_out)

    def route(self, to: str, wait_ms: int) -> Route:
        """`to` is a `mqdelay-to` value. A wait is rounded up, and cut to the strategy's longest."""
        if wait_ms > self._longest_ms and self._ladder and Forwarder.parse(to):
            # It was sent through the ladder and parked, and no worker is there to wait for the rest.
            return self._ladder.route(to, wait_ms)
        return self._route(to, min(wait_ms + -wait_ms % self._step_ms, self._longest_ms))

    def route_ahead(self, step_ms: int, to: str, wait_ms: int) -> Route:
        """For a worker that waits out the rest: the wait, less the time for the trip, is rounded down."""
        ahead = self.route(to, max(0, wait_ms - _TRIP_MS) // step_ms * step_ms)
        if wait_ms >= LONG_WAIT_MS and len((whole := self.route(to, wait_ms)).needs) < len(ahead.needs):
            return whole  # 30m is one rung, and 29m59.9s is five.
        return ahead

    def all_resources(self) -> list[ResourceSet]:
        """All that any wait could need."""
        return [self.topology.core, *self.strategy.resource_sets()]

    def resources_named_in(self, headers: Mapping[str, Any]) -> Iterable[ResourceSet]:
        """What a message with these headers needed on its way."""
        onward = self._forwarder_resources(str(headers.get(TO_HEADER)))
        return [self.topology.core, *onward, *self.strategy.resources_named_in(headers)]

    def _work_out(self, to: str, wait_ms: int) -> Route:
        way = self.strategy.route(wait_ms) if wait_ms else Route(self.topology.due.name, {}, ())
        needs = (self.topology.core, *self._forwarder_resources(to), *way.needs)
        headers = {**way.headers, TO_HEADER: to}
        if (forwarder := Forwarder.parse(to)) and not forwarder.drop_unroutable:
            headers[KEEP_HEADER] = "yes"
        return Route(way.exchange, headers, needs, wait_ms=wait_ms)

    def _forwarder_resources(self, to: str) -> list[ResourceSet]:
        # Never a group's queue: publishing must not bring back a group that was removed.
        forwarder = Forwarder.parse(to)
        return [forwarder.resources(self.topology)] if forwarder else []
