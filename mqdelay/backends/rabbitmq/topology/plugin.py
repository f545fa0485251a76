"""Waiting in the exchange of the delayed-message plugin."""

from collections.abc import Iterable, Mapping
from typing import Any

from mqdelay._contract.backend import Guarantees
from mqdelay.backends.rabbitmq.topology.resources import Binding, Exchange, ResourceSet, Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route

EXCHANGE_TYPE = "x-delayed-message"

_HINT = (
    "?delay=plugin needs the rabbitmq_delayed_message_exchange plugin, and the broker lacks it. "
    "From RabbitMQ 4.3, only CloudAMQP's fork of it runs. "
    "Remove the option to use TTL queues (?delay=ttl), which need no plugin"
)


class Plugin:
    # The plugin delivers a longer delay at once.
    guarantees = Guarantees(durable=False, precision_ms=1, max_delay_ms=2**32 - 1)

    def __init__(self, topology: Topology) -> None:
        # It has no alternate exchange, because that would get a copy of each message at once.
        self._exchange = Exchange(topology.name("plugin"), EXCHANGE_TYPE, {"x-delayed-type": "fanout"})
        self.base = ResourceSet(
            self._exchange.name, (self._exchange, Binding(self._exchange.name, topology.due)), _HINT
        )

    def route(self, wait_ms: int) -> Route:
        return Route(self._exchange.name, {"x-delay": wait_ms}, (self.base,))

    def resource_sets(self) -> Iterable[ResourceSet]:
        return [self.base]

    def resources_named_in(self, headers: Mapping[str, Any]) -> Iterable[ResourceSet]:
        return [self.base] if "x-delay" in headers else []
