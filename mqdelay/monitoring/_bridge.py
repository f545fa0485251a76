"""A bridge's metrics."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mqdelay._contract.setup import Bridging


@dataclass(eq=False)
class _BridgeCollector(Collector):
    bridge: Bridging

    def collect(self) -> Iterator[Metric]:
        messages = CounterMetricFamily(
            "mqdelay_bridge_messages", "What this bridge has done.", labels=["event", "exchange"]
        )
        for event, exchange, count in self.bridge.counts():
            messages.add_metric([event, exchange], count)
        backlog = GaugeMetricFamily(
            "mqdelay_bridge_backlog", "Messages that wait for a bridge.", labels=["side", "exchange"]
        )
        for queue in self.bridge.backlogs:
            if queue.backlog is not None:
                backlog.add_metric([queue.side, queue.exchange], queue.backlog)
        yield from (messages, backlog)


def publish_metrics(bridge: Bridging) -> None:
    REGISTRY.register(_BridgeCollector(bridge))
