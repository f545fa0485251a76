import asyncio
from collections.abc import Callable, Sequence

from mqdelay._contract.delivery import Delivery
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay.backends.memory.store import Copy, Store


class MemoryDelivery:
    __slots__ = ("_clock", "_settled", "_store", "copy", "envelope", "fingerprint", "held", "interruptions")

    def __init__(self, copy: Copy, store: Store, clock: Clock, settled: Callable[[Copy], None]) -> None:
        self.copy = self.fingerprint = copy
        self.envelope = copy.envelope
        self.interruptions = copy.interruptions
        self.held = True
        self._store = store
        self._clock = clock
        self._settled = settled

    def ack(self) -> None:
        self._settle(None)

    async def replace(self, successor: Envelope) -> None:
        self._settle(successor)

    def _settle(self, successor: Envelope | None) -> None:
        if not self.held:
            return
        self.held = False
        with self._store.lock:
            if successor is None:
                self._store.delete(self.copy)
            else:
                self._store.replace(self.copy, successor, self._clock.wait_until(successor.due_ms))
        self._settled(self.copy)


class MemorySubscription:
    """Sleeps until the next message is due, or the store says that something has changed."""

    healthy = True

    def __init__(
        self, store: Store, clock: Clock, inbox: Inbox, capacity: int, deliver: Callable[[Delivery], None]
    ) -> None:
        self.held: dict[Copy, MemoryDelivery] = {}
        self._store = store
        self._clock = clock
        self._inbox = inbox
        self._capacity = capacity
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._woken = False
        with store.lock:
            store.declare(inbox)
            store.listeners[self.wake] = inbox
        self.wake()

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self.wake()

    def keep_while_blocked(self, started: Callable[[], Sequence[Delivery]]) -> None:
        """Nothing is ever taken back."""

    async def regain(self, delivery: Delivery) -> None:
        """Nothing is ever lost."""

    async def stop(self) -> None:
        with self._store.lock:
            self._store.listeners.pop(self.wake, None)
        if self._timer:
            self._timer.cancel()

    async def close(self) -> None:
        await self.stop()
        with self._store.lock:
            while self.held:
                copy, delivery = self.held.popitem()
                delivery.held = False
                self._store.put_back(copy)

    def wake(self) -> None:
        """Safe on any thread."""
        if not self._woken and not self._loop.is_closed():
            self._woken = True
            self._loop.call_soon_threadsafe(self._fetch_and_sleep)

    def fetch(self) -> None:
        with self._store.lock:
            listening = self.wake in self._store.listeners
            copies = self._store.take(self._inbox, self._capacity - len(self.held)) if listening else []
        for copy in copies:
            self.held[copy] = delivery = MemoryDelivery(copy, self._store, self._clock, self._settled)
            self._deliver(delivery)

    def _fetch_and_sleep(self) -> None:
        self._woken = False
        if self._timer:
            self._timer.cancel()
        self.fetch()
        with self._store.lock:
            wake_ms = self._store.timers.next_wake_ms() if self.wake in self._store.listeners else None
        if wake_ms is not None:
            self._timer = self._loop.call_later(
                (wake_ms - self._store.now_ms()) / 1000, self._fetch_and_sleep
            )

    def _settled(self, copy: Copy) -> None:
        del self.held[copy]
        self.wake()
