import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend, Guarantees, Settings
from mqdelay._contract.controls import Controls
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.ledger import MAX_KEYED_DELAY_MS
from mqdelay._model.durations import to_ms
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import ConfigurationError, Unsupported
from mqdelay._runtime.lanes import for_each
from mqdelay.backends.ledger.keys import LedgerKeys
from mqdelay.backends.rocketmq.admin import RocketAdmin
from mqdelay.backends.rocketmq.keeper import Keeper
from mqdelay.backends.rocketmq.proxy import Proxy
from mqdelay.backends.rocketmq.publisher import Publisher
from mqdelay.backends.rocketmq.reader import NotSetUp, Reader
from mqdelay.backends.rocketmq.setup import RocketSetup
from mqdelay.backends.rocketmq.subscription import RocketSubscription
from mqdelay.backends.rocketmq.topology import Topology

_DEAD_LETTER_LEASE_SECONDS = 120


class RocketBackend:
    guarantees = Guarantees(durable=True, precision_ms=1000, max_keyed_delay_ms=MAX_KEYED_DELAY_MS)

    def __init__(self, proxy: Proxy, settings: Settings, lease_seconds: float) -> None:
        self._proxy = proxy
        self._lease_seconds = lease_seconds
        self._ledger = ledger = settings.ledger
        self._controls = settings.controls
        self._keys: LedgerKeys | None = None
        if ledger:
            self._keys = LedgerKeys(
                ledger,
                settings,
                publish=self.publish,
                has_topic=self._has_topic,
            )
        self._topology = Topology(settings.namespace)
        self._publisher = Publisher(proxy, self._topology, settings.clock)
        self._new_reader = partial(Reader, proxy, self._topology, self._publisher, settings.clock)
        self._subscriptions: WeakSet[RocketSubscription] = WeakSet()
        self._open_dead = partial(self._new_reader, lease_seconds=_DEAD_LETTER_LEASE_SECONDS, dead=True)
        self.setup = RocketSetup(self._topology, self._set_up)
        self.admin = RocketAdmin(proxy, self._topology, settings.clock, self._open_dead)

    @property
    def keys(self) -> LedgerKeys:
        if self._keys is None:
            raise Unsupported(
                "RocketMQ cannot take a message back, so keys need records kept beside it: add "
                "?keys=URL to every client's URL, naming a redis://, postgresql:// or sqlite:// store"
            )
        return self._keys

    @property
    def schedule(self) -> LedgerKeys:
        return self.keys

    @property
    def controls(self) -> Controls:
        if self._controls is None:
            raise Unsupported(
                "RocketMQ has no place for pauses and limits, so they need a store beside it: add "
                "?keys=URL to every client's URL, naming a redis://, postgresql:// or sqlite:// store"
            )
        return self._controls

    async def declare(self, inboxes: Sequence[Inbox]) -> None:
        """Only checks, since a proxy can create nothing."""
        await self._proxy.retry(partial(self._check, inboxes, ()))

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        return self._publisher.publish(envelope)

    async def subscribe(
        self, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> RocketSubscription:
        reader = self._new_reader(inbox, self._lease_seconds)
        brokers = await self._proxy.retry(reader.join)
        keeper = Keeper(self._proxy, inbox, self._open_dead)
        subscription = RocketSubscription(reader, keeper, brokers, capacity, deliver, self._proxy.timeout)
        self._subscriptions.add(subscription)
        return subscription

    async def close(self) -> None:
        try:
            await asyncio.gather(*(subscription.close() for subscription in self._subscriptions))
        finally:
            if self._keys:
                await self._keys.close()
            await self._publisher.close()
            if self._controls:
                await self._controls.close()
            await self._proxy.close()

    async def _set_up(self, inboxes: Sequence[Inbox], topics: Sequence[str]) -> None:
        if self._ledger:
            await self._ledger.identity()  # Connecting creates its tables.
        await self._proxy.retry(partial(self._check, inboxes, topics))

    async def _has_topic(self, topic: str) -> bool:
        return bool(await self._proxy.retry(partial(self._proxy.brokers_of, self._topology.topic(topic))))

    async def _check(self, inboxes: Sequence[Inbox], topics: Sequence[str]) -> None:
        await self._proxy.connect()
        names = map(self._topology.topic, topics)
        missing = [f"topic {name}" for name in names if not await self._proxy.brokers_of(name)]

        async def join(inbox: Inbox) -> None:
            reader = self._new_reader(inbox, self._lease_seconds)
            try:
                await reader.join()
            except NotSetUp as error:
                missing.append(error.what)
            await reader.close(self._proxy.timeout)

        await for_each(inboxes, join)
        if missing:
            raise NotSetUp(missing[0], self._topology.advice(inboxes, topics))


def open_backend(address: Address, settings: Settings) -> Backend:
    proxy = Proxy(address, settings)
    lease_ms = address.take_duration_ms("lease", "30s")
    if not to_ms("10s") <= lease_ms <= to_ms("12h"):
        raise ConfigurationError("?lease= must be from 10s to 12h, which is what RocketMQ allows")
    return RocketBackend(proxy, settings, lease_ms / 1000)
