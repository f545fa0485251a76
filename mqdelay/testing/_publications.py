"""What has been published to a virtual store, and keys that answer as a real backend's would."""

from typing import Any

from mqdelay._client.answers import to_pending
from mqdelay._contract.schedule import Waiting
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope
from mqdelay._model.pending import Pending
from mqdelay._model.periodic import tick_id
from mqdelay._model.topic import Topic, as_topic
from mqdelay.backends.memory.backend import MemoryKeys
from mqdelay.backends.memory.store import Store
from mqdelay.testing._like import Like


class Publications:
    def __init__(self, clock: Clock) -> None:
        self.topics: dict[str, Topic[Any]] = {}
        """To read bodies with. An envelope has only its topic's name."""
        self.keyed_at_ms: dict[tuple[str, str], int] = {}
        self._clock = clock
        self._stored: list[Waiting] = []

    def note_topic(self, topic: Topic[Any] | str) -> None:
        if isinstance(topic, Topic) and topic.type is not Any:
            self.topics[topic.name] = topic

    def add(self, envelope: Envelope) -> None:
        if envelope.key is not None:
            self.keyed_at_ms[envelope.topic, envelope.key] = self._clock.now_ms()
            if envelope.id == tick_id(envelope.topic, envelope.key):  # The worker's own doing.
                return
        self._stored.append(Waiting.of(envelope))

    def listed(self) -> list[Pending[Any]]:
        return [to_pending(one, self.topics.get(one.topic) or as_topic(one.topic)) for one in self._stored]


class VirtualKeys(MemoryKeys):
    def __init__(self, store: Store, clock: Clock, like: Like, publications: Publications) -> None:
        super().__init__(store, clock)
        self._like = like
        self._publications = publications

    async def publish(self, envelope: Envelope) -> Waiting | None:
        if (kept := await super().publish(envelope)) is None:
            self._publications.add(envelope)
        return kept

    async def get(self, topic: str, key: str) -> Waiting | None:
        self._like.check_keys()
        waiting = await super().get(topic, key)
        return waiting and self._like.shown(waiting)

    async def reschedule(self, topic: str, key: str, due_ms: int) -> Waiting | None:
        if waiting := await self.get(topic, key):
            self._like.check_move(waiting, due_ms, self._publications.keyed_at_ms[topic, key])
        return await super().reschedule(topic, key, due_ms)

    async def cancel(self, topic: str, key: str) -> None:
        self._like.check_keys()
        await super().cancel(topic, key)

    async def cancel_prefix(self, topic: str, prefix: str) -> None:
        """In one step, since a captured outbox's writes are applied with no event loop."""
        self._like.check_keys()
        with self._store.lock:
            list(self._store.withdraw_prefix(topic, prefix))
