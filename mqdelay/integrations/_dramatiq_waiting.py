"""Finding one queue's messages in the ladder, for Dramatiq's `join` and `flush`.

All queues share the rungs, so this takes every waiting message, and gives back those that stay.
"""

from collections.abc import Collection
from typing import cast

from pika import BlockingConnection
from pika.exceptions import ChannelClosedByBroker

from mqdelay._model.errors import Unsupported
from mqdelay.adapters.pika import quiet_channel
from mqdelay.backends.rabbitmq.inspection.counts import rungs
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connection import NOT_FOUND

_MOST_WAITING = 10_000


def find_waiting(
    connection: BlockingConnection, namespace: str, queues: Collection[str], *, drop: bool = False
) -> int:
    """How many are on their way to these queues. It looks in the order in which they move."""
    topology, found = Topology(namespace), 0
    depths = {
        name: _depth(connection, name) for name in [*(rung.name for rung in rungs(topology)), topology.parked]
    }
    if (total := sum(depth or 0 for depth in depths.values())) > _MOST_WAITING:
        raise Unsupported(
            f"join and flush read every delayed message of namespace {namespace!r}, which has {total:,}: "
            f"the limit is {_MOST_WAITING:,}, so give your tests a namespace= of their own"
        )
    for name in (name for name, depth in depths.items() if depth is not None):
        with connection.channel() as channel:  # Closing it gives back what was not acked, in order.
            while method := channel.basic_get(name)[0]:
                if method.routing_key in queues:
                    found += 1
                    if drop:
                        channel.basic_ack(cast(int, method.delivery_tag))
    return found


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
