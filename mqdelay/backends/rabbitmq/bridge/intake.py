"""Reading what `x-delay` publishers sent to one exchange, and publishing it through the ladder.

A message with a key comes back through the same queue when it is due. So it is checked only after every
cancel that the broker took before then, even if no bridge was running at the time.
"""

import asyncio
import logging
import secrets
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from pika import BasicProperties

from mqdelay._contract.controls import Lead
from mqdelay._contract.keys import Keys, KeyUnverifiable, Postponed, StillReading
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError, MqdelayError, OutcomeUnknown, Refused, Unsupported
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.supervision import Outage
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock, Stamp
from mqdelay.backends.rabbitmq.bridge.orders import Order, read_order
from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.last_hop import LastHop, Window
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.pass_through import (
    DELAY_HEADER,
    DELIVERY_TIME_HEADER,
    highest_priority,
    resent,
    with_key,
)
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import Connection
from mqdelay.backends.rabbitmq.transport.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.subscription import QueueSubscription

_log = logging.getLogger("mqdelay")

# The broker puts what a killed bridge held behind what an earlier one gave back. That keeps the order
# only if each bridge takes all of those at once, so with keys they all read equally far ahead.
_PREFETCH_WITH_KEYS = 256
_TRIES_BEFORE_PARKING = 2

Store: TypeAlias = Callable[[bool], Awaitable[None]]
"""Does what a message asks. It is told whether to park the message, since its rung will not take it."""


@dataclass(slots=True)
class KeyedEnvelope(Envelope):
    """The ledger's view of a message, which keeps its own routing key and properties."""

    send: Callable[[str | None], Awaitable[None]] = field(kw_only=True)
    """Takes the key's version."""


class _Turn(NamedTuple):
    task: asyncio.Task[None]
    withdraws: bool


class Intake:
    """One bridge at a time leads a source, and it takes the messages of each key one after another."""

    def __init__(
        self, broker: Broker, topology: BridgeTopology, clock: BrokerClock, keys: Keys, last_hop: LastHop
    ) -> None:
        self.topology = topology
        self.counts = Counter[str]()
        self._broker = broker
        self._broker_clock = clock
        self._keys = keys
        self._last_hop = last_hop
        self._window = Window()
        self._lead: Lead | None = None
        self._connection: Connection | None = None
        self._lines: dict[str, deque[_Turn]] = {}
        self._warned: set[str] = set()
        self._outage = Outage("The bridge cannot store some messages, and will keep trying")

    @property
    def healthy(self) -> bool:
        return self._window.is_healthy(self._outage)

    @property
    def leads(self) -> bool:
        """Not once its connection is lost: the broker may count earlier messages as held by it still."""
        is_connected = self._connection is not None and not self._connection.closed.done()
        return is_connected and self._lead is not None and self._lead.held

    async def start(self, lead: Lead, *, has_keys: bool) -> None:
        self._lead, window, topology = lead, self._window, self.topology
        await self._broker.forwarding.declare(topology.resource_sets)
        self._connection = self._broker.forwarding.connection
        if has_keys:
            window.fix(_PREFETCH_WITH_KEYS)
        window.reader = QueueSubscription(
            self._broker.forwarding, topology.resource_sets, topology.queue, window.prefetch, self._receive
        )
        await window.reader.start()

    async def wait_while_leading(self, check_every_seconds: float) -> None:
        """A lost connection ends it at once, before the reader can reconnect and take later messages."""
        while self._connection and self.leads:
            await self._connection.wait_closed(check_every_seconds)

    async def stop(self, seconds: float) -> None:
        await self._window.close(seconds)
        self._window = Window()
        self._lines.clear()

    def _receive(self, received: Received) -> None:
        headers = received.properties.headers or {}
        try:
            if headers.get(TO_HEADER) == self.topology.back and wire.KEY_VERSION_HEADER in headers:
                due = wire.to_envelope(self.topology.topic, received.properties, received.body, 0)
                if due.key is None:
                    raise wire.Unreadable("it has a key's version, and no key")
                self._start(received, partial(self._deliver, received, due), due.key, withdraws=False)
            else:
                order = read_order(headers)
                self._start(received, self._plan(received, order), order.key, withdraws=True)
        except wire.Unreadable as error:
            self._reject(received, error)

    def _start(self, received: Received, store: Store, key: str | None, *, withdraws: bool) -> None:
        if key is None:
            self._window.run(self._keep_trying(received, store), len(received.body))
            return
        self._window.fix(_PREFETCH_WITH_KEYS)
        line = self._lines.setdefault(key, deque())

        async def take_turn(earlier: _Turn | None) -> None:
            if earlier:
                await asyncio.wait([earlier.task])
            if withdraws and len(line) > 1 and line[1].withdraws and self._may_settle(received):
                received.ack()  # The next would undo it, so a busy key costs few writes.
            await self._keep_trying(received, store)
            line.popleft()
            if not line:
                del self._lines[key]

        task = self._window.run(take_turn(line[-1] if line else None), len(received.body))
        line.append(_Turn(task, withdraws))

    def _may_settle(self, received: Received) -> bool:
        return received.held and self.leads

    async def _keep_trying(self, received: Received, store: Store) -> None:
        backoff, parks = Backoff(), False
        while self._may_settle(received):
            try:
                await store(parks)
            except StillReading:
                await backoff.pause()
            except (Unsupported, wire.Unreadable) as error:
                self._reject(received, error)
            except MqdelayError as error:
                self._outage.begin(error)
                await backoff.pause()
                is_refused = isinstance(error, Refused | ConfigurationError)
                # If parking fails too, the trouble is not this message's alone.
                parks = not parks and (is_refused or backoff.failures >= _TRIES_BEFORE_PARKING)
            except Exception as error:  # Held for good, it would come back after later ones of its key.
                _log.exception("The bridge failed on a message")
                self._reject(received, error)
            else:
                self._outage.end()
                received.ack()

    def _plan(self, received: Received, order: Order) -> Store:
        stamp = Stamp.find(received.properties, self.topology.stamper)
        if (stamp.entry.get("exchange") if stamp else received.exchange) == self.topology.outlet.exchange:
            raise wire.Unreadable("it came from --to, and would go round for ever: unbind --from from it")
        key, delay_ms = order
        if delay_ms is None:
            return partial(self._cancel, str(key))
        waited_ms = self._broker_clock.since(stamp) if stamp else 0
        due_ms = self._broker.clock.due_after(max(0, delay_ms - waited_ms))
        properties = self._onward_properties(received, stamp, delay_ms, due_ms)

        async def delay(parks: bool) -> None:
            if key is None:
                await self._send(received, properties, due_ms, self.topology.outlet.to, parks)
            else:
                await self._keys.publish(keyed(key, parks))
            self.counts["delayed"] += 1

        def keyed(key: str, parks: bool) -> KeyedEnvelope:
            def send(version: str | None) -> Awaitable[None]:
                marked = with_key(properties, {wire.KEY_HEADER: key, wire.KEY_VERSION_HEADER: version})
                return self._send(received, marked, due_ms, self.topology.back, parks)

            id = properties.message_id
            id = id if isinstance(id, str) and id and id.isprintable() else secrets.token_hex(16)
            return KeyedEnvelope(id, self.topology.topic, b"", due_ms, "", {}, key, send=send)

        return delay

    def _onward_properties(
        self, received: Received, stamp: Stamp | None, delay_ms: int, due_ms: int
    ) -> BasicProperties:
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
        if DELIVERY_TIME_HEADER in (received.properties.headers or {}):
            self._warn(f"Messages lose their {DELIVERY_TIME_HEADER} header: only x-delay sets the delay")
        return properties

    async def _cancel(self, key: str, _parks: bool) -> None:
        await self._keys.cancel(self.topology.topic, key)
        self.counts["cancels"] += 1

    async def _deliver(self, received: Received, due: Envelope, parks: bool) -> None:
        delivery = RabbitDelivery(due, received, self.topology.inbox, self._broker.send)
        properties = partial(resent, received.properties)
        try:
            if not await self._keys.is_current(delivery):
                self.counts["withdrawn"] += 1
                return
        except Postponed as later:
            again = with_key(properties(later.due_ms), received.properties.headers or {})
            await self._send(received, again, later.due_ms, self.topology.back, parks)
            return
        except KeyUnverifiable as error:
            await self._last_hop.set_aside(received, f"its key cannot be checked: {error}")
            return
        with suppress(MqdelayError):
            await self._last_hop.deliver(received)
        if received.held:  # The outlet deals with a full queue or a missing exchange, and this queue goes on.
            await self._send(received, properties(due.due_ms), 0, self.topology.outlet.to, parks)

    async def _send(
        self, received: Received, properties: BasicProperties, due_ms: int, to: str, parks: bool
    ) -> None:
        """Parking leaves it to the sweeper. Held here, a few hundred would shut out all other messages."""
        publisher, router = self._broker.publisher, self._broker.router
        route_for: Callable[[int], Route] = partial(router.route, to)
        if parks:
            parked = Route(router.topology.parked, {TO_HEADER: to}, (router.topology.core,), mandatory=True)
            due_ms, route_for = 0, lambda _: parked
        storing = publisher.publish(received.routing_key, received.body, properties, due_ms, route_for)
        while True:
            try:
                return await storing
            except OutcomeUnknown as error:
                if not (still_storing := publisher.wait_out_alarm(properties)):
                    raise
                self._outage.begin(error)
                storing = still_storing

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _log.warning("%s", text)

    def _reject(self, received: Received, reason: Exception) -> None:
        key, id = received.routing_key, received.properties.message_id
        _log.error(
            "%s with routing key %r goes to %s as it is: %s",
            *(f"Message {id!r}" if id else "A message", key, self._broker.router.topology.unreadable, reason),
            extra={"topic": key, "message_id": id},
        )
        self.counts["unreadable"] += 1
        received.reject()
