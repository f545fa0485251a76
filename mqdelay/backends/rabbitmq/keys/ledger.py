"""The key ledger on RabbitMQ itself: a stream of records for each topic."""

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from pika import BasicProperties
from pydantic_core import to_json

from mqdelay._contract.keys import KeyUnverifiable
from mqdelay._contract.ledger import HORIZON_MS, NEVER, Entry
from mqdelay._model.clock import Clock
from mqdelay._model.errors import PublishError, Unavailable
from mqdelay._model.limits import DAY_MS
from mqdelay._runtime.batching import Batcher, SharedCall
from mqdelay._runtime.tasks import cancel_and_wait
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from mqdelay.backends.rabbitmq.keys.entries import EntryIndex
from mqdelay.backends.rabbitmq.keys.follower import Index, KeyFollower, StillReading
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.records import (
    BEGIN,
    CANCEL,
    COMMIT,
    DESCRIBE,
    MARK,
    MAX_RECORDS_PER_MESSAGE,
    MOVE,
    OFFER,
    POSTPONE,
    Record,
    record,
)
from mqdelay.backends.rabbitmq.sending.publisher import Publisher
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.topology.wire import PERSISTENT
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.hosts import NO_STREAMS

T = TypeVar("T")

IDENTITY = "stream"

# A version starts with its publisher's time, as a hint of where in the stream it began.
_VERSION = re.compile("([0-9a-f]{11})[0-9a-f]{16}")
_HINT_MARGIN_MS = 600_000
_PROGRESS_SECONDS = 0.1
# A message to a stream costs the broker far more than a record does.
_LINGER_SECONDS = 0.002


class KeyStream:
    """One topic's records. A worker reads only as far back as the messages that it meets.

    Look-ups read all of it, into an index of their own.
    """

    def __init__(
        self,
        topic: str,
        topology: Topology,
        connector: Connector,
        publisher: Publisher,
        clock: Clock,
        may_create: bool,
    ) -> None:
        self._topic = topic
        self._may_create = may_create
        self._resources = topology.key_stream(topic)
        if not may_create:
            self._resources = replace(self._resources, declarations=())
        self._route = Route(topology.name("keys"), {}, (self._resources,), mandatory=True)
        self._connector = connector
        self._publisher = publisher
        self._clock = clock
        self._records = Batcher(
            self._append, f"key records of {topic}", MAX_RECORDS_PER_MESSAGE // 2, _LINGER_SECONDS
        )
        self._looker: KeyFollower[EntryIndex] | None = None
        self._looked_from_ms = 0
        self._reopen_looker = SharedCall(self._open_looker)
        self._follower: KeyFollower[KeyIndex] | None = None
        self._followed_from_ms = 0
        self._reopening = asyncio.Lock()

    @property
    def trouble(self) -> str | None:
        looker = self._looker
        if not (looker and looker.is_open and looker.records_read) or looker.has_caught_up:
            return None
        return (
            f"this client is still reading {self._resources.name} ({looker.records_read:,} records so far). "
            "Keep it and try again, or keep keys in a store with ?keys=, which needs no such read"
        )

    def write(self, *records: Record) -> asyncio.Future[None]:
        """One record, or two that go into one message."""
        return self._records.submit(records)

    async def look_up(self, query: Callable[[EntryIndex], T], *, fresh: bool = True) -> T | None:
        """None if there is no stream. Unless it is `fresh`, the index may lack the latest records."""

        async def attempt() -> T | None:
            if not (looker := await self._follow_all()):
                return None
            if fresh:
                await looker.catch_up()
            return looker.ask(query)

        return await self._connector.retry(attempt)

    async def catch_up(self, progress: Callable[[int], object] | None) -> None:
        if not (looker := await self._connector.retry(self._follow_all)) or looker.has_caught_up:
            return

        async def read() -> None:
            while not looker.has_caught_up:
                with suppress(StillReading):
                    await looker.catch_up()

        reading, reported = asyncio.ensure_future(read()), 0
        try:
            while not reading.done():
                await asyncio.wait([reading], timeout=_PROGRESS_SECONDS)
                if progress:
                    progress(looker.records_read - reported)
                reported = looker.records_read
            reading.result()
        finally:
            await cancel_and_wait(reading)

    async def held_until(self, key: str, version: str) -> int:
        if hint := _VERSION.fullmatch(version):
            # A publisher's clock may be wrong, so only the whole stream can say that a record is gone.
            for since_ms in (min(int(hint[1], 16), self._clock.now_ms()) - _HINT_MARGIN_MS, 0):
                if (until_ms := await self._look_since(max(0, since_ms), key, version)) is not None:
                    return until_ms
        raise KeyUnverifiable(
            f"{self._resources.name} no longer has its record; they last {HORIZON_MS // DAY_MS} days"
        )

    async def may_exist(self) -> bool:
        async with Probe(self._connector) as probe:
            return await probe.has_queue(self._resources.name) is not False

    async def close(self) -> None:
        for follower in (self._follower, self._looker):
            if follower:
                await follower.close()
        await self._records.close()

    async def _append(self, writes: list[tuple[Record, ...]]) -> list[None]:
        records = [each for write in writes for each in write]
        version = records[0][2].partition(" ")[0]
        properties = BasicProperties("application/json", delivery_mode=PERSISTENT, message_id=version)
        try:
            await self._publisher.publish(self._topic, to_json(records), properties, 0, lambda _: self._route)
        except PublishError as error:
            raise Unavailable(f"cannot write to {self._resources.name}: {error.reason}") from None
        return [None] * len(writes)

    async def _look_since(self, since_ms: int, key: str, version: str) -> int | None:
        while True:
            follower = await self._follow(since_ms)
            try:
                if follower.ask(lambda index: index.held_until(key, version)) == NEVER:
                    return NEVER  # No later record can undo that.
                await follower.catch_up()
                return follower.ask(lambda index: index.held_until(key, version))
            except Unavailable:
                if follower is self._follower:  # Otherwise another check has replaced it, to read more.
                    raise

    async def _follow(self, since_ms: int) -> KeyFollower[KeyIndex]:
        async with self._reopening:
            now_ms, old = self._clock.now_ms(), self._follower
            # Starting afresh once in a while lets the index forget, as the stream does.
            if old and old.is_open and now_ms - self._followed_from_ms < HORIZON_MS:
                if old.since_ms <= since_ms:
                    return old
                # Doubling the stretch keeps the number of times that it is read small.
                since_ms = max(0, min(since_ms, 2 * old.since_ms - now_ms))
            self._follower = None
            if old:
                await old.close()
            if not (self._may_create or await self.may_exist()):
                raise KeyUnverifiable(NO_STREAMS)
            self._follower = await self._start(since_ms, KeyIndex)
            self._followed_from_ms = now_ms
            return self._follower

    async def _follow_all(self) -> KeyFollower[EntryIndex] | None:
        return self._usable_looker() or await self._reopen_looker()

    def _usable_looker(self) -> KeyFollower[EntryIndex] | None:
        is_recent = self._clock.now_ms() - self._looked_from_ms < HORIZON_MS
        return self._looker if self._looker and self._looker.is_open and is_recent else None

    async def _open_looker(self) -> KeyFollower[EntryIndex] | None:
        if not self._usable_looker():
            old, self._looker = self._looker, None
            if old:
                await old.close()
            if await self.may_exist():
                self._looker = await self._start(0, EntryIndex)
                self._looked_from_ms = self._clock.now_ms()
        return self._looker

    async def _start(self, since_ms: int, new_index: Callable[[], Index]) -> KeyFollower[Index]:
        await self._connector.declare([self._resources], again=True)
        follower = KeyFollower(
            await self._connector.channel(),
            self._resources.name,
            since_ms,
            new_index(),
            lambda token: self.write((MARK, "", token)),
            self._connector.timeout,
        )
        try:
            await follower.start()
        except BaseException:
            await follower.close()
            raise
        return follower


class StreamLedger:
    """Unless it `may_create` streams, it only checks messages against those that exist."""

    def __init__(
        self,
        topology: Topology,
        connector: Connector,
        publisher: Publisher,
        clock: Clock,
        *,
        may_create: bool,
        list_topics: Callable[[], Awaitable[Sequence[str]]],
    ) -> None:
        self._list_topics = list_topics
        self._new_stream = partial(
            KeyStream,
            topology=topology,
            connector=connector,
            publisher=publisher,
            clock=clock,
            may_create=may_create,
        )
        self._clock = clock
        self._streams: dict[str, KeyStream] = {}

    @property
    def trouble(self) -> str | None:
        """Why a look-up may be slow to answer."""
        return next(filter(None, (stream.trouble for stream in self._streams.values())), None)

    async def identity(self) -> str:
        return IDENTITY

    async def begin(self, topic: str, key: str) -> str:
        version = self._new_version()
        await self._stream(topic).write((BEGIN, key, version))
        return version

    def began_ms(self, version: str) -> int:
        return int(version[:11], 16)

    async def commit(self, topic: str, entry: Entry) -> None:
        key, version, id, due_ms = entry
        await self._stream(topic).write((COMMIT, key, version), record(DESCRIBE, key, version, due_ms, id))

    async def offer(self, topic: str, entry: Entry, now_ms: int) -> Entry | None:
        key, version, id, due_ms = entry
        await self._stream(topic).write(record(OFFER, key, version, due_ms, now_ms, id))
        return await self._stream(topic).look_up(lambda index: index.refusal(version))

    async def postpone(self, topic: str, key: str, version: str, due_ms: int) -> int:
        stream = self._stream(topic)
        await stream.write(record(POSTPONE, key, version, due_ms))
        known_ms = await stream.look_up(lambda index: index.held_until(key, version), fresh=False)
        return max(due_ms, known_ms or 0)

    async def move(self, topic: str, entry: Entry) -> None:
        await self._stream(topic).write(record(MOVE, entry.key, entry.version, entry.due_ms))

    async def cancel(self, topic: str, key: str) -> None:
        await self._stream(topic).write((CANCEL, key, self._new_version()))

    async def held_until(self, topic: str, key: str, version: str) -> int:
        return await self._stream(topic).held_until(key, version)

    async def entry(self, topic: str, key: str) -> Entry | None:
        return await self._stream(topic).look_up(lambda index: index.entry(key))

    async def entries(self, topic: str, after: tuple[int, str], until_ms: int, limit: int) -> Sequence[Entry]:
        return await self._stream(topic).look_up(lambda index: index.entries(after, until_ms, limit)) or []

    async def topics(self) -> Sequence[str]:
        return await self._list_topics()

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        await self._stream(topic).catch_up(progress)

    async def may_have(self, topic: str, key: str) -> bool:
        return await self._stream(topic).may_exist()

    async def close(self) -> None:
        for stream in self._streams.values():
            await stream.close()

    def _new_version(self) -> str:
        return f"{self._clock.now_ms():011x}{secrets.token_hex(8)}"

    def _stream(self, topic: str) -> KeyStream:
        if topic not in self._streams:
            self._streams[topic] = self._new_stream(topic)
        return self._streams[topic]
