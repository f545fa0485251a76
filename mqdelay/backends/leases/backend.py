import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Guarantees, Settings
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.schedule import Waiting
from mqdelay._contract.setup import DeclaringSetup
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import ConfigurationError, MqdelayError
from mqdelay._runtime.batching import Batcher
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.reconnecting import reconnecting
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.leases import records
from mqdelay.backends.leases.admin import DeadLetter, StoreAdmin
from mqdelay.backends.leases.controls import ControlStore, StoreControls
from mqdelay.backends.leases.schedule import StoreSchedule
from mqdelay.backends.leases.standby import StandbyRenewer
from mqdelay.backends.leases.store import BATCH_SIZE, Lease, NewMessage, Store, topic_key
from mqdelay.backends.leases.subscription import LeasedDelivery, LeasedSubscription
from mqdelay.backends.leases.writer import Writer

_DEFAULT_LEASE = "10s"
_SHORTEST_LEASE_MS = 1000


class StoreKeys:
    """Withdrawing deletes a key's copies, so a copy is current for as long as it is held."""

    def __init__(self, store: Store, writer: Writer, settings: Settings) -> None:
        self._store = reconnecting(store, settings.timeout)
        self._holds = store.holds  # A worker tries again by itself.
        self._writer = writer
        self._timeout = settings.timeout
        self._clock = settings.clock
        self._checks = Batcher(self._check, "key checks", BATCH_SIZE)

    async def publish(self, envelope: Envelope) -> Waiting | None:
        if not envelope.replace:
            return await self._writer.offer(envelope)
        await self._writer.publish(envelope)
        return None

    async def get(self, topic: str, key: str) -> Waiting | None:
        await self._writer.catch_up(topic, key)
        stored = await self._store.find(topic, key)
        return stored and Waiting.of(records.decode(topic, stored.record))

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        async with deadline(self._timeout, "the store"):
            await self._writer.catch_up(topic, key)
            # It goes round again if a publish replaces the message between the two calls.
            while stored := await self._store.find(topic, key):
                moved = replace(records.decode(topic, stored.record), due_ms=due_ms, first_due_ms=None)
                wait_ms = self._clock.wait_until(due_ms)
                message = NewMessage(topic, topic_key(topic, key), wait_ms, records.encode(moved))
                if await self._store.reschedule(stored.copy, message):
                    return Waiting.of(moved)
        return None

    async def cancel(self, topic: str, key: str) -> None:
        await self._writer.cancel(topic, key)

    async def cancel_prefix(self, topic: str, prefix: str) -> None:
        await self._writer.cancel_prefix(topic, prefix, self._pages(topic, prefix))

    async def starting_with(self, topic: str, prefix: str) -> set[str]:
        return {key async for page in self._pages(topic, prefix) for key in page}

    async def knows_topic(self, topic: str, key: str) -> bool:
        if any(inbox.topic == topic for inbox in await self._store.inboxes()):
            return True
        counts = await self._store.count_messages()
        return bool(counts.parked.get(topic)) or any(n for name, _, n in counts.waiting if name == topic)

    async def is_current(self, delivery: Delivery) -> bool:
        assert isinstance(delivery, LeasedDelivery | DeadLetter)
        async with deadline(self._timeout, "the store"):
            return await self._checks.submit(delivery.lease)

    async def close(self) -> None:
        await self._checks.close()

    async def _pages(self, topic: str, prefix: str) -> AsyncIterator[list[str]]:
        cursor = None
        while True:
            names, cursor = await self._store.keys_starting(topic_key(topic, prefix), cursor)
            if names:
                yield [name.removeprefix(topic_key(topic, "")) for name in names]
            if cursor is None:
                return

    async def _check(self, leases: list[Lease]) -> list[bool]:
        held = await self._holds(leases)
        return [lease in held for lease in leases]


class StoreBackend:
    def __init__(
        self, store: Store, controls: ControlStore, address: Address, settings: Settings, *, durable: bool
    ) -> None:
        self._lease_ms = address.take_duration_ms("lease", _DEFAULT_LEASE)
        if self._lease_ms < _SHORTEST_LEASE_MS:
            raise ConfigurationError("?lease= must be at least 1s, to leave time for renewing it")
        self._store = store
        self._reconnecting = reconnecting(store, settings.timeout)
        self._settings = settings
        self._writer = Writer(store, settings)
        self._subscriptions: list[LeasedSubscription] = []
        self._listener = BackgroundLoop(
            "wake-ups", self._listen, outage="Wake-ups are down, so short delays may be a few seconds late"
        )
        self._standby = StandbyRenewer(store, self._lease_ms, lambda: self._subscriptions)
        self.guarantees = Guarantees(durable=durable, precision_ms=1)
        self.keys = StoreKeys(store, self._writer, settings)
        self.schedule = StoreSchedule(self._reconnecting)
        self.controls = StoreControls(controls, settings.timeout, self._listener)
        self.setup = DeclaringSetup(self.declare)
        self.admin = StoreAdmin(self._reconnecting, settings.clock)

    async def declare(self, inboxes: Sequence[Inbox]) -> None:
        if not inboxes:
            await self._reconnecting.connect()
        while inboxes and not await self._reconnecting.declare_some(inboxes):
            pass

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        return self._writer.publish(envelope)

    async def subscribe(
        self, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> LeasedSubscription:
        await self._reconnecting.check_wake_ups()
        await self.declare([inbox])
        subscription = LeasedSubscription(
            self._store, self._settings, self._lease_ms, inbox, capacity, deliver
        )
        self._subscriptions = [subscription, *(other for other in self._subscriptions if not other.closed)]
        self._listener.start()
        self._standby.start()
        return subscription

    async def close(self) -> None:
        await self._writer.close()
        await self._listener.stop()
        await asyncio.gather(*(subscription.close() for subscription in self._subscriptions))
        self._standby.stop()
        await self.keys.close()
        await self.controls.close()
        await self._store.close()

    async def _listen(self) -> None:
        def notify(topic: str | None, wait_ms: int) -> None:
            self._listener.recovered()
            self._notify(topic, wait_ms)

        try:
            await self._store.listen(notify)
        except MqdelayError:
            self._notify(None, 0)
            raise

    def _notify(self, topic: str | None, wait_ms: int) -> None:
        self.controls.notify(topic, wait_ms)
        for subscription in self._subscriptions:
            if topic in (None, subscription.inbox.topic):
                subscription.expect(wait_ms)
