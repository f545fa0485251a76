"""Reading what `x-delay` publishers sent, and publishing it through the ladder."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from pika import BasicProperties

from mqdelay._contract.setup import Forwarding
from mqdelay._model.errors import ConfigurationError, MqdelayError, OutcomeUnknown, Refused
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.read_ahead import ReadAhead
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock, Stamp
from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.own_exchange import OwnExchange
from mqdelay.backends.rabbitmq.topology.pass_through import (
    DELAY_HEADER,
    DELIVERY_TIME_HEADER,
    highest_priority,
    read_delay,
    resent,
)
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.topology.wire import Unreadable
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.subscription import QueueSubscription

_log = logging.getLogger("mqdelay")

# Once it has seen the size of the bodies, it reads further ahead, within a limit in bytes.
_PREFETCH = 8
_UPKEEP_SECONDS = 10.0
_TRIES_BEFORE_PARKING = 2


class Bridge:
    """Holds no message past its confirmation, so any number can run and any can be killed."""

    def __init__(self, broker: Broker, topology: BridgeTopology) -> None:
        self._broker = broker
        self._topology = topology
        self._target = OwnExchange(topology.forwarder, broker)
        self._broker_clock = BrokerClock(broker.router.topology, broker.outbound, broker.publisher)
        self._sending: set[asyncio.Task[None]] = set()
        self._held_bytes = 0
        self._read_ahead = ReadAhead(_PREFETCH)
        self._reader = QueueSubscription(
            broker.inbound, topology.resource_sets, topology.queue, _PREFETCH, self._receive
        )
        self._warned: set[str] = set()
        self._outage = Outage("The bridge cannot store some messages, and will keep trying")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        connector, resource_sets, reader = self._broker.inbound, self._topology.resource_sets, self._reader
        await connector.retry(lambda: connector.declare(resource_sets))
        await self._set_clock()
        await reader.start()
        self._broker.sweeper.maintain(*resource_sets)
        upkeep = BackgroundLoop(
            "bridge", self._keep_up, outage=f"Cannot check the binding from {self._topology.source!r}"
        )
        upkeep.start()
        try:
            yield
        finally:
            await reader.stop()
            if self._sending:
                await asyncio.wait(self._sending, timeout=connector.timeout)
            await upkeep.stop()
            await cancel_and_wait(*self._sending)
            await self._target.close()
            await reader.close()

    def _receive(self, received: Received) -> None:
        try:
            due_ms, properties = self._read(received)
        except Unreadable as error:
            which = (received.properties.message_id, received.routing_key)
            unreadable = self._broker.router.topology.unreadable
            _log.error(
                "Message %r with routing key %r goes to %s as it is: %s",
                *which,
                unreadable,
                error,
                extra={"topic": received.routing_key, "message_id": received.properties.message_id},
            )
            received.reject()
        else:
            task = spawn(self._send(received, properties, due_ms), "bridge")
            self._sending.add(task)
            task.add_done_callback(partial(self._on_sent, size := len(received.body)))
            self._held_bytes += size
            if self._read_ahead.note_waiting(self._held_bytes, size):
                self._reader.resize(_PREFETCH + self._read_ahead.count)

    def _on_sent(self, size: int, task: asyncio.Task[None]) -> None:
        self._sending.discard(task)
        self._held_bytes -= size
        if self._read_ahead.note_run(0, size):
            self._reader.resize(_PREFETCH + self._read_ahead.count)

    def _read(self, received: Received) -> tuple[int, BasicProperties]:
        headers = received.properties.headers or {}
        stamp = Stamp.find(received.properties, self._topology.stamper)
        published_to = stamp.entry.get("exchange") if stamp else received.exchange
        if published_to == self._topology.forwarder.onward(self._broker.router.topology):
            raise Unreadable("it came from --to, and would go round for ever: unbind --from from it")
        delay_ms = read_delay(headers.get(DELAY_HEADER))
        if delay_ms is None:
            raise Unreadable("its x-delay is not a number of milliseconds")
        if delay_ms > MAX_DELAY_MS:
            raise Unreadable(f"its x-delay is over the limit of {MAX_DELAY_MS // DAY_MS} days")
        waited_ms = self._broker_clock.since(stamp) if stamp else 0
        due_ms = self._broker.clock.due_after(max(0, delay_ms - waited_ms))

        properties = resent(received.properties, due_ms)
        if delay_ms and properties.headers:
            # As the plugin does, so a copy is not delayed again.
            properties.headers[DELAY_HEADER] = -delay_ms
        priority = properties.priority
        if priority and priority > (highest := highest_priority(received.reader.channel.broker_version)):
            properties.priority = highest
            self._warn(f"Priorities over {highest} become {highest}: before RabbitMQ 4.3 they hold others up")
        if received.properties.expiration or (stamp and "original-expiration" in stamp.entry):
            self._warn("Messages lose their expiration: set a message-ttl on the consumers' queues instead")
        if DELIVERY_TIME_HEADER in headers:
            self._warn(f"Messages lose their {DELIVERY_TIME_HEADER} header: only x-delay sets the delay")
        return due_ms, properties

    async def _send(self, received: Received, properties: BasicProperties, due_ms: int) -> None:
        backoff = Backoff()
        while received.held:
            try:
                await self._store(received, properties, due_ms)
            except MqdelayError as error:
                self._outage.begin(error)
                await backoff.pause()
                if (
                    isinstance(error, Refused | ConfigurationError)
                    or backoff.failures >= _TRIES_BEFORE_PARKING
                ):
                    with suppress(MqdelayError):  # Then the trouble is not this message's alone.
                        await self._park(received, properties)
            else:
                self._outage.end()
                received.ack()

    async def _store(self, received: Received, properties: BasicProperties, due_ms: int) -> None:
        storing = self._target.send(received.routing_key, received.body, properties, due_ms)
        while True:
            try:
                return await storing
            except OutcomeUnknown as error:
                if not (still_storing := self._broker.publisher.wait_out_alarm(properties)):
                    raise
                self._outage.begin(error)
                storing = still_storing

    async def _park(self, received: Received, properties: BasicProperties) -> None:
        """Leave it to the sweeper. Held here, a few hundred like it would shut out all other messages."""
        topology, key = self._broker.router.topology, received.routing_key
        to = self._target.known_forwarder(key) or self._topology.forwarder.to
        route = Route(topology.parked, {TO_HEADER: to}, (topology.core,), mandatory=True)
        if received.held:
            await self._broker.publisher.publish(key, received.body, properties, 0, lambda _: route)
            received.ack()

    async def _keep_up(self) -> None:
        await asyncio.sleep(_UPKEEP_SECONDS)
        await self._set_clock()
        # A publisher that deletes and declares its exchange takes the binding with it.
        await self._broker.inbound.declare([self._topology.entrance], again=True)

    async def _set_clock(self) -> None:
        try:
            await self._broker_clock.set()
        except MqdelayError as error:
            self._warn(f"Cannot read the broker's time, so a backlog may be delayed in full: {error}")

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("%s", text)


def bridge_topology(broker: Broker, forwarding: Forwarding) -> BridgeTopology:
    assert forwarding.source is not None
    return BridgeTopology(broker.router.topology, forwarding.source, broker.forwarder_for(forwarding))
