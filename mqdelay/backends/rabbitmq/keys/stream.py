"""One stream of key records, and the readers that answer questions about it."""

import asyncio
import math
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mqdelay._contract.keys import KeyUnverifiable, StillReading
from mqdelay._contract.ledger import NEVER, Entry
from mqdelay._model.clock import Clock
from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.batching import SharedCall
from mqdelay._runtime.tasks import cancel_and_wait, excuse, spawn
from mqdelay.backends.ledger.rules import began_ms
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.log import Log
from mqdelay.backends.rabbitmq.keys.reader import KeyReader
from mqdelay.backends.rabbitmq.keys.snapshots import Snapshots
from mqdelay.backends.rabbitmq.keys.writer import Writer
from mqdelay.backends.rabbitmq.transport.hosts import NO_STREAMS

T = TypeVar("T")

_VERSION = re.compile("[0-9a-f]{27}")
_HINT_MARGIN_MS = 600_000
_SECONDS_OF_PATIENCE = 0.5
_SECONDS_TO_LOOK_AGAIN = 0.05
_SECONDS_TO_KEEP_IDLE = 3600.0
_SECONDS_TO_NOTICE_A_LOSS = 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 3600.0


class KeyStream:
    """The main reader knows every waiting message, and all that has happened since it started.

    For any other message, a side reader goes back to where the message's version says that it began.
    """

    def __init__(self, log: Log, snapshots: Log | None, clock: Clock) -> None:
        self.log = log
        self.writer = Writer(log)
        self._clock = clock
        self._snapshots = Snapshots(snapshots, clock) if snapshots else None
        self._main: KeyReader | None = None
        self._sides: dict[KeyReader, float] = {}
        """Each with the time that it was last wanted."""
        self._first_reads: dict[KeyReader, asyncio.Future[None]] = {}
        self._may_exist = SharedCall(log.may_exist)
        self._declare = SharedCall(lambda: log.connector.declare([log.resources], again=True))
        self._keeper: asyncio.Task[None] | None = None

    @property
    def trouble(self) -> str | None:
        main = self._main
        if not (main and main.is_following and main.records_read) or main.is_ready:
            return None
        return (
            f"this client is still reading {self.log.name} ({main.records_read:,} records so far), "
            "which has no recent snapshot. It saves one as it reads, so try again"
        )

    def follow(self) -> None:
        """Keep up with the stream even while no keyed message is due, so that its snapshots stay recent."""
        self._keeper = self._keeper or spawn(self._keep_up(), f"follower of {self.log.name}")

    async def look_up(self, query: Callable[[KeyIndex], T], *, exact: bool) -> T | None:
        """None if there is no stream."""

        async def attempt() -> T | None:
            while main := await self._existing_main():
                await main.catch_up(exact=exact)
                if main.is_ready:
                    return main.ask(query)
            return None

        return await self.log.connector.retry(attempt)

    async def entries(self, after: tuple[int, str], until_ms: int, limit: int) -> list[Entry]:
        while await self.look_up(lambda _: True, exact=False):
            assert self._main
            async with self._main.packing:
                while self._main.is_ready:
                    page = self._main.ask(lambda index: index.page(after, until_ms, limit))  # noqa: B023
                    if (found := [entry for entry in page if entry.id]) or not page:
                        return found
                    after = page[-1].due_ms, page[-1].key
                    await asyncio.sleep(0)
        return []

    async def catch_up(self, progress: Callable[[int], object] | None) -> None:
        if not (main := await self.log.connector.retry(self._existing_main)) or main.is_ready:
            return
        reading, reported = main.catch_up(exact=False), 0
        try:
            while not reading.done():
                await asyncio.wait([reading], timeout=0.1)
                if progress:
                    progress(main.records_read - reported)
                reported = main.records_read
            reading.result()
        finally:
            reading.cancel()

    async def held_until(self, key: str, version: str, patient: bool) -> int | None:
        if not _VERSION.fullmatch(version):
            return None
        if not (self._main and self._main.is_following):
            if not (self.log.resources.declarations or await self._may_exist()):
                raise KeyUnverifiable(NO_STREAMS)
            await self._declare()
        main = self._main = self._main or self._new_main()
        for reader in (main, *self._sides):
            if (
                reader.is_ready
                and (known := reader.ask(lambda index: index.held_until(key, version))) is not None
            ):
                if reader in self._sides:
                    self._sides[reader] = time.monotonic()
                # No later record can undo a withdrawal.
                if known == NEVER or (known := await self._check(reader, key, version, patient)) is not None:
                    return known
                break
        with suppress(StillReading):
            if (known := await self._check(main, key, version, patient=False)) is not None:
                return known
        # A publisher's clock may be wrong, so only the whole stream can say that a record is gone.
        for since_ms in (min(began_ms(version), self._clock.now_ms()) - _HINT_MARGIN_MS, 0):
            if (known := await self._check(self._side(since_ms), key, version, patient)) is not None:
                return known
        return None

    async def close(self) -> None:
        await cancel_and_wait(self._keeper)
        for reader in filter(None, (*self._sides, self._main)):
            await self._close_reader(reader)
        await self.writer.close()

    async def _check(self, reader: KeyReader, key: str, version: str, patient: bool) -> int | None:
        while True:
            if not (reader.is_ready or patient):
                await self._wait_briefly_for(reader)
            await reader.catch_up(exact=True)
            if reader.is_ready:
                return reader.ask(lambda index: index.held_until(key, version))

    async def _wait_briefly_for(self, reader: KeyReader) -> None:
        """Raises `StillReading` if it has many records to go. The reading goes on."""
        if (reading := self._first_reads.get(reader)) is None or reading.done():
            reading = self._first_reads[reader] = reader.catch_up(exact=True)
            excuse(reading)
        while not reading.done():
            # A large snapshot is saved less often, so more records follow it.
            rows = self._snapshots.rows if self._snapshots and reader is self._main else 0
            is_long = (
                time.monotonic() - (reader.reading_since or math.inf) > _SECONDS_OF_PATIENCE + rows / 200_000
            )
            # During an alarm a message could not be put off.
            if is_long and reader.is_busy and self.log.blocked_seconds() is None:
                raise StillReading
            await asyncio.wait([reading], timeout=_SECONDS_TO_LOOK_AGAIN)
        reading.result()

    def _side(self, since_ms: int) -> KeyReader:
        """Each goes back four times as far as the next, so there are few, and none holds up another."""
        now_ms, span_ms = self._clock.now_ms(), 2 * _HINT_MARGIN_MS
        while span_ms < now_ms - since_ms:
            span_ms *= 4
        start_ms = max(0, now_ms - span_ms)
        fitting = [
            side
            for side in self._sides
            if side.since_ms <= max(0, since_ms) and (side.is_ready or side.since_ms >= start_ms - span_ms)
        ]
        reader = fitting[0] if fitting else KeyReader(self.log, self.writer, self._clock, since_ms=start_ms)
        self._sides[reader] = time.monotonic()
        return reader

    async def _existing_main(self) -> KeyReader | None:
        if not (self._main and self._main.is_following):
            if not await self._may_exist():
                return None
            await self._declare()
        self._main = self._main or self._new_main()
        return self._main

    def _new_main(self) -> KeyReader:
        return KeyReader(self.log, self.writer, self._clock, self._snapshots)

    async def _keep_up(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause * random.uniform(1, 2))  # A worker may have hundreds of topics.
            pause = min(4 * pause, _LONGEST_PAUSE_SECONDS)  # The broker logs each look for a missing stream.
            with suppress(MqdelayError):  # A check that meets the same trouble reports it.
                if main := await self._existing_main():
                    if not (main.is_following and main.is_ready):
                        await main.catch_up(exact=False)
                    pause = _SECONDS_TO_NOTICE_A_LOSS
            for side, wanted_at in list(self._sides.items()):
                if time.monotonic() - wanted_at > _SECONDS_TO_KEEP_IDLE:
                    await self._close_reader(side)

    async def _close_reader(self, reader: KeyReader) -> None:
        self._sides.pop(reader, None)
        self._first_reads.pop(reader, None)
        await reader.close()
