"""Finding one queue's messages in the ladder, for Dramatiq's `join` and `flush`.

All queues share the rungs, so this takes every waiting message, and gives back those that stay.
"""

import time
from collections.abc import Collection
from typing import cast

from pika import BlockingConnection, spec
from pika.exceptions import ChannelClosedByBroker

from mqdelay._model.errors import Unsupported
from mqdelay.adapters.pika import quiet_channel
from mqdelay.backends.rabbitmq.inspection.counts import rungs
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connection import NOT_FOUND

_MOST_WAITING = 10_000
_SILENCE_SECONDS = 1.0
_POLL_SECONDS = 0.05


def find_waiting(
    connection: BlockingConnection, namespace: str, queues: Collection[str], *, drop: bool = False
) -> int:
    """How many are on their way to these queues. It looks in the order in which they move."""
    topology = Topology(namespace)
    depths = {
        name: _depth(connection, name) for name in [*(rung.name for rung in rungs(topology)), topology.parked]
    }
    if (total := sum(depth or 0 for depth in depths.values())) > _MOST_WAITING:
        raise Unsupported(
            f"join and flush read every delayed message of namespace {namespace!r}, which has {total:,}: "
            f"the limit is {_MOST_WAITING:,}, so give your tests a namespace= of their own"
        )
    names = [name for name, depth in depths.items() if depth is not None]
    return sum(_find_in(connection, name, queues, drop) for name in names)


def _find_in(connection: BlockingConnection, name: str, queues: Collection[str], drop: bool) -> int:
    """One consumer's messages return in order. Those of many gets do not, and would then be late."""
    taken: list[spec.Basic.Deliver] = []
    with connection.channel() as channel:
        if not (depth := channel.queue_declare(name, passive=True).method.message_count):
            return 0
        channel.basic_qos(prefetch_count=min(depth, _MOST_WAITING))
        consumer = channel.basic_consume(name, lambda _channel, method, *_: taken.append(method))
        while len(taken) < min(depth, _MOST_WAITING):
            before, patience = len(taken), time.monotonic() + _SILENCE_SECONDS
            while len(taken) == before and time.monotonic() < patience:
                connection.process_data_events(_POLL_SECONDS)
            if len(taken) == before:  # The rest have moved on.
                break
        channel.basic_cancel(consumer)  # Or each ack would bring another message.
        found = [cast(int, method.delivery_tag) for method in taken if method.routing_key in queues]
        for tag in found if drop else ():
            channel.basic_ack(tag)
    return len(found)


def _depth(connection: BlockingConnection, queue: str) -> int | None:
    """None if there is no such queue."""
    channel = quiet_channel(connection)
    try:
        count = channel.queue_declare(queue, passive=True).method.message_count
    except ChannelClosedByBroker as refusal:
        if refusal.reply_code != NOT_FOUND:
            raise
        return None
    channel.close()
    return count
