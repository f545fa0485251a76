"""The way from the exchange that `x-delay` publishers use to the queue that bridges read."""

import re

from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import InvalidArgument
from mqdelay.backends.rabbitmq.bridge.broker_clock import clock_resources
from mqdelay.backends.rabbitmq.topology.controls import lead_queue
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder, name_after
from mqdelay.backends.rabbitmq.topology.key_patterns import digest
from mqdelay.backends.rabbitmq.topology.pass_through import TO_BRIDGE
from mqdelay.backends.rabbitmq.topology.resources import (
    Binding,
    Exchange,
    ResourceSet,
    SourceExchange,
    Topology,
    forwarding_queue,
)


class BridgeTopology:
    """Messages pass a queue with no wait, which stamps them with the time and takes off any expiration."""

    def __init__(self, topology: Topology, source: str, outlet: Forwarder) -> None:
        if source in ("", outlet.exchange) or source.startswith(topology.name("")):
            raise InvalidArgument(
                "--from must name an exchange of its own: not the default one, --to, or one of mqdelay's"
            )
        suffix = name_after(source)
        self.source, self.outlet = source, outlet
        self.topic = topic_of(source)
        """The topic that its keys belong to."""
        self.inbox = Inbox("mqdelay-bridge", self.topic)
        self.back = f"{TO_BRIDGE}{suffix}"
        """The `mqdelay-to` value of a message with a key, which comes back when it is due."""
        self.queue, self.stamper = topology.name(f"bridge.{suffix}"), topology.name(self.back)

        queue = forwarding_queue(self.queue, topology.unreadable)
        stamper = forwarding_queue(self.stamper, self.queue, {"x-message-ttl": 0})
        gate = Exchange(topology.name(f"in.{suffix}"), "headers", {"alternate-exchange": self.stamper})
        inner = (
            Exchange(self.queue, "fanout"),
            queue,
            Binding(self.queue, queue),
            Exchange(self.stamper, "fanout"),
            stamper,
            Binding(self.stamper, stamper),
            topology.from_due(stamper),
            gate,
            # On RabbitMQ 3.10 one malformed x-death would stop the stamper for good, so those go round it.
            Binding(gate.name, queue, arguments={"x-match": "all-with-x", "x-death": None}),
        )
        self.entrance = ResourceSet(
            f"{gate.name} from its source", (SourceExchange(source, "fanout"), Binding(source, gate, "#"))
        )
        # The entrance opens last, once there is somewhere for its messages to go.
        self.resource_sets = (
            topology.core,
            outlet.resources(topology),
            lead_queue(topology, self.inbox),
            ResourceSet(self.queue, inner),
            self.entrance,
        )
        self.clock = clock_resources(topology)


def topic_of(exchange: str) -> str:
    """An exchange's name may have characters that a topic's may not."""
    name = re.sub(r"[^A-Za-z0-9._-]", "_", exchange)
    return name if name == exchange else f"{name[:80]}-{digest(exchange)}"
