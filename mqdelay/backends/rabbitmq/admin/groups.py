"""Removing a group's queues, and moving what they hold to another group."""

import asyncio
import logging
from collections.abc import Collection, Iterator
from contextlib import aclosing
from functools import partial

from pika import BasicProperties

from mqdelay._contract.admin import Unreplayable
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.lanes import in_lanes
from mqdelay.backends.rabbitmq.admin.aliases import (
    bind,
    discard_redirected,
    start_redirecting,
    stop_redirecting,
)
from mqdelay.backends.rabbitmq.admin.dead_letters import to_letter, why_hidden
from mqdelay.backends.rabbitmq.admin.discard import start_discarding, stop_discarding, unbind
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.controls import lead_queue
from mqdelay.backends.rabbitmq.topology.resources import (
    TO_TOPICS,
    Binding,
    ResourceSet,
    Topology,
    to_dead,
    to_ready,
)
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.scan import scan_queue

_log = logging.getLogger("mqdelay")

_SETTLE_SECONDS = 0.25


async def reclaim_retries(connector: Connector, topology: Topology, inboxes: Collection[Inbox]) -> None:
    """Undo what removing or renaming a group left, so that its retries reach it and nobody else."""

    async def reclaim(probe: Probe, inbox: Inbox) -> None:
        await stop_discarding(probe, topology, _destinations(inbox))
        await stop_redirecting(probe, topology, inbox)

    async def lane(remaining: Iterator[Inbox]) -> None:
        async with Probe(connector) as probe:
            for inbox in remaining:
                await connector.retry(partial(reclaim, probe, inbox))

    await in_lanes(inboxes, lane)


async def remove_inbox(broker: Broker, inbox: Inbox) -> None:
    connector, topology = broker.inspecting, broker.router.topology
    await _count_idle(broker, inbox, to_ready(inbox))
    await start_discarding(connector, topology, _destinations(inbox))
    await discard_redirected(connector, topology, inbox)
    await _unbind(broker, inbox)
    await _delete(broker, inbox)


async def move_inbox(broker: Broker, old: Inbox, new: Inbox) -> None:
    """Each step adds the new route before it removes the old one, and can be repeated."""
    connector, topology = broker.inspecting, broker.router.topology
    await _count_idle(broker, old, to_ready(old))
    for to in _destinations(old):
        if reason := await why_hidden(broker.management, topology.name(to)):
            raise Unavailable(f"group {old.group!r} cannot be moved whole. {reason}")
    # The topic's binding comes last, since what falls due while both groups have one is run twice.
    declarations = list(topology.inbox(new).declarations)
    [subscription] = [
        d for d in declarations if isinstance(d, Binding) and d.source == topology.name(TO_TOPICS)
    ]
    declarations.remove(subscription)
    queues = ResourceSet(f"queues of {to_ready(new)}", tuple(declarations))
    await connector.retry(partial(connector.declare, [topology.core, queues], again=True))
    await reclaim_retries(connector, topology, [new])
    await start_redirecting(connector, topology, old, new)
    await bind(connector, subscription)
    await _unbind(broker, old)
    # Empty twice in a row, since a message may be on its way into a queue, or from one to the other.
    while await _move_messages(broker, old, new) or await _move_messages(broker, old, new):
        pass
    await _delete(broker, old)


async def _move_messages(broker: Broker, old: Inbox, new: Inbox) -> bool:
    """False if there were none."""
    await asyncio.sleep(_SETTLE_SECONDS)
    found = False
    for source, target in zip(_destinations(old), _destinations(new), strict=True):
        # With retries, since the last pass counts as a consumer until its acks are in.
        if not await broker.inspecting.retry(partial(_count_idle, broker, old, source)):
            continue
        found = True
        async with aclosing(scan_queue(broker.inspecting, broker.router.topology.name(source))) as pages:
            async for page in pages:
                await asyncio.gather(*(_move(broker, received, new, target) for received in page))
    return found


async def _move(broker: Broker, received: Received, new: Inbox, to: str) -> None:
    try:
        properties = _properties_for(received, new, to, broker)
    except wire.Unreadable as reason:
        _log.error(
            "A message cannot be published again, so it is dead-lettered as it is: %s",
            reason,
            extra={"topic": new.topic, "message_id": received.properties.message_id},
        )
        received.reject()
        return
    await broker.publisher.publish(new.topic, received.body, properties, 0, partial(broker.router.route, to))
    received.ack()


def _properties_for(received: Received, new: Inbox, to: str, broker: Broker) -> BasicProperties:
    by_broker = to == to_dead(new) and wire.ERROR_HEADER not in (received.properties.headers or {})
    # The broker's record of why and when it dead-lettered a message does not survive a publish.
    if by_broker and not isinstance(letter := to_letter(received, new, broker.send), Unreplayable):
        return wire.to_properties(letter.envelope)
    return wire.fresh(received.properties)


async def _count_idle(broker: Broker, inbox: Inbox, to: str) -> int:
    """What one of its queues holds. The broker counts a consumer that has stopped until it holds nothing."""
    async with Probe(broker.inspecting) as probe:
        queue = await probe.queue(broker.router.topology.name(to))
    if queue.ready is None or queue.consumers:
        raise Unavailable(
            f"group {inbox.group!r} may still be consuming {inbox.topic}, or its queues cannot be counted: "
            "stop its workers, and try again"
        )
    return queue.ready


async def _unbind(broker: Broker, inbox: Inbox) -> None:
    """Before a delete: a rung waits minutes for a queue that is deleted as it forwards to it."""
    topology = broker.router.topology
    bindings = [d for d in topology.inbox(inbox).declarations if isinstance(d, Binding)]
    queues = [*map(topology.name, _destinations(inbox))]
    async with Probe(broker.inspecting) as probe:
        for binding in bindings:
            # What the ready queue rejects must still reach the dead one.
            if binding.destination.name in queues and binding.source != topology.name("dead"):
                await unbind(probe, binding)


async def _delete(broker: Broker, inbox: Inbox) -> None:
    async with Probe(broker.inspecting) as probe:
        await probe.call("queue_delete", lead_queue(broker.router.topology, inbox).name)
        for to in _destinations(inbox):
            await probe.call("queue_delete", broker.router.topology.name(to))
    broker.inspecting.forget_declarations()


def _destinations(inbox: Inbox) -> list[str]:
    return [to_ready(inbox), to_dead(inbox)]
