"""`mqdelay setup`: all that the clients of one URL could ever declare."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from mqdelay._contract.admin import Finding
from mqdelay._contract.ledger import Ledger
from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unsupported
from mqdelay.backends.rabbitmq.admin.replicas import Replicas
from mqdelay.backends.rabbitmq.bridge.topology import BridgeTopology, topic_of
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection.management import NoManagement
from mqdelay.backends.rabbitmq.keys.ledger import IDENTITY, StreamLedger
from mqdelay.backends.rabbitmq.topology.controls import control_resources
from mqdelay.backends.rabbitmq.topology.definitions import definitions
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder, kept_resources
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.transport.declaring import check_source


@dataclass(frozen=True, slots=True)
class RabbitSetup:
    broker: Broker
    ledger: Ledger
    declare: Callable[[Sequence[Inbox]], Awaitable[None]]
    takes_keys: bool

    def script(self, plan: Plan) -> str:
        if not self.broker.forwarder and not isinstance(self.ledger, StreamLedger):
            raise Unsupported("with ?keys=, the broker's objects depend on the key store: leave out --print")
        resource_sets = self._resource_sets(plan.inboxes, self._topics(plan), IDENTITY)
        resource_sets += control_resources(self.broker.router.topology, plan)
        return definitions([*resource_sets, *self._forwarding(plan)], self.broker.vhost)

    async def apply(self, plan: Plan) -> Sequence[Finding]:
        connector, forwarding = self.broker.outbound, self._forwarding(plan)
        for source in filter(None, (one.source for one in plan.forwardings)):
            await connector.retry(partial(check_source, connector, source))
        key_store = IDENTITY if self.broker.forwarder else await self.ledger.identity()
        resource_sets = self._resource_sets(plan.inboxes, self._topics(plan), key_store)
        resource_sets += control_resources(self.broker.router.topology, plan)
        for resources in self.broker.router.base:
            await connector.retry(partial(connector.declare, [resources]))
        await connector.declare_each(resource_sets)
        for resources in forwarding:
            await connector.retry(partial(connector.declare, [resources]))
        await self.declare(plan.inboxes)
        return await self._grow()

    def _forwarding(self, plan: Plan) -> list[ResourceSet]:
        """What an adapter or a bridge needs besides."""
        topology, resource_sets = self.broker.router.topology, list[ResourceSet]()
        for forwarding in plan.forwardings:
            forwarder = self.broker.forwarder_for(forwarding)
            outlet = Forwarder(forwarder.exchange, bridged=True)
            if forwarding.source is not None:
                bridge = BridgeTopology(topology, forwarding.source, outlet)
                resource_sets += [*bridge.resource_sets, bridge.clock]
            resource_sets += forwarder.setup_resources(topology, plan.topics)
            resource_sets += [outlet.resources(topology), kept_resources(topology, outlet.exchange)]
        return resource_sets

    def _topics(self, plan: Plan) -> list[str]:
        """A bridge's keys belong to a topic too."""
        sources = [one.source for one in plan.forwardings if one.source]
        return [*plan.topics, *map(topic_of, sources)]

    async def _grow(self) -> list[Finding]:
        """Give queues from before the cluster grew their replicas, and report what is left to do."""
        fetch = partial(Replicas.fetch, self.broker.management, self.broker.router.topology)
        findings = []
        try:
            if added := await (await fetch()).grow():
                findings.append(Finding("ok", f"Replicas added to quorum queues: {added:,}"))
        except NoManagement as reason:
            findings.append(Finding("unknown", f"Replicas were not checked or added: {reason}"))
        with suppress(NoManagement):
            if (verdict := (await fetch()).judge()).level != "ok":
                findings.append(verdict)
        return findings

    def _resource_sets(
        self, inboxes: Sequence[Inbox], topics: Sequence[str], key_store: str
    ) -> list[ResourceSet]:
        topology, resource_sets = self.broker.router.topology, self.broker.router.all_resources()
        if inboxes:
            self.broker.refuse_if_publish_only()
        if forwarder := self.broker.forwarder:
            return [*resource_sets, *forwarder.setup_resources(topology, topics)]
        topics = list(dict.fromkeys([*topics, *(inbox.topic for inbox in inboxes)]))
        resource_sets += [*map(topology.inbox, inboxes), *map(topology.unclaimed, topics)]
        if not self.takes_keys:  # Nor is a key store recorded, so ?keys= can be added later.
            return resource_sets
        if key_store == IDENTITY:
            resource_sets += (stream for topic in topics for stream in topology.key_streams(topic))
        return [*resource_sets, topology.key_store(key_store)] if topics else resource_sets
