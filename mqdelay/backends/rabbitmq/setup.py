"""`mqdelay setup`: all that the clients of one URL could ever declare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mqdelay._errors import Unsupported
from mqdelay.backends.rabbitmq.backend import RabbitBackend
from mqdelay.backends.rabbitmq.definitions import definitions
from mqdelay.backends.rabbitmq.keys.ledger import IDENTITY, StreamLedger
from mqdelay.backends.rabbitmq.topology import Part
from mqdelay.backends.seam import Inbox


@dataclass(frozen=True, slots=True)
class RabbitSetup:
    backend: RabbitBackend
    forwarding: Sequence[Part]
    """What an adapter or a bridge needs besides."""

    def setup_script(self, inboxes: Sequence[Inbox], topics: Sequence[str]) -> str:
        if not self.backend.forwarder and not isinstance(self.backend.ledger, StreamLedger):
            raise Unsupported("with ?keys=, the broker's objects depend on the key store: leave out --print")
        return definitions([*self._parts(inboxes, topics, IDENTITY), *self.forwarding], self.backend.vhost)

    async def set_up(self, inboxes: Sequence[Inbox], topics: Sequence[str]) -> None:
        link = self.backend.outbound
        key_store = IDENTITY if self.backend.forwarder else await self.backend.ledger.identity()
        for part in [*self._parts(inboxes, topics, key_store), *self.forwarding]:
            await link.persist(partial(link.declare, [part]))
        await self.backend.declare(inboxes)

    def _parts(self, inboxes: Sequence[Inbox], topics: Sequence[str], key_store: str) -> list[Part]:
        topology, parts = self.backend.router.topology, self.backend.router.all_parts()
        if inboxes:
            self.backend.refuse_if_publish_only()
        if forwarder := self.backend.forwarder:
            return [*parts, *(replace(forwarder, topic=topic).part(topology) for topic in topics)]
        topics = list(dict.fromkeys([*topics, *(inbox.topic for inbox in inboxes)]))
        parts += [*map(topology.inbox, inboxes), *map(topology.unclaimed, topics)]
        if key_store == IDENTITY:
            parts += map(topology.key_stream, topics)
        return [*parts, topology.key_store(key_store)] if topics else parts
