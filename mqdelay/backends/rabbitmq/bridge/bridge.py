"""Reading what `x-delay` publishers sent, and publishing it through the ladder."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from pika import BasicProperties

from mqdelay._errors import MqdelayError
from mqdelay._limits import DAY_MS, MAX_DELAY_MS
from mqdelay.backends.background import Backoff, cancel_and_wait, spawn
from mqdelay.backends.rabbitmq.backend import RabbitBackend
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock, Stamp
from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology
from mqdelay.backends.rabbitmq.passing import DELAY_HEADER, MAX_PRIORITY, read_delay, resent
from mqdelay.backends.rabbitmq.reader import Received
from mqdelay.backends.rabbitmq.standing_reader import StandingReader
from mqdelay.backends.rabbitmq.wire import Unreadable

_log = logging.getLogger("mqdelay")

_PREFETCH = 256
_UPKEEP_SECONDS = 10.0


class Bridge:
    """Holds no message past its confirmation, so any number can run and any can be killed."""

    def __init__(self, backend: RabbitBackend, topology: BridgeTopology) -> None:
        self._backend = backend
        self._topology = topology
        self._route_for = partial(backend.router.route, topology.forwarder.to)
        self._broker_clock = BrokerClock(backend.router.topology, backend.outbound, backend.publisher)
        self._sending: set[asyncio.Task[None]] = set()
        self._warned: set[str] = set()
        self._failing = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        link, parts = self._backend.inbound, self._topology.parts
        await link.persist(lambda: link.declare(parts))
        await self._set_clock()
        reader = StandingReader(link, parts, self._topology.queue, _PREFETCH, self._receive)
        await reader.start()
        self._backend.sweeper.keep(*parts)
        upkeep = spawn(self._keep_up(), "bridge")
        try:
            yield
        finally:
            await reader.stop()
            if self._sending:
                await asyncio.wait(self._sending, timeout=link.timeout)
            await cancel_and_wait(upkeep, *self._sending)
            await reader.close()

    def _receive(self, received: Received) -> None:
        try:
            due_ms, properties = self._read(received)
        except Unreadable as error:
            which = (received.properties.message_id, received.routing_key)
            unreadable = self._backend.router.topology.unreadable
            _log.error("Message %r with routing key %r goes to %s as it is: %s", *which, unreadable, error)
            received.set_aside()
        else:
            task = spawn(self._send(received, properties, due_ms), "bridge")
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)

    def _read(self, received: Received) -> tuple[int, BasicProperties]:
        headers = received.properties.headers or {}
        stamp = Stamp.find(received.properties, self._topology.stamper)
        published_to = stamp.entry.get("exchange") if stamp else received.exchange
        if published_to == self._topology.forwarder.onward(self._backend.router.topology):
            raise Unreadable("it came from --to, and would go round for ever: unbind --from from it")
        delay_ms = read_delay(headers.get(DELAY_HEADER))
        if delay_ms is None:
            raise Unreadable("its x-delay is not a number of milliseconds")
        if delay_ms > MAX_DELAY_MS:
            raise Unreadable(f"its x-delay is over the limit of {MAX_DELAY_MS // DAY_MS} days")
        waited_ms = self._broker_clock.since(stamp) if stamp else 0
        due_ms = self._backend.clock.due_after(max(0, delay_ms - waited_ms))

        properties = resent(received.properties, due_ms)
        if delay_ms and properties.headers:
            # As the plugin does, so a copy is not delayed again.
            properties.headers[DELAY_HEADER] = -delay_ms
        if (properties.priority or 0) > MAX_PRIORITY:
            properties.priority = MAX_PRIORITY
            self._warn(f"Priorities over {MAX_PRIORITY} become {MAX_PRIORITY}: they would hold others up")
        if received.properties.expiration or (stamp and "original-expiration" in stamp.entry):
            self._warn("Messages lose their expiration: set a message-ttl on the consumers' queues instead")
        return due_ms, properties

    async def _send(self, received: Received, properties: BasicProperties, due_ms: int) -> None:
        backoff = Backoff()
        while received.held:
            try:
                await self._backend.publisher.publish(
                    received.routing_key, received.body, properties, due_ms, self._route_for
                )
            except MqdelayError as error:
                if not self._failing:
                    _log.warning("The bridge holds its messages until they can be stored: %s", error)
                self._failing = True
                await backoff.pause()
            else:
                self._failing = False
                received.ack()

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            try:  # A publisher that deletes and declares its exchange takes the binding with it.
                await self._backend.inbound.declare([self._topology.entrance], again=True)
            except MqdelayError as error:
                _log.warning("Cannot check the binding from %r: %s", self._topology.source, error)
            await self._set_clock()

    async def _set_clock(self) -> None:
        try:
            await self._broker_clock.set()
        except MqdelayError as error:
            self._warn(f"Cannot read the broker's time, so a backlog may be delayed in full: {error}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("%s", text)
