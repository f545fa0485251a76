"""A topic's leader is the only consumer of an empty quorum queue.

An exclusive queue would need the right to configure, and the broker would log every try of a standby.
"""

import asyncio
import time
from functools import partial

from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.holding import Hold, Moment
from mqdelay.backends.rabbitmq.topology.controls import lead_queue
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connection import NOT_FOUND, BrokerRefusal, Channel, NoAnswer
from mqdelay.backends.rabbitmq.transport.connector import Connector

LEAD_SECONDS = 3.0
"""How long a leader goes on after its last renewal."""
HEARTBEAT_SECONDS = 3
"""The broker gives up on a silent leader after two or three of these."""
_CLOSE_SECONDS = 1.0


class Leads:
    def __init__(self, connector: Connector, topology: Topology) -> None:
        self._connector = connector
        self._topology = topology
        self._counting: Channel | None = None
        self._holds: dict[Inbox, Hold] = {}
        self._free_since: dict[Inbox, float | None] = {}
        """For each inbox that another process may have led lately. None if it is not known to be free."""

    async def try_lead(self, inbox: Inbox) -> Hold | None:
        resources = lead_queue(self._topology, inbox)
        try:
            await self._connector.declare([resources])
            if await self._is_free(inbox, resources.name):
                return await self._take(inbox, resources.name)
        except (Unavailable, BrokerRefusal) as error:
            is_first_try = inbox not in self._free_since
            self._free_since[inbox] = None
            if isinstance(error, NoAnswer):
                self._hang_up()
            elif is_first_try and isinstance(error, Unavailable):
                # RabbitMQ 3.10 drops a client that consumes from a queue which a rival is still creating.
                return None
            if isinstance(error, BrokerRefusal) and error.code == NOT_FOUND:
                self._connector.forget_declarations()
                return None
            raise
        return None

    async def close(self) -> None:
        await asyncio.gather(*(hold.release() for hold in self._holds.values()))

    async def _is_free(self, inbox: Inbox, queue: str) -> bool:
        """The broker can drop a leader without its knowing, so a standby lets its time run out."""
        if not self._counting or self._counting.closed.done():
            self._counting = await self._connector.channel()
        if (await self._counting.count_once(queue)).consumers:
            self._free_since[inbox] = None
            return False
        if inbox not in self._free_since:
            return True
        since = self._free_since[inbox] = self._free_since[inbox] or time.monotonic()
        return time.monotonic() - since >= LEAD_SECONDS

    async def _take(self, inbox: Inbox, queue: str) -> Hold | None:
        asked, channel, hold = Moment.now(), await self._connector.channel(), None
        try:
            await channel.call(channel.pika.basic_consume, queue, lambda *_: None, auto_ack=True)
            # Of two that try at once, at least one sees the other.
            if (await channel.count_once(queue)).consumers != 1:
                return None
            hold = Hold(
                asked, LEAD_SECONDS, partial(self._renew, channel, queue), partial(self._let_go, channel)
            )
        finally:
            if not hold:
                channel.close()
        channel.closed.add_done_callback(lambda _: hold.lose())
        channel.pika.add_on_cancel_callback(lambda _: hold.lose())
        self._holds[inbox] = hold
        self._free_since.pop(inbox, None)
        return hold

    async def _renew(self, channel: Channel, queue: str) -> bool:
        """Only a majority of the queue's replicas can answer a get, so a node that is cut off cannot."""
        getting = await self._connector.channel()
        try:
            await getting.touch(queue, LEAD_SECONDS * 0.7)  # What is left of the lead.
        except NoAnswer:
            self._hang_up()
            return False
        except BrokerRefusal:
            return False
        finally:
            getting.close()
        if (await channel.count_once(queue)).consumers != 1:  # The other may only be trying.
            raise Unavailable(f"the queue {queue!r} does not show this process as its one consumer")
        return True

    async def _let_go(self, channel: Channel) -> None:
        channel.close()
        await channel.wait_closed(_CLOSE_SECONDS)
        if not channel.closed.done():
            self._hang_up()

    def _hang_up(self) -> None:
        """A node that was cut off keeps a channel, and its consumer, for a minute."""
        if self._connector.connection:
            self._connector.connection.abort("the broker does not answer")
