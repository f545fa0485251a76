"""A bridge's process: an intake for each `--from`, and a last hop for each `--to`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple, Self

from mqdelay._contract.admin import BridgeStats
from mqdelay._contract.controls import Controls
from mqdelay._contract.keys import Keys
from mqdelay._contract.setup import BridgeCount, Forwarding
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable, Unsupported
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._runtime.tasks import see_through
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock
from mqdelay.backends.rabbitmq.bridge.intake import Intake, KeyedEnvelope
from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.counts import count_bridge, list_queues
from mqdelay.backends.rabbitmq.inspection.management import NoManagement
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.last_hop import LastHop
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder, kept_resources
from mqdelay.backends.rabbitmq.transport.declaring import check_source

_log = logging.getLogger("mqdelay")

_UPKEEP_SECONDS = 10.0
_STANDBY_SECONDS = 0.25
_LIST_AFTER_FAILURE_SECONDS = 300.0  # The broker logs each login that it refuses.


class KeyAccess(NamedTuple):
    sending_by: Callable[[Callable[[Envelope], Awaitable[None]]], Keys]
    """The backend's keys, with another way to store a message."""
    follow: Callable[[str], None]
    """Keep up with a topic's key records, as a worker does."""


class Bridge:
    """Holds no message past its confirmation, so any number can run and any can be killed."""

    def __init__(
        self, broker: Broker, forwardings: Sequence[Forwarding], controls: Controls, keys: KeyAccess
    ) -> None:
        self.backlogs: Sequence[BridgeStats] = ()
        self._broker = broker
        self._controls = controls
        self._keys, self._follow = keys.sending_by(_send_keyed), keys.follow
        self._clock = BrokerClock(broker.router.topology, broker.outbound, broker.publisher)
        self._clock_outage = Outage("Cannot read the broker's time, so a backlog may be delayed in full")
        self._last_hops: dict[Forwarder, LastHop] = {}
        self._intakes: list[Intake] = []
        for forwarding in forwardings:
            outlet = Forwarder(broker.forwarder_for(forwarding).exchange, bridged=True)
            drops = forwarding.unroutable == "drop"
            hop = self._last_hops.setdefault(outlet, LastHop(broker, outlet.exchange, drop_unroutable=drops))
            if forwarding.source is not None:
                topology = BridgeTopology(broker.router.topology, forwarding.source, outlet)
                self._intakes.append(Intake(broker, topology, self._clock, self._keys, hop))
        self._upkeep = BackgroundLoop("bridge", self._keep_up, outage="Cannot check the bridge's queues")
        self._leads = {
            intake: BackgroundLoop(
                "lead",
                partial(self._lead, intake),
                outage=f"Cannot read from exchange {intake.topology.source!r}, and will keep trying",
            )
            for intake in self._intakes
        }
        self._next_listing_at = 0.0
        self._exits = AsyncExitStack()

    @property
    def healthy(self) -> bool:
        return (
            self._upkeep.healthy
            and all(loop.healthy and intake.healthy for intake, loop in self._leads.items())
            and all(hop.healthy for hop in self._last_hops.values())
        )

    def counts(self) -> Iterator[BridgeCount]:
        for intake in self._intakes:
            for event in ("delayed", "cancels", "withdrawn", "unreadable"):
                yield BridgeCount(event, intake.topology.source, intake.counts[event])
        for outlet, hop in self._last_hops.items():
            for event in ("delivered", "set_aside", "dropped"):
                yield BridgeCount(event, outlet.exchange, hop.counts[event])

    async def __aenter__(self) -> Self:
        broker, topology = self._broker, self._broker.router.topology
        # A refused bridge must leave no queue behind, or `stats` would report it for ever.
        for intake in self._intakes:
            await broker.inbound.retry(partial(check_source, broker.inbound, intake.topology.source))
        await broker.inbound.retry(partial(broker.inbound.declare, [one.target() for one in self._last_hops]))
        resource_sets = [topology.core]
        for outlet in self._last_hops:
            resource_sets += [outlet.resources(topology), kept_resources(topology, outlet.exchange)]
        resource_sets += (one for intake in self._intakes for one in intake.topology.resource_sets)
        for resources in resource_sets:
            await broker.inbound.retry(partial(broker.inbound.declare, [resources]))
        async with AsyncExitStack() as exits:
            for outlet, hop in self._last_hops.items():
                exits.push_async_callback(hop.close, broker.inbound.timeout)
                with suppress(Unavailable):  # An alarm blocks the check too.
                    await hop.check()
                await hop.read(outlet)
            await self._set_clock()
            broker.sweeper.maintain(*resource_sets)
            for loop in (self._upkeep, *self._leads.values()):
                loop.start()
                exits.push_async_callback(loop.stop)
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await see_through(self._exits.aclose())

    async def _lead(self, intake: Intake) -> None:
        """Stand by for a moment, or read the source for as long as this bridge leads it."""
        topology = intake.topology
        if not (hold := await self._controls.try_lead(topology.inbox)):
            return await asyncio.sleep(_STANDBY_SECONDS)
        try:
            async with Probe(self._broker.inspecting) as probe:
                # The last leader's messages come first, and the broker may not have taken them back yet.
                # A queue that is too busy to answer gives None.
                while hold.held and (await probe.queue(topology.queue, trust_zero=True)).consumers != 0:
                    self._leads[intake].recovered()
                    await asyncio.sleep(_STANDBY_SECONDS)
            has_keys = False
            with suppress(Unsupported):
                has_keys = await self._keys.knows_topic(topology.topic, "")
            if hold.held:
                await intake.start(hold, has_keys=has_keys)
                self._leads[intake].recovered()
                self._follow(topology.topic)
                _log.info("This bridge now reads from %r, and any others stand by", topology.source)
                await intake.wait_while_leading(_STANDBY_SECONDS)
        finally:
            try:
                await see_through(intake.stop(self._broker.inbound.timeout if intake.leads else 0))
            finally:
                await hold.release()

    async def _keep_up(self) -> None:
        self.backlogs = await self._count_backlogs()
        await self._read_forwarders()
        self._upkeep.recovered()
        await asyncio.sleep(_UPKEEP_SECONDS)
        await self._set_clock()
        # A publisher that deletes and declares its exchange takes the binding with it.
        await self._broker.inbound.declare([one.topology.entrance for one in self._intakes], again=True)

    async def _count_backlogs(self) -> list[BridgeStats]:
        topology = self._broker.router.topology
        queues = [
            *(one.topology.queue for one in self._intakes),
            *(topology.name(o.to) for o in self._last_hops),
        ]
        try:
            async with Probe(self._broker.inspecting) as probe:
                look = partial(probe.queue, trust_zero=True)
                return [one for queue in queues if (one := await count_bridge(look, topology, queue))]
        except MqdelayError:
            return []

    async def _read_forwarders(self) -> None:
        """Those that adapters and `?exchange=` clients use for these exchanges. AMQP cannot list them."""
        if time.monotonic() < self._next_listing_at:
            return
        try:
            names = await list_queues(self._broker.management, stats=False)
        except NoManagement as reason:
            _log.debug("The bridge cannot look for forwarders: %s", reason)
            self._next_listing_at = time.monotonic() + _LIST_AFTER_FAILURE_SECONDS
            return
        prefix = self._broker.router.topology.name("")
        for name in names:
            forwarder = Forwarder.parse(name.removeprefix(prefix)) if name.startswith(prefix) else None
            hop = forwarder and self._last_hops.get(Forwarder(forwarder.exchange, bridged=True))
            if forwarder and hop and not forwarder.drop_unroutable:
                with suppress(ConfigurationError):  # The broker goes on forwarding them.
                    await hop.read(forwarder)

    async def _set_clock(self) -> None:
        try:
            if self._intakes:
                await self._clock.set()
            self._clock_outage.end()
        except MqdelayError as error:
            self._clock_outage.begin(error)


def _send_keyed(envelope: Envelope) -> Awaitable[None]:
    assert isinstance(envelope, KeyedEnvelope)
    return envelope.send(envelope.key_version)
