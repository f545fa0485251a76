"""Sending a renamed group's pending retries to its new name.

A retry waits in a rung, addressed to its group, and cannot be taken out. So each side of a rename gets an
alias, a fanout exchange. `due` routes the old address to the old name's alias, whose alternate exchange is
the new name's alias, which is bound to the new queue. A second rename makes the chain one longer.

The link is an alternate exchange because it is only a name: unlike a binding, it survives when the next
alias is replaced, and an alias can never have two.
"""

from contextlib import suppress

from mqdelay._model.envelope import Inbox
from mqdelay.backends.rabbitmq.admin.discard import discard_queue, unbind
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.resources import (
    TO_HEADER,
    Binding,
    Exchange,
    Queue,
    Topology,
    on_header,
    to_dead,
    to_ready,
)
from mqdelay.backends.rabbitmq.transport.connection import PRECONDITION_FAILED, BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector


def _alias_name(topology: Topology, inbox: Inbox) -> str:
    return topology.name(f"alias.{inbox.group}:{inbox.topic}")


async def start_redirecting(connector: Connector, topology: Topology, old: Inbox, new: Inbox) -> None:
    """Both inboxes must be declared."""
    last = await _put_alias(connector, _alias_name(topology, new), topology.parked)
    await bind(connector, Binding(last.name, Queue(topology.name(to_ready(new)), {})))
    async with Probe(connector) as probe:  # In case the new name was once unsubscribed.
        await unbind(probe, Binding(last.name, discard_queue(topology)))
    first = await _put_alias(connector, _alias_name(topology, old), last.name)
    for binding in _redirections(topology, old, first):
        await bind(connector, binding)


async def stop_redirecting(probe: Probe, topology: Topology, inbox: Inbox) -> None:
    """For a name that is in use again, and so gets its own retries."""
    alias = Exchange(_alias_name(topology, inbox), "fanout")
    with suppress(BrokerRefusal):  # A user who may not unbind leaves this to `mqdelay setup`.
        for binding in _redirections(topology, inbox, alias):
            arguments = dict(binding.arguments)
            await probe.call("exchange_unbind", alias.name, binding.source, binding.routing_key, arguments)


async def discard_redirected(connector: Connector, topology: Topology, inbox: Inbox) -> None:
    """For a group that is removed: drop the retries of its former names too."""
    name = _alias_name(topology, inbox)
    async with Probe(connector) as probe:
        # One that leads to another alias carries the retries of another group.
        if await probe.has_exchange(name) and await _declare(probe, name, topology.parked):
            await bind(connector, Binding(name, discard_queue(topology)))


def _redirections(topology: Topology, inbox: Inbox, alias: Exchange) -> list[Binding]:
    return [on_header(topology.due.name, alias, TO_HEADER, to) for to in (to_ready(inbox), to_dead(inbox))]


async def _put_alias(connector: Connector, name: str, alternate: str) -> Exchange:
    """Replaces one that leads elsewhere. A rung holds on to what it cannot route in the meantime."""
    async with Probe(connector) as probe:
        while not await _declare(probe, name, alternate):
            await probe.call("exchange_delete", name)
    return Exchange(name, "fanout")


async def _declare(probe: Probe, name: str, alternate: str) -> bool:
    """False if it exists, and leads elsewhere."""
    arguments = {"alternate-exchange": alternate}
    try:
        await probe.call("exchange_declare", name, "fanout", durable=True, arguments=arguments)
    except BrokerRefusal as refusal:
        if refusal.code != PRECONDITION_FAILED:
            raise
        return False
    return True


async def bind(connector: Connector, binding: Binding) -> None:
    async with Probe(connector) as probe:
        method = "queue_bind" if isinstance(binding.destination, Queue) else "exchange_bind"
        await probe.call(
            method, binding.destination.name, binding.source, binding.routing_key, dict(binding.arguments)
        )
