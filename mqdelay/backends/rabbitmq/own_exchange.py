"""Publishing to a user's own exchange, as a URL with `?exchange=` does."""

import asyncio
import logging
from collections import deque
from functools import partial
from typing import NamedTuple

from pika import BasicProperties

from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.deadlines import Ticket
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.last_hop import LastHop
from mqdelay.backends.rabbitmq.sending.forwarder_choice import ForwarderChoice
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder

_log = logging.getLogger("mqdelay")

_SECONDS_TO_FINISH = 2.0


class _Message(NamedTuple):
    ticket: Ticket
    routing_key: str
    body: bytes
    properties: BasicProperties
    due_ms: int
    wait_ms: int
    """What was left of its delay when it was handed in."""


class OwnExchange:
    """The first message of each kind waits here, within its deadline, until its forwarder is chosen.

    While the process runs it also reads the forwarders that it uses, so that nothing unroutable stays there.
    """

    def __init__(self, shared: Forwarder, broker: Broker) -> None:
        self._broker = broker
        self._choice = ForwarderChoice(broker.router.topology, shared)
        self._waiting: deque[_Message] = deque()
        self._loop = BackgroundLoop("forwarder choice", self._choose_next, done=lambda: not self._waiting)
        self._in_use: set[str] = set()
        self._outlet = shared.to if shared.bridged else None
        self._last_hop = LastHop(broker, shared.exchange)
        self._makes_last_hop = not (shared.drop_unroutable or shared.bridged)

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        properties = wire.to_properties(envelope)
        return self.send(envelope.topic, envelope.body, properties, envelope.due_ms, envelope.delay_ms)

    def send(
        self, key: str, body: bytes, properties: BasicProperties, due_ms: int, delay_ms: int = 0
    ) -> asyncio.Future[None]:
        broker = self._broker
        # While any wait, all do, so that messages of one kind leave in order.
        if not self._waiting and (to := self._outlet or self._choice.known(key)):
            route_for = partial(broker.router.route, to)
            return broker.publisher.publish(key, body, properties, due_ms, route_for, first_wait_ms=delay_ms)
        ticket = broker.publisher.issue(str(properties.message_id))
        wait_ms = delay_ms or broker.clock.wait_until(due_ms)
        self._waiting.append(_Message(ticket, key, body, properties, due_ms, wait_ms))
        self._loop.start()
        return ticket.future

    async def close(self) -> None:
        await self._loop.stop()
        await self._last_hop.close(_SECONDS_TO_FINISH)

    async def _choose_next(self) -> None:
        connector, message = self._broker.outbound, self._waiting[0]
        try:
            if not message.ticket.future.done():
                to = await self._choice.choose(message.routing_key, connector)
                await self._read(to)
                self._hand_on(message, to)
        except Unavailable as error:
            connector.trouble = str(error)
            raise
        except ConfigurationError as error:
            message.ticket.fail_for_set_up(error)
        self._waiting.popleft()

    async def _read(self, to: str) -> None:
        if self._makes_last_hop and to not in self._in_use and (forwarder := Forwarder.parse(to)):
            try:
                if not self._in_use:
                    await self._last_hop.check()
                await self._last_hop.read(forwarder)
            except ConfigurationError as error:
                self._makes_last_hop = False
                _log.info("Only the broker forwards, so unroutable messages can hold up others: %s", error)

    def _hand_on(self, message: _Message, to: str) -> None:
        broker = self._broker
        ticket, key, body, properties, due_ms, wait_ms = message
        if to not in self._in_use and (forwarder := Forwarder.parse(to)):
            self._in_use.add(to)
            broker.sweeper.maintain(
                forwarder.resources(broker.router.topology)
            )  # There may be no worker to do it.
        route_for = partial(broker.router.route, to)
        broker.publisher.publish(key, body, properties, due_ms, route_for, ticket, first_wait_ms=wait_ms)
