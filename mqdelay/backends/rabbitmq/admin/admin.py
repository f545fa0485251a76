import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from mqdelay._contract.admin import Finding, KeptTally, Stats
from mqdelay._contract.delivery import Delivery
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import MqdelayError, Unsupported
from mqdelay._runtime.lanes import in_lanes
from mqdelay.backends.rabbitmq.admin.canary import time_round_trip
from mqdelay.backends.rabbitmq.admin.dead_letters import read_dead, why_hidden
from mqdelay.backends.rabbitmq.admin.diagnosis import Diagnosis
from mqdelay.backends.rabbitmq.admin.groups import move_inbox, remove_inbox
from mqdelay.backends.rabbitmq.admin.kept import judge_kept, with_kept
from mqdelay.backends.rabbitmq.admin.release import KeptMessages
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.inspection import counts
from mqdelay.backends.rabbitmq.inspection.management import NoManagement
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.inspection.reading_lock import reading_lock
from mqdelay.backends.rabbitmq.topology.resources import to_dead, to_ready

_UNLISTED_TOTALS_SECONDS = 300
_OLD_TOTALS = "Without the management API, the numbers waiting and parked can be 5 minutes old"


class RabbitAdmin:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._connector = broker.inspecting
        self._management = broker.management
        self._topology = broker.router.topology
        self._totals: Stats | None = None
        self._totals_until = 0.0

    async def inboxes(self, named: Sequence[Inbox] = ()) -> Sequence[Inbox]:
        async with Probe(self._connector) as probe:  # If the broker is down, that is the error to give.
            if named:
                return [inbox for inbox in named if await self._may_exist(probe, inbox)]
            try:
                return counts.inboxes_among(self._topology, await counts.list_queues(self._management))
            except NoManagement as reason:
                raise Unsupported(counts.cannot_list_advice(reason)) from None

    async def _may_exist(self, probe: Probe, inbox: Inbox) -> bool:
        for name in (to_ready(inbox), to_dead(inbox)):
            if await probe.has_queue(self._topology.name(name)) is not False:
                return True
        return False

    async def stats(self, named: Sequence[Inbox] = (), estimate: bool = False) -> Stats:
        if estimate and self._totals and time.monotonic() < self._totals_until and not await self._can_list():
            stats = await self.glance(named)
            note = ". ".join(filter(None, [stats.note, _OLD_TOTALS]))
            return replace(stats, groups=stats.groups if named else None, note=note)
        stats = await self._count_all(named)
        if estimate and stats.parked is None and stats.waiting is not None:
            self._totals, self._totals_until = stats, time.monotonic() + _UNLISTED_TOTALS_SECONDS
        return stats

    async def _can_list(self) -> bool:
        try:
            await counts.list_queues(self._management, stats=False)
        except NoManagement:
            return False
        return True

    async def _count_all(self, named: Sequence[Inbox]) -> Stats:
        async with Probe(self._connector) as probe:
            stats = await counts.count_namespace(probe, self._management, self._topology, named)
            return await with_kept(stats, probe, self._management, self._topology)

    async def glance(self, named: Sequence[Inbox]) -> Stats:
        async with Probe(self._connector) as probe:
            if self._totals and time.monotonic() < self._totals_until:
                groups = [await counts.count_inbox(probe.queue, self._topology, inbox) for inbox in named]
                return replace(self._totals, groups=list(filter(None, groups)))
            stats = await counts.count_namespace(
                probe, self._management, self._topology, named, only_named=True
            )
        # With no list of queues every rung is asked for, and the broker logs an error for each unused one.
        if stats.parked is None:
            self._totals, self._totals_until = stats, time.monotonic() + _UNLISTED_TOTALS_SECONDS
        return stats

    async def settle_kept(self, exchange: str, keys: str, *, discard: bool) -> KeptTally:
        kept = KeptMessages(self._broker, exchange)
        return await kept.settle(keys, discard=discard)

    async def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Sequence[Delivery], None]:
        queue = self._topology.name(to_dead(inbox))
        async with Probe(self._connector) as probe:
            if await probe.has_queue(queue) is False:
                return
        reading = read_dead(self._connector, queue, inbox, self._broker.send, self._management)
        async with reading_lock(self._connector, self._topology, inbox), aclosing(reading) as pages:
            async for page in pages:
                yield page

    async def without_letters(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        empty = set()

        async def lane(remaining: Iterator[Inbox]) -> None:
            async with Probe(self._connector) as probe:
                for inbox in remaining:
                    queue = self._topology.name(to_dead(inbox))
                    # Another reader may be holding all of them, so only its lock makes a zero sure.
                    async with reading_lock(self._connector, self._topology, inbox):
                        is_zero = (await probe.queue(queue)).ready == 0
                    if is_zero and not await why_hidden(self._management, queue):
                        empty.add(inbox)

        with suppress(MqdelayError):  # A pass over the rest will say what is wrong.
            await in_lanes(inboxes, lane)
        return empty

    async def remove(self, inbox: Inbox) -> None:
        if await self.inboxes([inbox]):
            await remove_inbox(self._broker, inbox)

    async def move(self, inbox: Inbox, group: str) -> None:
        if await self.inboxes([inbox]):
            await move_inbox(self._broker, inbox, Inbox(group, inbox.topic))

    async def diagnose(self) -> Sequence[Finding]:
        async with Probe(self._connector) as probe:
            diagnosis = Diagnosis(probe, self._broker)
            return [*await diagnosis.run(), *await judge_kept(probe, self._management, self._topology)]

    async def round_trip(self, canary: Envelope, delay_ms: int, timeout: float) -> float:
        return await time_round_trip(self._broker, canary, delay_ms, timeout)
