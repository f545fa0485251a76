"""Dropping what is still on its way to a destination that is gone for good.

A message cannot be taken out of a rung. With nowhere to go it would be parked, and swept round for ever.
"""

from collections.abc import Iterable
from contextlib import suppress

from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.resources import (
    TO_HEADER,
    Binding,
    Queue,
    ResourceSet,
    Topology,
    on_header,
)
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector


def discard_queue(topology: Topology) -> Queue:
    # A classic queue would stall the rungs that feed it whenever its one node was down.
    return Queue(topology.name("discard"), {"x-queue-type": "quorum", "x-message-ttl": 0})


async def start_discarding(connector: Connector, topology: Topology, destinations: Iterable[str]) -> None:
    """`destinations` are `mqdelay-to` values."""
    queue = discard_queue(topology)
    resources = ResourceSet(queue.name, (queue, *(_binding(topology, to) for to in destinations)))
    await connector.retry(lambda: connector.declare([topology.core, resources], again=True))


async def stop_discarding(probe: Probe, topology: Topology, destinations: Iterable[str]) -> None:
    with suppress(BrokerRefusal):  # A user who may not unbind leaves this to `mqdelay setup`.
        for to in destinations:
            await unbind(probe, _binding(topology, to))


async def unbind(probe: Probe, binding: Binding) -> None:
    """The broker accepts this even if there is no such binding, or no such queue."""
    queue, arguments = binding.destination.name, dict(binding.arguments)
    await probe.call("queue_unbind", queue, binding.source, binding.routing_key, arguments)


def _binding(topology: Topology, to: str) -> Binding:
    return on_header(topology.due.name, discard_queue(topology), TO_HEADER, to)
