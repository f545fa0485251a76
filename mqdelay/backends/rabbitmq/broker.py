"""The connections and services that everything on one RabbitMQ URL shares."""

import asyncio
from functools import partial

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Settings
from mqdelay._contract.setup import NO_FORWARDING, Forwarding
from mqdelay._model.durations import format_ms
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError, Unsupported
from mqdelay._model.limits import MAX_AHEAD_MS
from mqdelay.backends.rabbitmq.inspection.management import take_management
from mqdelay.backends.rabbitmq.recovery.stalls import StallWatch
from mqdelay.backends.rabbitmq.recovery.sweeper import Sweeper
from mqdelay.backends.rabbitmq.sending.expiry import RungExpiry
from mqdelay.backends.rabbitmq.sending.publisher import Publisher
from mqdelay.backends.rabbitmq.sending.refusals import RefusalCauses
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.ladder import Ladder
from mqdelay.backends.rabbitmq.topology.routing import STRATEGIES, Router
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.endpoints import take_endpoints
from mqdelay.backends.rabbitmq.transport.hosts import is_amazon_mq

_FORWARDING_HEARTBEAT_SECONDS = 3


class Broker:
    """Publishes and consumes on separate connections, so that a blocked publisher does not stop acks."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.clock = settings.clock
        self.router = Router(settings.namespace, address.take_choice("delay", list(STRATEGIES)))
        self.forwarder = _take_forwarder(address)
        """Where messages go if the URL names an exchange of the user's."""
        ahead_ms = _take_ahead_ms(address, self.forwarder)
        self._route = partial(self.router.route_ahead, ahead_ms) if ahead_ms else self.router.route

        endpoints = take_endpoints(address, settings.timeout)
        self.is_amazon_mq = is_amazon_mq(endpoints)
        self.vhost = endpoints[0].virtual_host
        # A publish needs time left to try another host. Giving up a consumer's connection repeats work.
        self.outbound = Connector(endpoints, settings.timeout, silence_timeout=settings.timeout / 3)
        self.inbound = Connector(endpoints, settings.timeout, silence_timeout=settings.timeout * 0.9)
        # Reading a queue that has no leader closes the connection, so the operator's tools have their own.
        self.inspecting = Connector(endpoints, settings.timeout, silence_timeout=settings.timeout * 0.9)
        # What is due must not wait long for a process that has frozen.
        self.forwarding = self.inbound.with_heartbeat(_FORWARDING_HEARTBEAT_SECONDS)
        self.management = management = take_management(address, endpoints, settings.timeout)
        self.refusal_causes = causes = RefusalCauses(self.inspecting, management, self.router.topology)
        self.publisher = Publisher(
            self.outbound,
            self.clock,
            RungExpiry(self.outbound, management, self.router.topology),
            causes,
        )
        stalls = StallWatch(self.outbound, management, self.router.topology)
        self.sweeper = Sweeper(self.outbound, self.publisher, self.router, stalls)

    def send(self, envelope: Envelope, to: str) -> asyncio.Future[None]:
        # One that may kill its worker must wait in the broker, where a crash does not count against it.
        route = self.router.route if envelope.interruptions else self._route
        properties, route_for = wire.to_properties(envelope), partial(route, to)
        due_ms, delay_ms = (envelope.due_ms, envelope.delay_ms) if envelope.error is None else (0, 0)
        return self.publisher.publish(
            envelope.topic, envelope.body, properties, due_ms, route_for, first_wait_ms=delay_ms
        )

    def forwarder_for(self, forwarding: Forwarding) -> Forwarder:
        """The shared one, for an adapter or a bridge."""
        if self.forwarder or not isinstance(self.router.strategy, Ladder):
            raise Unsupported(NO_FORWARDING)
        return Forwarder.shared(forwarding.target, forwarding.unroutable)

    def refuse_if_publish_only(self) -> None:
        if self.forwarder:
            raise Unsupported("a URL with ?exchange= only publishes: run workers on one without it")

    async def close(self) -> None:
        connectors = (self.outbound, self.inbound, self.inspecting, self.forwarding)
        await asyncio.gather(*(connector.close() for connector in connectors))


def _take_ahead_ms(address: Address, forwarder: Forwarder | None) -> int:
    ahead_ms = address.take_duration_ms("ahead", "0s")
    if ahead_ms and forwarder:
        raise ConfigurationError(
            "?ahead= does not work with ?exchange=: only an mqdelay worker waits out the rest of a delay, "
            "and that exchange's consumers would get messages early"
        )
    if ahead_ms > MAX_AHEAD_MS or ahead_ms % 10:
        raise ConfigurationError(
            f"?ahead= takes a multiple of 10ms, up to {format_ms(MAX_AHEAD_MS)}, such as 100ms"
        )
    return ahead_ms


def _take_forwarder(address: Address) -> Forwarder | None:
    exchange = address.take("exchange")
    if exchange is None:
        if address.take("unroutable") is not None:
            raise ConfigurationError("?unroutable= applies only with ?exchange=")
        return None
    return Forwarder.shared(exchange, address.take_choice("unroutable", ["keep", "drop"]))
