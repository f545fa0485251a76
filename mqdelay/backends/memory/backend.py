import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend, Guarantees, Settings
from mqdelay._contract.delivery import Delivery
from mqdelay._contract.schedule import Place, Waiting
from mqdelay._contract.setup import DeclaringSetup
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import ConfigurationError
from mqdelay.backends.memory.admin import MemoryAdmin
from mqdelay.backends.memory.controls import MemoryControls
from mqdelay.backends.memory.store import Copy, Store
from mqdelay.backends.memory.subscription import MemoryDelivery, MemorySubscription
from mqdelay.backends.memory.timers import Agenda, Heap
from mqdelay.backends.memory.wheel import TICK_MS, Wheel


class MemoryKeys:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def publish(self, envelope: Envelope) -> Waiting | None:
        assert envelope.key is not None
        with self._store.lock:
            if envelope.replace:
                self._store.withdraw(envelope.topic, envelope.key)
            elif first := self._store.waiting_under(envelope.topic, envelope.key):
                return Waiting.of(first.envelope)
            self._store.add(envelope, None, self._clock.wait_until(envelope.due_ms))
        return None

    async def get(self, topic: str, key: str) -> Waiting | None:
        with self._store.lock:
            copy = self._store.waiting_under(topic, key)
        return Waiting.of(copy.envelope) if copy else None

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        with self._store.lock:
            if not (copy := self._store.waiting_under(topic, key)):
                return None
            moved = replace(copy.envelope, due_ms=due_ms, first_due_ms=None)
            self._store.delete(copy)
            self._store.add(moved, None, self._clock.wait_until(due_ms))
        return Waiting.of(moved)

    async def cancel(self, topic: str, key: str) -> None:
        with self._store.lock:
            self._store.withdraw(topic, key)

    async def cancel_prefix(self, topic: str, prefix: str) -> None:
        steps = self._store.withdraw_prefix(topic, prefix)
        try:
            while True:
                with self._store.lock:
                    if not next(steps, False):
                        return
                await asyncio.sleep(0)
        finally:
            with self._store.lock:
                steps.close()

    async def starting_with(self, topic: str, prefix: str) -> set[str]:
        with self._store.lock:
            return {key for keys in self._store.keys_starting(topic, prefix) for key in keys}

    async def knows_topic(self, topic: str, key: str) -> bool:
        store = self._store
        with store.lock:
            topics = {inbox.topic for inbox in store.ready} | {copy.envelope.topic for copy in store.waiting}
            return topic in topics or bool(store.parked.get(topic))

    async def is_current(self, delivery: Delivery) -> bool:
        assert isinstance(delivery, MemoryDelivery)
        return not delivery.copy.withdrawn


class MemorySchedule:
    note = None

    def __init__(self, store: Store) -> None:
        self._store = store

    async def topics(self) -> Sequence[str]:
        with self._store.lock:
            return list(self._store.by_time())

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        """There is nothing to read."""

    async def waiting(
        self, topic: str, within_ms: int | None, limit: int | None, after: Place
    ) -> list[Waiting]:
        with self._store.lock:
            if (heap := self._store.by_time().get(topic)) is None:
                return []
            now_ms = self._store.now_ms()
            until_ms = math.inf if within_ms is None else now_ms + within_ms
            after = max(after, (now_ms + 1, ""))
            placed = (((copy.wake_ms, f"{arrival:016}"), copy) for arrival, copy in heap.in_order())
            ahead = (Waiting.of(copy.envelope, copy.group, place) for place, copy in placed if place > after)
            return list(islice(takewhile(lambda each: each.place[0] <= until_ms, ahead), limit))


class MemoryBackend:
    subscription_type = MemorySubscription

    def __init__(self, store: Store, clock: Clock, precision_ms: int = 1) -> None:
        self.guarantees = Guarantees(durable=False, in_process=True, precision_ms=precision_ms)
        self.keys = MemoryKeys(store, clock)
        self.schedule = MemorySchedule(store)
        self._controls = MemoryControls(store)
        self.admin = MemoryAdmin(store, clock)
        self.setup = DeclaringSetup(self.declare)
        self.store = store
        self.subscriptions: list[MemorySubscription] = []
        self._clock = clock

    @property
    def controls(self) -> MemoryControls:
        return self._controls

    async def declare(self, inboxes: Sequence[Inbox]) -> None:
        with self.store.lock:
            for inbox in inboxes:
                self.store.declare(inbox)

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        with self.store.lock:
            self.store.add(envelope, None, self._clock.wait_until(envelope.due_ms))
        stored: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        stored.set_result(None)
        return stored

    async def subscribe(
        self, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> MemorySubscription:
        subscription = self.subscription_type(self.store, self._clock, inbox, capacity, deliver)
        self.subscriptions.append(subscription)
        return subscription

    async def close(self) -> None:
        while self.subscriptions:
            await self.subscriptions.pop().close()


_stores: dict[tuple[str, str], Store] = {}


def open_backend(address: Address, settings: Settings) -> Backend:
    if address.base_url.rstrip("/") != "memory:":
        raise ConfigurationError("memory:// takes no host or path: keep stores apart with ?namespace=")
    timer = address.take_choice("timer", ["heap", "wheel"])
    timers: Agenda[Copy] = Wheel(_monotonic_ms()) if timer == "wheel" else Heap()
    store = _stores.setdefault((settings.namespace, timer), Store(timers, _monotonic_ms))
    return MemoryBackend(store, settings.clock, precision_ms=TICK_MS if timer == "wheel" else 1)


def _monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000
