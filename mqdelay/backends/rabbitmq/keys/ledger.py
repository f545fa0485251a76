"""The `Ledger` on a namespace's streams."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import count

from mqdelay._contract.ledger import NEVER, Entry, Record
from mqdelay._model.clock import Clock
from mqdelay._model.periodic import JOB_PREFIX
from mqdelay.backends.ledger.rules import tick_time
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.log import Links, Log
from mqdelay.backends.rabbitmq.keys.records import encode
from mqdelay.backends.rabbitmq.keys.stream import KeyStream
from mqdelay.backends.rabbitmq.topology.resources import StreamKind, Topology

IDENTITY = "stream"


class StreamLedger:
    """Unless it `may_create` streams, it only checks messages against those that exist."""

    def __init__(
        self,
        topology: Topology,
        links: Links,
        clock: Clock,
        *,
        may_create: bool,
        list_topics: Callable[[], Awaitable[Sequence[str]]],
    ) -> None:
        self._topology = topology
        self._links = links
        self._clock = clock
        self._may_create = may_create
        self._list_topics = list_topics
        self._serials = count(secrets.randbits(63))
        self._streams: dict[tuple[str, StreamKind], KeyStream] = {}

    @property
    def trouble(self) -> str | None:
        """Why a look-up may be slow to answer."""
        return next(filter(None, (stream.trouble for stream in self._streams.values())), None)

    def follow(self, topic: str) -> None:
        """For a worker's topics. See `KeyStream.follow`."""
        if self._may_create:
            self._stream(topic, "keys").follow()

    async def identity(self) -> str:
        return IDENTITY

    async def write(self, topic: str, record: Record) -> str:
        kind, key, version = record.kind, record.key, record.version
        if version:
            written = encode(record)
        else:  # A new one starts with the time, as a hint of where in the stream it began.
            version = f"{self._clock.now_ms():011x}{next(self._serials):016x}"
            written = ((kind, key, version),)
        if kind == "cancel-prefix":
            for stream in self._streams_of(topic):
                await stream.writer.write(*written)
        else:
            await self._stream_for(topic, key).writer.write(*written)
        if kind == "cancel" and (former := await self._former_stream(topic, key)):
            await former.writer.write(*written)
        return version

    async def held_until(self, topic: str, key: str, version: str, *, patient: bool = True) -> int | None:
        known = await self._stream_for(topic, key).held_until(key, version, patient)
        if known is None and (former := await self._former_stream(topic, key)):
            # If it still counted there, it may have been published again here since.
            return NEVER if await former.held_until(key, version, patient) == NEVER else None
        return known

    async def entry(self, topic: str, key: str, *, to_act: bool = True) -> Entry | None:
        def find(index: KeyIndex) -> Entry | None:
            return index.state(key).entry(key)

        entry = await self._stream_for(topic, key).look_up(find, exact=to_act)
        if entry is None and (former := await self._former_stream(topic, key)):
            return await former.look_up(find, exact=to_act)
        return entry

    async def entries(self, topic: str, after: tuple[int, str], until_ms: int, limit: int) -> Sequence[Entry]:
        pages = [await stream.entries(after, until_ms, limit) for stream in self._streams_of(topic)]
        # Either page may be cut short, so together they are complete only as far as the one that ends first.
        end = min(((page[-1].due_ms, page[-1].key) for page in pages if page), default=after)
        found = (entry for page in pages for entry in page if (entry.due_ms, entry.key) <= end)
        return sorted(found, key=lambda entry: (entry.due_ms, entry.key))[:limit]

    async def topics(self) -> Sequence[str]:
        return await self._list_topics()

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        for stream in self._streams_of(topic):
            await stream.catch_up(progress)

    async def may_have(self, topic: str, key: str) -> bool:
        return await self._stream_for(topic, key).log.may_exist()

    async def close(self) -> None:
        await asyncio.gather(*(stream.close() for stream in self._streams.values()))

    async def _former_stream(self, topic: str, key: str) -> KeyStream | None:
        """For a tick, the stream where release 0.2.0 kept its records, if there is one."""
        if tick_time(topic, key) is None:
            return None
        stream = self._stream(topic, "keys")
        return stream if await stream.log.may_exist() else None

    def _streams_of(self, topic: str) -> list[KeyStream]:
        kinds: list[StreamKind] = ["keys", "ticks"] if topic.startswith(JOB_PREFIX) else ["keys"]
        return [self._stream(topic, kind) for kind in kinds]

    def _stream_for(self, topic: str, key: str) -> KeyStream:
        return self._stream(topic, "keys" if tick_time(topic, key) is None else "ticks")

    def _stream(self, topic: str, kind: StreamKind) -> KeyStream:
        if (topic, kind) not in self._streams:
            snapshots = self._log(topic, "snapshots") if kind == "keys" and self._may_create else None
            self._streams[topic, kind] = KeyStream(self._log(topic, kind), snapshots, self._clock)
        return self._streams[topic, kind]

    def _log(self, topic: str, kind: StreamKind) -> Log:
        resources = self._topology.key_stream(topic, kind)
        if not self._may_create:
            resources = replace(resources, declarations=())
        return Log(resources, self._topology.name(kind), topic, self._links)
