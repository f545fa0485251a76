"""What waits in a store, read from its index by time."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from mqdelay._contract.schedule import Place, Waiting
from mqdelay._model.limits import MAX_DELAY_MS
from mqdelay.backends.leases import records
from mqdelay.backends.leases.store import BATCH_SIZE, Store


class StoreSchedule:
    note = None

    def __init__(self, store: Store) -> None:
        self._store = store

    async def topics(self) -> Sequence[str]:
        return await self._store.topics()

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        """The store has the index."""

    async def waiting(
        self, topic: str, within_ms: int | None, limit: int | None, after: Place
    ) -> list[Waiting]:
        groups = [inbox.group for inbox in await self._store.inboxes() if inbox.topic == topic]
        now_ms = await self._store.now_ms()
        until_ms = now_ms + (2 * MAX_DELAY_MS if within_ms is None else within_ms)
        copy = int(after[1]) if after[1].isdecimal() else 0
        start = max((after[0], copy), (now_ms + 1, 0))
        found = []
        for group in (None, *groups):
            found += await self._read(topic, group, start, until_ms, limit)
        return sorted(found, key=attrgetter("place"))[:limit]

    async def _read(
        self, topic: str, group: str | None, after: tuple[int, int], until_ms: int, limit: int | None
    ) -> list[Waiting]:
        found: list[Waiting] = []
        while (wanted := BATCH_SIZE if limit is None else min(BATCH_SIZE, limit - len(found))) and (
            page := await self._store.waiting(topic, group, after, until_ms, wanted)
        ):
            for wake_ms, copy, record in page:
                found.append(Waiting.of(records.decode(topic, record), group, (wake_ms, f"{copy:016}")))
            after = (page[-1].wake_ms, page[-1].copy)
        return found
