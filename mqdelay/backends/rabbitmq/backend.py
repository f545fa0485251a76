import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend, Settings
from mqdelay._contract.delivery import Delivery, Subscription
from mqdelay._contract.keys import Keys
from mqdelay._contract.ledger import MAX_KEYED_DELAY_MS
from mqdelay._contract.schedule import Schedule
from mqdelay._contract.setup import Forwarding
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import Unsupported
from mqdelay._model.limits import MAX_DELAY_MS
from mqdelay._runtime.batching import SharedCall
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.backends.ledger.keys import CheckOnlyKeys, LedgerKeys
from mqdelay.backends.rabbitmq.admin.admin import RabbitAdmin
from mqdelay.backends.rabbitmq.admin.groups import reclaim_retries
from mqdelay.backends.rabbitmq.admin.setup import RabbitSetup
from mqdelay.backends.rabbitmq.admin.startup import report_risks
from mqdelay.backends.rabbitmq.bridge.bridge import Bridge, KeyAccess
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.controls.controls import RabbitControls
from mqdelay.backends.rabbitmq.inspection import counts
from mqdelay.backends.rabbitmq.inspection.management import ADD_MANAGEMENT_OPTION, NoManagement
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.keys.ledger import StreamLedger
from mqdelay.backends.rabbitmq.keys.log import Links
from mqdelay.backends.rabbitmq.own_exchange import OwnExchange
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.resources import (
    TO_TOPICS,
    ResourceSet,
    UsersExchange,
)
from mqdelay.backends.rabbitmq.transport.delivery import RabbitDelivery
from mqdelay.backends.rabbitmq.transport.hosts import NO_STREAMS
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.subscription import QueueSubscription

_log = logging.getLogger("mqdelay")


class RabbitBackend:
    def __init__(self, address: Address, settings: Settings) -> None:
        self.broker = broker = Broker(address, settings)
        self._risk_report: asyncio.Task[None] | None = None
        self._own_exchange = OwnExchange(broker.forwarder, broker) if broker.forwarder else None
        self.admin = RabbitAdmin(broker)
        self.controls = RabbitControls(broker)

        needs_streams = not (settings.ledger or broker.forwarder)
        keys_refusal = NO_STREAMS if broker.is_amazon_mq and needs_streams else None
        self._streams = StreamLedger(
            broker.router.topology,
            Links(broker.inbound, broker.outbound, broker.publisher),
            broker.clock,
            may_create=not keys_refusal,
            list_topics=self._topics_with_keys,
        )
        self.ledger = settings.ledger or self._streams
        self.setup = RabbitSetup(broker, self.ledger, self.declare, takes_keys=not keys_refusal)
        self._ledger_keys = partial(
            LedgerKeys,
            self.ledger,
            settings,
            has_topic=self._has_topic,
            agree=self._agree_on_keys,
            has_agreement=SharedCall(self._has_agreed_on_keys),
            trouble=lambda: (
                broker.refusal_causes.latest() or broker.outbound.trouble or self._streams.trouble
            ),
        )
        self._schedule = keys = self._ledger_keys(publish=lambda envelope: broker.send(envelope, TO_TOPICS))
        self._keys = CheckOnlyKeys(keys, keys_refusal) if keys_refusal else keys

        guarantees = self.broker.router.strategy.guarantees
        # A worker waits again for what is left of a long delay; other consumers would get it early.
        longest_ms = guarantees.max_delay_ms if self.broker.forwarder else MAX_DELAY_MS
        self.guarantees = replace(
            guarantees,
            max_delay_ms=longest_ms,
            max_keyed_delay_ms=MAX_KEYED_DELAY_MS,
            keys_refusal=keys_refusal,
        )

    @property
    def keys(self) -> Keys:
        if self.broker.forwarder:
            raise Unsupported(
                "keys do not work with ?exchange=, since only a worker or a bridge can honour a cancel: "
                "publish through `mqdelay bridge`, with the header x-delay-key"
            )
        return self._keys

    @property
    def schedule(self) -> Schedule:
        if self.keys is not self._schedule:
            raise Unsupported(f"RabbitMQ can show only messages with a key, and {NO_STREAMS}")
        return self._schedule

    async def declare(self, inboxes: Sequence[Inbox]) -> None:
        if inboxes:
            self.broker.refuse_if_publish_only()
            inbound, router = self.broker.inbound, self.broker.router
            for resources in router.base:
                await inbound.retry(partial(inbound.declare, [resources], again=True))
            await inbound.declare_each([*map(router.topology.inbox, inboxes)], again=True)
            await reclaim_retries(inbound, router.topology, inboxes)
            return
        resource_sets = list(self.broker.router.base)
        if self.broker.forwarder and self.broker.forwarder.exchange:
            resource_sets.append(
                ResourceSet("the user's exchange", (UsersExchange(self.broker.forwarder.exchange),))
            )
        await self.broker.outbound.retry(lambda: self.broker.outbound.declare(resource_sets))

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        return (
            self._own_exchange.publish(envelope)
            if self._own_exchange
            else self.broker.send(envelope, TO_TOPICS)
        )

    async def subscribe(
        self, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> Subscription:
        def receive(received: Received) -> None:
            try:
                envelope = wire.to_envelope(
                    inbox.topic, received.properties, received.body, self.broker.clock.now_ms()
                )
            except wire.Unreadable as error:
                fields = {**inbox._asdict(), "message_id": received.properties.message_id}
                _log.error(
                    "A message in %s goes to dead letters as it is: %s", resources.name, error, extra=fields
                )
                received.reject()
            else:
                deliver(RabbitDelivery(envelope, received, inbox, self.broker.send))

        self.broker.refuse_if_publish_only()
        resources = self.broker.router.topology.inbox(inbox)
        reader = QueueSubscription(
            self.broker.inbound,
            [self.broker.router.topology.core, resources],
            resources.name,
            capacity,
            receive,
        )
        await reader.start()
        self.broker.sweeper.watch(reader, inbox)
        self._follow(inbox.topic)
        self._risk_report = self._risk_report or spawn(
            report_risks(self.broker.management, self.broker.router), "risks"
        )
        return reader

    def bridge(self, *forwardings: Forwarding) -> Bridge:
        def sending_by(publish: Callable[[Envelope], Awaitable[None]]) -> Keys:
            keys, refusal = self._ledger_keys(publish=publish), self.guarantees.keys_refusal
            return CheckOnlyKeys(keys, refusal) if refusal else keys

        return Bridge(self.broker, forwardings, self.controls, KeyAccess(sending_by, self._follow))

    async def close(self) -> None:
        await cancel_and_wait(self._risk_report)
        await self.controls.close()
        await self.broker.sweeper.close()
        await self._schedule.close()
        if self._own_exchange:
            await self._own_exchange.close()
        await self.broker.publisher.close()
        await self.broker.close()

    def _follow(self, topic: str) -> None:
        if self.ledger is self._streams:
            self._streams.follow(topic)

    async def _has_topic(self, topic: str) -> bool:
        """Each topic that has had a group has this queue."""
        async with Probe(self.broker.inspecting) as probe:
            return await probe.has_queue(self.broker.router.topology.unclaimed(topic).name) is not False

    async def _topics_with_keys(self) -> list[str]:
        try:
            queues = await counts.list_queues(self.broker.management, stats=False)
        except NoManagement as reason:
            raise Unsupported(
                f"AMQP cannot list topics, and {reason}. Name the topic, or {ADD_MANAGEMENT_OPTION}"
            ) from None
        topology = self.broker.router.topology
        return sorted(
            {*counts.suffixes(topology, "keys", queues), *counts.suffixes(topology, "ticks", queues)}
        )

    async def _has_agreed_on_keys(self) -> bool:
        async with Probe(self.broker.inbound) as probe:
            return await probe.has_exchange(self.broker.router.topology.name("keystore")) is True

    async def _agree_on_keys(self, identity: str) -> None:
        await self.broker.outbound.retry(
            lambda: self.broker.outbound.declare([self.broker.router.topology.key_store(identity)])
        )


def open_backend(address: Address, settings: Settings) -> Backend:
    return RabbitBackend(address, settings)
