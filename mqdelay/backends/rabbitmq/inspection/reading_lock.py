"""Taking turns at a dead queue. Its reader holds the letters, so a second one would see only the rest."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connection import ACCESS_REFUSED, NOT_FOUND, BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector

_RESOURCE_LOCKED = 405
_LONGEST_PAUSE_SECONDS = 0.25
_COUNT_WITHIN_SECONDS = 1.0
# Without an expiry, the queue of a reader that stopped before it consumed would last as long as its client.
_ARGUMENTS = {"x-queue-type": "classic", "x-expires": 2000}


def lock_name(topology: Topology, inbox: Inbox) -> str:
    return topology.name(f"reading.{inbox.group}:{inbox.topic}")


@asynccontextmanager
async def reading_lock(connector: Connector, topology: Topology, inbox: Inbox) -> AsyncIterator[None]:
    """The lock is an exclusive queue, which the broker deletes when its holder's channel closes or dies."""
    name = lock_name(topology, inbox)
    backoff, deadline = Backoff(_LONGEST_PAUSE_SECONDS), time.monotonic() + connector.timeout
    async with Probe(connector) as probe:
        while not await _try_lock(probe, name):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"another command or page is still going through the dead letters of group "
                    f"{inbox.group!r} on {inbox.topic!r}: try again when it has finished"
                )
            await backoff.pause()
        yield


async def reader_finishes(probe: Probe, lock: str) -> bool:
    """Wait a moment for a lock's release, since the letters that a reader holds are not counted."""
    backoff, deadline = Backoff(_LONGEST_PAUSE_SECONDS), time.monotonic() + _COUNT_WITHIN_SECONDS
    while await _is_held(probe, lock):
        if time.monotonic() > deadline:
            return False
        await backoff.pause()
    return True


async def _is_held(probe: Probe, name: str) -> bool:
    try:
        await probe.call("queue_declare", name, passive=True)
    except BrokerRefusal as refusal:
        return refusal.code == _RESOURCE_LOCKED
    return True


async def _try_lock(probe: Probe, name: str) -> bool:
    """False if another reader has it. A user who may not configure the queue goes ahead without it."""
    try:
        await probe.call("queue_declare", name, exclusive=True, auto_delete=True, arguments=_ARGUMENTS)
        # The queue keeps out other connections, and the consumer keeps out this one's other channels.
        await probe.call("basic_consume", name, lambda *_: None, exclusive=True)
    except BrokerRefusal as refusal:
        if refusal.code in (_RESOURCE_LOCKED, NOT_FOUND) or "in exclusive use" in str(refusal):
            return False
        if refusal.code != ACCESS_REFUSED:
            raise
    return True
