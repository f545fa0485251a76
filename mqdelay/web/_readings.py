"""Answers from the server, shared by every tab."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Generic, TypeVar

from mqdelay import MqdelayError

T = TypeVar("T")

REFRESH_SECONDS = 5
"""How often a page asks again. An answer lasts as long, so more tabs bring no more readings."""

_ANSWER_WITHIN_SECONDS = 3
_ERROR_SECONDS = 2
_KEPT_SECONDS = 120
_MOST_KEPT = 32
_REST_FACTOR, _LONGEST_REST_SECONDS = 3, 30
"""The next reading waits this many times as long as the last one took, so that no page hogs the server."""


class PageNotReady(MqdelayError):
    """The reading goes on, and a later request will get it."""


@dataclass(frozen=True)
class Reading(Generic[T]):
    value: T
    taken_at: datetime


@dataclass
class _Slot:
    outcome: Reading[Any] | MqdelayError | None = None
    version: object = None
    fresh_until: float = 0
    rests_until: float = 0
    task: asyncio.Task[None] | None = None


class Readings:
    def __init__(self) -> None:
        self._slots: dict[Hashable, _Slot] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def get(
        self,
        key: Hashable,
        read: Callable[[], Coroutine[Any, Any, T]],
        seconds: float = REFRESH_SECONDS,
        version: object = None,
    ) -> Reading[T]:
        """Calls `read` if the last answer is over `seconds` old, or is of another `version`.

        If that is slow, this gives the last answer meanwhile.
        """
        self._evict()
        slot = self._slots[key] = self._slots.pop(key, _Slot())
        now = time.monotonic()
        if not slot.task and now >= slot.rests_until and (now >= slot.fresh_until or version != slot.version):
            slot.version = version
            # A task of its own, so that a tab that closes cuts nothing short for the others.
            slot.task = asyncio.create_task(self._fill(slot, read, seconds))
            self._tasks.add(slot.task)
            slot.task.add_done_callback(self._tasks.discard)
        if (task := slot.task) and (await asyncio.wait([task], timeout=_ANSWER_WITHIN_SECONDS))[0]:
            task.result()
        if isinstance(slot.outcome, Reading):
            return slot.outcome
        raise (slot.outcome or PageNotReady()).with_traceback(None)

    def forget(self) -> None:
        """After a change, so that the next page shows it."""
        self._slots.clear()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _fill(self, slot: _Slot, read: Callable[[], Coroutine[Any, Any, Any]], seconds: float) -> None:
        started = time.monotonic()
        try:
            slot.outcome = Reading(await read(), datetime.now(UTC))
            took = time.monotonic() - started
            slot.rests_until = time.monotonic() + min(_LONGEST_REST_SECONDS, _REST_FACTOR * took)
        except MqdelayError as error:
            slot.outcome, seconds = error, _ERROR_SECONDS
        finally:
            slot.task = None
        slot.fresh_until = time.monotonic() + seconds

    def _evict(self) -> None:
        """The slots are in the order of their last use."""
        for key, slot in list(self._slots.items()):
            is_old = time.monotonic() > slot.fresh_until + _KEPT_SECONDS
            if not slot.task and (is_old or len(self._slots) > _MOST_KEPT):
                del self._slots[key]
