"""Appending records to a key stream, and finding out how far a reader must read to have them all."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import TypeAlias

from pydantic_core import to_json

from mqdelay._model.errors import Unavailable
from mqdelay._runtime.batching import Batcher
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.log import Log
from mqdelay.backends.rabbitmq.keys.records import MARK, MAX_RECORDS_PER_MESSAGE, Written

Goal: TypeAlias = Callable[[KeyIndex], bool]
"""Whether an index has read far enough."""

# A message to a stream costs the broker far more than a record does.
_LINGER_SECONDS = 0.002
# A stream's leader counts its messages every 5 seconds.
_SECONDS_TO_SETTLE = 6.5
_SECONDS_TO_NOTICE_ALARM = 0.1
_SECONDS_TO_TRUST_FIRST_OFFSET = 5.0


class Writer:
    """Each of its messages has the id `<name>:<count>`, and is sent once the one before has ended."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._name = secrets.token_hex(8)
        self._sent = self._confirmed = 0
        self._first_offset, self._first_offset_expires = 0, 0.0
        self._batches = Batcher(
            self._append, f"records of {log.name}", MAX_RECORDS_PER_MESSAGE // 2, _LINGER_SECONDS
        )

    def write(self, *records: Written) -> asyncio.Future[int]:
        """One record, or two that go into one message."""
        return self._batches.submit(records)

    def has_own(self) -> Goal:
        """Having read all that this writer has had confirmed so far."""
        return self._reaching(self._confirmed)

    async def exact_end(self) -> Goal:
        """Having read all that anyone had confirmed before this call.

        A mark proves that, since it goes through the stream's leader. An alarm blocks the mark, but it also
        blocks every cancel in the cluster, so the stream stands still and the leader's count becomes exact.
        """
        while True:
            if (blocked_seconds := self._log.blocked_seconds()) is None:
                if goal := await self._mark():
                    return goal
            elif blocked_seconds < _SECONDS_TO_SETTLE:
                await asyncio.sleep(_SECONDS_TO_NOTICE_ALARM)
            else:
                goal = await self.end_without_writing(is_still=True)
                if (self._log.blocked_seconds() or 0) > blocked_seconds:  # It is the same alarm.
                    return goal

    async def end_without_writing(self, *, is_still: bool = False) -> Goal:
        """Having read all that this node's replica has, and as much as the leader last counted."""
        count = await self._log.leaders_count()
        end = await self.last_offset()
        if is_still and not count:
            raise Unavailable(f"the leader of {self._log.name} does not answer")
        if count and time.monotonic() > self._first_offset_expires:
            self._first_offset = await self._log.first_offset()
            self._first_offset_expires = time.monotonic() + _SECONDS_TO_TRUST_FIRST_OFFSET
        if count and (counted := self._first_offset + count - 1) > end:
            # The replica lags, or the count is from before the stream dropped its oldest messages.
            if not is_still:
                return await self.exact_end()
            end = counted
        return lambda index: index.offset >= end

    async def last_offset(self) -> int:
        return (await self._log.last(lambda: self.write(MARK)))[-1].offset

    async def close(self) -> None:
        await self._batches.close()

    async def _mark(self) -> Goal | None:
        """None if an alarm blocks it."""
        marking = self.write(MARK)
        try:
            while not marking.done() and self._log.blocked_seconds() is None:
                await asyncio.wait([marking], timeout=_SECONDS_TO_NOTICE_ALARM)
            return self._reaching(marking.result()) if marking.done() else None
        finally:
            marking.cancel()

    def _reaching(self, count: int) -> Goal:
        return lambda index: index.writers.get(self._name, 0) >= count

    async def _append(self, writes: list[tuple[Written, ...]]) -> list[int]:
        self._sent += 1
        await self._log.append(
            f"{self._name}:{self._sent}", to_json([each for some in writes for each in some])
        )
        self._confirmed = self._sent
        return [self._sent] * len(writes)
