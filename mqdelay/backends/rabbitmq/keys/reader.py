"""Following a key stream into an index, through reconnects."""

import asyncio
import logging
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pydantic_core import ValidationError

from mqdelay._model.clock import Clock, to_datetime
from mqdelay._model.errors import MqdelayError, Unavailable
from mqdelay._runtime.batching import Batcher
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.backends.rabbitmq.keys.index import KeyIndex, checksum
from mqdelay.backends.rabbitmq.keys.log import Item, Log
from mqdelay.backends.rabbitmq.keys.snapshots import Snapshots
from mqdelay.backends.rabbitmq.keys.writer import Goal, Writer
from mqdelay.backends.rabbitmq.transport.connection import Channel

T = TypeVar("T")

_log = logging.getLogger("mqdelay")

# pika parses all that has arrived in one go, so a small window keeps the event loop responsive.
_PREFETCH = 200
_SECONDS_AT_A_TIME = 0.003
# The work of reading is counted in records, and a message takes as long as this many.
_WORK_PER_MESSAGE = 8
_LEAST_WORK_TO_SAVE = 2000
_SECONDS_BETWEEN_SAVES = 1.0
_WORK_TO_START_AFRESH = 5_000_000


class KeyReader:
    """Reads from `since_ms` if that is given. Otherwise it reads all, starting at a snapshot if it can."""

    def __init__(
        self, log: Log, writer: Writer, clock: Clock, snapshots: Snapshots | None = None, since_ms: int = 0
    ) -> None:
        self.since_ms = since_ms
        self.records_read = 0
        self.is_ready = False
        """It has reached the end of the stream since it began its index."""
        self.reading_since: float | None = None
        """When it began on the records themselves, by the monotonic clock."""
        self.packing = asyncio.Lock()
        """Held while the index is frozen."""
        self._log = log
        self._writer = writer
        self._clock = clock
        self._snapshots = snapshots
        self._index = KeyIndex(clock)
        self._following: asyncio.Task[None] | None = None
        self._channel: Channel | None = None
        self._failure: MqdelayError = Unavailable("the client was closed")
        self._is_closed = False
        self._progress = asyncio.Event()
        self._read_at = 0.0
        self._barriers = {
            exact: Batcher[None, None](partial(self._pass_barrier, exact), f"end of {log.name}", 100_000)
            for exact in (False, True)
        }
        self._trusts_snapshots = True
        self._unsaved_work: float = 0
        self._work_since_ready = 0
        self._jitter = random.uniform(1, 1.5)  # So that one reader saves for all.
        self._saver: asyncio.Task[None] | None = None
        self._saving = asyncio.Lock()

    @property
    def is_following(self) -> bool:
        return self._following is not None and not self._following.done()

    @property
    def is_busy(self) -> bool:
        """Records are coming in, as opposed to the broker being slow to answer."""
        return time.monotonic() - self._read_at < 0.2

    def catch_up(self, *, exact: bool) -> asyncio.Future[None]:
        """Read to the end of the stream. It has no deadline for as long as records keep coming."""
        return self._barriers[exact].submit(None)

    def ask(self, query: Callable[[KeyIndex], T]) -> T:
        """Call it only while the reader `is_ready`."""
        try:
            return query(self._index)
        except sqlite3.Error as error:
            raise _no_room(error) from error

    async def close(self) -> None:
        self._is_closed = True
        for barrier in self._barriers.values():
            await barrier.close()
        # A command that has had to read much leaves a snapshot for the next one.
        await asyncio.sleep(0)
        with suppress(TimeoutError):
            async with asyncio.timeout(self._log.connector.timeout), self._saving:
                pass
        await cancel_and_wait(self._following, self._saver)
        self.is_ready = False
        self._index.close()

    async def _pass_barrier(self, exact: bool, callers: list[None]) -> list[None]:
        if self._is_closed:
            raise Unavailable("the client was closed")
        if not self.is_following:
            self._following = spawn(self._follow(), f"reader of {self._log.name}")
        await self._reach(lambda _: self._channel is not None)
        has_own = self._writer.has_own()
        if not exact:
            await self._reach(await self._writer.end_without_writing())
        if exact or not has_own(self._index):
            await self._reach(await self._writer.exact_end())
        self.is_ready = True
        self._save_if_due()
        return callers

    async def _reach(self, goal: Goal) -> None:
        while not (self._channel and goal(self._index)):
            if not self.is_following:
                raise self._failure
            self._progress.clear()
            try:
                async with asyncio.timeout(self._log.connector.timeout):
                    await self._progress.wait()
            except TimeoutError:
                # A stream that restarts after a partition may forget its readers, and tell them nothing.
                if self._channel and not self._progress.is_set():
                    self._channel.give_up(Unavailable(f"{self._log.name} fell silent"))

    async def _follow(self) -> None:
        try:
            while True:
                await self._find_start()
                channel = await self._log.connector.channel()
                try:
                    await self._read(channel)
                finally:
                    self._channel = None
                    channel.close()
                await self._start_afresh()
        except MqdelayError as error:
            self._failure = error
        except sqlite3.Error as error:
            self._failure = _no_room(error)
            await self._start_afresh()
        finally:
            self._progress.set()

    async def _find_start(self) -> None:
        may_load = self._index.offset < 0 and self._trusts_snapshots
        if may_load and self._snapshots and (loaded := await self._snapshots.load()):
            self._index.close()
            self._index = loaded
        if self._index.offset >= 0 and await self._writer.last_offset() < self._index.offset:
            self._distrust()
            await self._start_afresh()

    async def _read(self, channel: Channel) -> None:
        """Returns if the index has to be made anew."""
        index = self._index
        start = (
            index.offset if index.offset >= 0 else to_datetime(self.since_ms) if self.since_ms else "first"
        )
        feed = await self._log.open(channel, start, _PREFETCH)
        # It goes on from the last message that it read, which shows whether this is still the same stream.
        if index.offset >= 0:
            await feed.wait(self._log.connector.timeout)
            item = feed.take()
            if (item.offset, checksum(item.id, item.body)) != (index.offset, index.checksum):
                self._distrust()
                return
        self._channel, self.reading_since = channel, self.reading_since or time.monotonic()
        while not self._is_worn():
            self._progress.set()
            await feed.wait()
            pause_at = time.monotonic() + _SECONDS_AT_A_TIME
            while feed.items and time.monotonic() < pause_at:
                self._add(feed.take())
            self._save_if_due()

    def _add(self, item: Item) -> None:
        try:
            count = self._index.add(item.offset, item.id, item.body)
        except ValidationError:
            _log.warning("Skipped a message in %s that holds no key records", self._log.name)
            return
        self.records_read += count
        self._read_at = time.monotonic()
        self._unsaved_work += count + _WORK_PER_MESSAGE
        if self.is_ready:
            self._work_since_ready += count + _WORK_PER_MESSAGE

    def _is_worn(self) -> bool:
        """An index forgets nothing, so it is made anew once it is mostly history."""
        rows = self._snapshots.rows if self._snapshots else 0
        return self._work_since_ready > max(_WORK_TO_START_AFRESH, 20 * rows) and not self._saving.locked()

    def _distrust(self) -> None:
        """The stream was deleted or cut short. If a snapshot misled this reader, it saves a better one."""
        if not self.is_ready:
            self._trusts_snapshots = False

    async def _start_afresh(self) -> None:
        self.is_ready, self.reading_since, self._work_since_ready = False, None, 0
        await cancel_and_wait(self._saver)
        self._index.close()
        self._index = KeyIndex(self._clock)

    def _is_save_due(self) -> bool:
        """Saving takes time in step with what waits, so a larger snapshot is saved less often."""
        if not self._snapshots or self._index.offset < 0:
            return False
        work = max(_LEAST_WORK_TO_SAVE, self._snapshots.rows / 5) * self._jitter
        if self.is_ready and not self._trusts_snapshots:
            return True
        # A long first read saves as it goes, in case its process does not stay for the end.
        return self._unsaved_work >= (work if self.is_ready else 100 * work)

    def _save_if_due(self) -> None:
        if (not self._saver or self._saver.done()) and self._is_save_due():
            self._saver = spawn(self._save(), f"snapshot of {self._log.name}")

    async def _save(self) -> None:
        assert self._snapshots
        while self._is_save_due():
            was_ready = self.is_ready
            async with self._saving:
                await self._save_once(self._snapshots)
                if not was_ready and self._is_save_due():
                    await self._save_once(self._snapshots)
            if was_ready:
                await asyncio.sleep(_SECONDS_BETWEEN_SAVES)

    async def _save_once(self, snapshots: Snapshots) -> None:
        self._unsaved_work, self._trusts_snapshots = 0, True
        try:
            if await snapshots.is_wanted():
                async with self.packing:
                    self._unsaved_work = 0
                    parts = await snapshots.pack(self._index)
                await snapshots.save(parts)
        except (MqdelayError, sqlite3.Error) as error:
            _log.info("Saved no snapshot of %s: %s", self._log.name, error)


def _no_room(error: sqlite3.Error) -> MqdelayError:
    return Unavailable(f"cannot keep the key index in the temporary folder: {error}")
