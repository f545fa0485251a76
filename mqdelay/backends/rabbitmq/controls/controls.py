import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakSet

from pika import BasicProperties

from mqdelay._contract.controls import Pause
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import PublishError, Unavailable
from mqdelay._runtime.holding import Hold
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.controls.leads import HEARTBEAT_SECONDS, Leads
from mqdelay.backends.rabbitmq.controls.notes import Choose, Note, in_force, read_notes
from mqdelay.backends.rabbitmq.controls.watch import PauseWatch
from mqdelay.backends.rabbitmq.inspection.counts import list_queues
from mqdelay.backends.rabbitmq.inspection.management import NoManagement
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.topology.controls import PauseQueues, lead_queue
from mqdelay.backends.rabbitmq.topology.strategy import Route

_PERSISTENT = 2


class RabbitControls:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._topology = broker.router.topology
        self._leading = broker.inspecting.with_heartbeat(HEARTBEAT_SECONDS)
        self._leads = Leads(self._leading, self._topology)
        self._watches: WeakSet[PauseWatch] = WeakSet()

    async def pause(self, group: str, pause: Pause) -> None:
        queues, now_ms = PauseQueues(self._topology, group), self._broker.clock.now_ms()
        end_ms = None if pause.left_ms is None else now_ms + pause.left_ms
        note = Note(secrets.token_hex(8), pause.topic, end_ms, pause.throttled)

        def replaced(notes: Sequence[Note]) -> list[Note]:
            same = [other for other in notes if other.topic == note.topic and not other.throttled]
            has_lasted = note in same or (end_ms is not None and end_ms <= self._broker.clock.now_ms())
            return [other for other in same if other != note] if has_lasted else []

        if not pause.throttled:
            await self._wait_out_alarm(queues)
        await self._send(queues, queues.pauses, note)
        if not pause.throttled:
            await self._read(queues, replaced)
        async with Probe(self._broker.outbound) as probe:
            _, workers = await (await probe.channel()).count(queues.notices, self._broker.outbound.timeout)
        await asyncio.gather(*(self._send(queues, queues.notices, note) for _ in range(workers)))

    async def resume(self, group: str, topic: str | None) -> None:
        queues = PauseQueues(self._topology, group)
        if await self.may_know(group):
            await self._read(queues, lambda notes: [note for note in notes if topic in (None, note.topic)])

    async def pauses(self, group: str) -> Sequence[Pause]:
        queues = PauseQueues(self._topology, group)
        if not await self.may_know(group):
            return []
        return in_force(await self._read(queues), self._broker.clock.now_ms())

    async def watch(self, group: str, changed: Callable[[Sequence[Pause]], None]) -> PauseWatch:
        self._broker.refuse_if_publish_only()
        watch = PauseWatch(
            self._broker.inbound, PauseQueues(self._topology, group), self._broker.clock, changed
        )
        await watch.start()
        self._watches.add(watch)
        return watch

    async def try_lead(self, inbox: Inbox) -> Hold | None:
        return await self._leads.try_lead(inbox)

    async def led(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        names = {inbox: lead_queue(self._topology, inbox).name for inbox in inboxes}
        if not names:
            return set()
        with suppress(NoManagement):  # The broker logs each question about a queue that does not exist.
            listed = await list_queues(self._broker.management, stats=False)
            names = {inbox: name for inbox, name in names.items() if name in listed}
        async with Probe(self._broker.inspecting) as probe:
            return {inbox for inbox, name in names.items() if (await probe.queue(name)).consumers}

    async def may_know(self, group: str) -> bool:
        async with Probe(self._broker.inspecting) as probe:
            return await probe.has_queue(PauseQueues(self._topology, group).pauses) is not False

    async def remove(self, group: str) -> None:
        queues = PauseQueues(self._topology, group)
        async with Probe(self._broker.inspecting) as probe:
            for queue in (queues.pauses, queues.notices):
                await probe.call("queue_delete", queue)
        self._broker.outbound.forget_declarations()

    async def close(self) -> None:
        await asyncio.gather(self._leads.close(), *(watch.close() for watch in self._watches))
        await self._leading.close()

    async def _wait_out_alarm(self, queues: PauseQueues) -> None:
        """A pause that an alarm held up would arrive after it, and undo the resume that ended the alarm.

        These go nowhere. There are two, since the broker may let a connection's first publish through.
        """
        route = Route(queues.exchange, {}, (queues.resources,))
        for _ in range(2):
            try:
                await self._broker.publisher.publish("", b"", BasicProperties(), 0, lambda _: route)
            except PublishError as error:
                raise Unavailable(f"the pause was not stored: {self._broker.outbound.explain()}") from error

    async def _read(self, queues: PauseQueues, to_delete: Choose = lambda _: ()) -> list[Note]:
        return await read_notes(self._broker.inspecting, queues.pauses, self._broker.clock.now_ms, to_delete)

    def _send(self, queues: PauseQueues, queue: str, note: Note) -> asyncio.Future[None]:
        route = Route(queues.exchange, {}, (queues.resources,), mandatory=True)
        properties = BasicProperties(message_id=secrets.token_hex(8), delivery_mode=_PERSISTENT)
        return self._broker.publisher.publish(queue, note.encode(), properties, 0, lambda _: route)
