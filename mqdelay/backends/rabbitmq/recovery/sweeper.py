"""Sending parked messages on their way again, and declaring again what they found missing."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from contextlib import aclosing, suppress
from functools import cache, partial
from itertools import islice

from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import ConfigurationError, MqdelayError
from mqdelay._runtime.lanes import for_each, in_lanes
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay.backends.rabbitmq.recovery.stalls import StallWatch
from mqdelay.backends.rabbitmq.sending.publisher import Publisher
from mqdelay.backends.rabbitmq.topology.parked import plan_resend
from mqdelay.backends.rabbitmq.topology.resources import TO_TOPICS, Binding, ResourceSet
from mqdelay.backends.rabbitmq.topology.routing import Router
from mqdelay.backends.rabbitmq.transport.connection import NOT_FOUND, BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.scan import scan_queue
from mqdelay.backends.rabbitmq.transport.subscription import QueueSubscription

_log = logging.getLogger("mqdelay")

_LOOK_EVERY_SECONDS = 5.0
_REDECLARE_EVERY_SECONDS = 60.0
_QUIET_SECONDS = 0.02
_QUEUES_IN_A_LOOK, _MOST_TURNS = 25, 12
# The second finds what was on its way to an unclaimed queue as the topic was bound.
_FULL_LOOKS = 2
# Opening a channel costs the broker as much as counting five queues.
_CHANNELS = 8
_BINDINGS_ON_A_CHANNEL = 64


class Sweeper:
    """Looks after `parked`, and after the unclaimed messages of the topics that this process handles."""

    def __init__(
        self, connector: Connector, publisher: Publisher, router: Router, stalls: StallWatch
    ) -> None:
        self._stalls = stalls
        self._connector = connector
        self._publisher = publisher
        self._router = router
        self._topology = router.topology
        self._resources_of = cache(self._topology.inbox)
        self._watched: dict[QueueSubscription, Inbox] = {}
        self._maintained: dict[ResourceSet, None] = {}
        self._redeclared: set[str] = set()
        self._woken = asyncio.Event()
        self._pause = _LOOK_EVERY_SECONDS
        self._redeclared_at = time.monotonic()
        self._found_missing = False
        self._looks = self._full_looks_left = 0
        self._outage = Outage("Cannot look after parked messages")
        self._loop = BackgroundLoop("sweeper", self._pause_and_sweep)

    def start(self) -> None:
        self._loop.start()
        self._stalls.start()

    def maintain(self, *resource_sets: ResourceSet) -> None:
        """Start, and keep declaring these too: a message that finds one of them missing is not parked."""
        self._maintained.update(dict.fromkeys(resource_sets))
        self.start()

    def watch(self, reader: QueueSubscription, inbox: Inbox) -> None:
        self._watched[reader] = inbox
        self._full_looks_left = _FULL_LOOKS
        self.start()
        self._woken.set()

    async def close(self) -> None:
        await asyncio.gather(self._loop.stop(), self._stalls.close())

    def _inboxes(self) -> dict[Inbox, ResourceSet]:
        self._watched = {reader: inbox for reader, inbox in self._watched.items() if not reader.stopped}
        return {inbox: self._resources_of(inbox) for inbox in self._watched.values()}

    async def _pause_and_sweep(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._pause):
                await self._woken.wait()
        while self._woken.is_set():  # A worker with hundreds of topics gets one sweep for them all.
            self._woken.clear()
            await asyncio.sleep(_QUIET_SECONDS)
        self._redeclared.clear()
        started, self._pause = time.monotonic(), _LOOK_EVERY_SECONDS
        try:
            if self._found_missing:
                await self._redeclare_own()
                self._found_missing, self._redeclared_at = False, started
                self._full_looks_left = _FULL_LOOKS
            elif started - self._redeclared_at > _REDECLARE_EVERY_SECONDS:
                await self._redeclare_unnoticed()
                self._redeclared_at = started
            await self._sweep()
            self._outage.end()
            # What cannot be delivered comes straight back, and must not keep a worker busy.
            self._pause = min(max(self._pause, 10 * (time.monotonic() - started)), _REDECLARE_EVERY_SECONDS)
        except MqdelayError as error:
            if isinstance(error, BrokerRefusal) and error.code == NOT_FOUND:
                self._found_missing = True
            elif isinstance(error, ConfigurationError):
                self._outage.begin(error)
                self._pause = 10 * _REDECLARE_EVERY_SECONDS

    async def _sweep(self) -> None:
        await self._connector.declare([self._topology.core])
        await self._empty(self._topology.parked)
        occupied: list[str] = []
        refusals: list[BrokerRefusal] = []

        async def count(queues: Iterator[str]) -> None:
            channel = await self._connector.channel()
            try:
                for queue in queues:
                    try:
                        if (await channel.count_once(queue)).ready:
                            occupied.append(queue)
                    except BrokerRefusal as refusal:  # One missing queue must not hide the others.
                        refusals.append(refusal)
                        channel = await self._connector.channel()
            finally:
                channel.close()

        await in_lanes(self._unclaimed_to_count(), count, _CHANNELS)
        for queue in occupied:
            await self._empty(queue)
        if occupied:
            self._full_looks_left = _FULL_LOOKS
        if refusals:
            raise refusals[0]

    def _unclaimed_to_count(self) -> list[str]:
        """A bound topic's queue stays empty, so once all is quiet, hundreds of them take turns."""
        queues = sorted({self._topology.unclaimed(inbox.topic).name for inbox in self._inboxes()})
        if self._full_looks_left:
            self._full_looks_left -= 1
            return queues
        self._looks += 1
        turns = min(math.ceil(len(queues) / _QUEUES_IN_A_LOOK), _MOST_TURNS) or 1
        return queues[self._looks % turns :: turns]

    async def _empty(self, queue: str) -> None:
        count = 0
        async with aclosing(scan_queue(self._connector, queue)) as pages:
            async for page in pages:
                await self._redeclare_own()
                sends = [send for received in page if (send := await self._send_on(received))]
                await asyncio.gather(*sends, return_exceptions=True)
                count += len(sends)
        if count:
            _log.info("Parked messages sent on from %s: %d", queue, count)

    async def _send_on(self, received: Received) -> asyncio.Future[None] | None:
        if (resend := plan_resend(self._router, received.routing_key, received.properties)) is None:
            received.reject()
            return None
        to, due_ms, properties, to_redeclare = resend
        await self._redeclare(to_redeclare)
        route_for = partial(self._router.route, to)
        sent = self._publisher.publish(received.routing_key, received.body, properties, due_ms, route_for)
        sent.add_done_callback(lambda _: None if sent.cancelled() or sent.exception() else received.ack())
        return sent

    async def _redeclare_own(self) -> None:
        await self._redeclare([*self._router.base, *self._maintained])
        stale = [one for one in self._inboxes().values() if one.name not in self._redeclared]
        await for_each(stale, lambda resources: self._redeclare([resources]))

    async def _redeclare_unnoticed(self) -> None:
        """Of an inbox, only the bindings whose loss parks nothing. Binding finds a missing queue too."""
        await self._redeclare([*self._router.base, *self._maintained])
        sources = (self._topology.name(TO_TOPICS), self._topology.name("dead"))
        declarations = (d for resources in self._inboxes().values() for d in resources.declarations)
        bindings = [d for d in declarations if isinstance(d, Binding) and d.source in sources]

        try:
            await in_lanes(bindings, self._bind, _CHANNELS)
        except MqdelayError:
            await self._redeclare_own()

    async def _bind(self, bindings: Iterator[Binding]) -> None:
        while some := tuple(islice(bindings, _BINDINGS_ON_A_CHANNEL)):
            await self._connector.declare([ResourceSet("bindings", some)], again=True)

    async def _redeclare(self, resource_sets: list[ResourceSet]) -> None:
        for resources in resource_sets:
            if resources.name not in self._redeclared:
                self._redeclared.add(resources.name)
                try:
                    await self._connector.declare([resources], again=True)
                except ConfigurationError as error:  # The other messages can still go on.
                    _log.warning("Cannot mend %s: %s", resources.name, error)
