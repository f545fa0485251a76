from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncGenerator, Sequence

from mqdelay._contract.admin import TIME_LEFT_BOUNDS_MS, Finding, GroupStats, Stats
from mqdelay._contract.delivery import Delivery
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Inbox
from mqdelay.backends.memory.store import Store
from mqdelay.backends.memory.subscription import MemoryDelivery


class MemoryAdmin:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def inboxes(self, named: Sequence[Inbox] = ()) -> Sequence[Inbox]:
        with self._store.lock:
            return sorted(self._store.ready)

    async def stats(self, named: Sequence[Inbox] = (), estimate: bool = False) -> Stats:
        store = self._store
        with store.lock:
            store.promote()
            now_ms = store.now_ms()
            bands = Counter(
                bisect_left(TIME_LEFT_BOUNDS_MS[:-1], copy.wake_ms - now_ms) for copy in store.waiting
            )
            parked = {topic: len(copies) for topic, copies in store.parked.items() if copies}
            consumers = Counter(store.listeners.values())
            return Stats(
                waiting=len(store.waiting),
                waiting_by_topic=dict(Counter(copy.envelope.topic for copy in store.waiting)),
                waiting_by_time_left={bound: bands[band] for band, bound in enumerate(TIME_LEFT_BOUNDS_MS)},
                parked=sum(parked.values()),
                parked_by_topic=parked,
                groups=[
                    GroupStats(*inbox, len(store.ready[inbox]), len(store.dead[inbox]), consumers[inbox])
                    for inbox in sorted(store.ready)
                ],
            )

    async def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Sequence[Delivery], None]:
        with self._store.lock:
            copies = list(self._store.dead.get(inbox, {}))
        yield [MemoryDelivery(copy, self._store, self._clock, lambda _: None) for copy in copies]

    async def remove(self, inbox: Inbox) -> None:
        with self._store.lock:
            self._store.remove(inbox)

    async def move(self, inbox: Inbox, group: str) -> None:
        with self._store.lock:
            self._store.move(inbox, group)

    async def diagnose(self) -> Sequence[Finding]:
        return [
            Finding("warning", "memory:// loses its messages when the process ends", "Use a server's URL")
        ]
