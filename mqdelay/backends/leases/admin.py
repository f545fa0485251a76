from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from mqdelay._contract.admin import TIME_LEFT_BOUNDS_MS, Finding, Stats, judge_clock
from mqdelay._contract.delivery import Delivery
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._runtime.batching import Batcher
from mqdelay.backends.leases import records
from mqdelay.backends.leases.store import Copy, Lease, Request, Store, Successor
from mqdelay.backends.leases.subscription import to_successor

_TOLERABLE_SKEW_MS = 1000


class DeadLetter:
    interruptions = 0

    def __init__(
        self, copy: Copy, inbox: Inbox, clock: Clock, drops: list[Lease], replays: Batcher[Successor, None]
    ) -> None:
        self.envelope = records.decode(inbox.topic, copy.record)
        self.held = True
        self.fingerprint = copy.lease.copy
        self.lease = copy.lease
        self._replays = replays
        self._clock = clock
        self._drops = drops

    def ack(self) -> None:
        if self.held:
            self.held = False
            self._drops.append(self.lease)

    async def replace(self, successor: Envelope) -> None:
        if self.held:
            await self._replays.submit(to_successor(self.lease, successor, self._clock))
            self.held = False


class StoreAdmin:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock

    async def inboxes(self, named: Sequence[Inbox] = ()) -> Sequence[Inbox]:
        return sorted(await self._store.inboxes())

    async def stats(self, named: Sequence[Inbox] = (), estimate: bool = False) -> Stats:
        counts = await self._store.count_messages(estimate)
        by_topic: Counter[str] = Counter()
        by_time_left = dict.fromkeys(TIME_LEFT_BOUNDS_MS, 0)
        for topic, bound, count in counts.waiting:
            by_topic[topic] += count
            by_time_left[bound] += count
        return Stats(
            waiting=by_topic.total(),
            waiting_by_topic=dict(+by_topic),
            waiting_by_time_left=by_time_left,
            parked=sum(counts.parked.values()),
            parked_by_topic={topic: count for topic, count in counts.parked.items() if count},
            groups=sorted(counts.groups, key=lambda group: (group.group, group.topic)),
            estimated=counts.estimated,
        )

    async def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Sequence[Delivery], None]:
        until_ms, after = await self._store.now_ms(), (0, 0)
        drops: list[Lease] = []
        replays: Batcher[Successor, None] = Batcher(partial(self._replay, inbox), "replays")
        try:
            while batch := await self._store.dead_letters(inbox, after, until_ms):
                died_ms, last = batch[-1]
                after = died_ms, last.lease.copy
                yield [DeadLetter(copy, inbox, self._clock, drops, replays) for _, copy in batch]
                await self._drop(inbox, drops)
        finally:
            await replays.close()
            await self._drop(inbox, drops)

    async def remove(self, inbox: Inbox) -> None:
        while not await self._store.remove_some(inbox):
            pass

    async def move(self, inbox: Inbox, group: str) -> None:
        while not await self._store.move_some(inbox, group):
            pass

    async def diagnose(self) -> Sequence[Finding]:
        return [*await self._store.diagnose(), await self._compare_clocks()]

    async def _replay(self, inbox: Inbox, successors: list[Successor]) -> list[None]:
        await self._store.exchange(Request(inbox, successors=successors))
        return [None] * len(successors)

    async def _drop(self, inbox: Inbox, drops: list[Lease]) -> None:
        if drops:
            await self._store.exchange(Request(inbox, acks=drops))
            drops.clear()

    async def _compare_clocks(self) -> Finding:
        asked_ms = self._clock.now_ms()
        return judge_clock(await self._store.now_ms(), asked_ms, self._clock.now_ms(), _TOLERABLE_SKEW_MS)
