"""Keeping calls on one key in order, where most of them may overlap."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Turn(Generic[T]):
    """One call's place among those on its key. Entering it waits for the calls that must end first."""

    _lines: dict[Hashable, dict["Turn[T]", None]]
    _key: Hashable
    asked_alone: bool
    answer: T | None = None
    """What an earlier call found out after this one was made."""
    _alone: bool = False
    _ended: asyncio.Event | None = None

    async def __aenter__(self) -> Self:
        line = self._lines.setdefault(self._key, {})
        # A call that waits behind an exclusive one is exclusive too, or a later call could overtake it.
        self._alone = self.asked_alone or (bool(line) and next(reversed(line))._alone)
        earlier = list(line) if self._alone else []
        line[self] = None
        try:
            for call in reversed(earlier):
                await call._wait_for_end()
        except BaseException:
            self._end()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()

    async def _wait_for_end(self) -> None:
        if self in self._lines.get(self._key, ()):
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()

    def _end(self) -> None:
        if self._ended:
            self._ended.set()
        line = self._lines[self._key]
        del line[self]
        if not line:
            del self._lines[self._key]


class Turns(Generic[T]):
    """A call that goes `alone` starts after the key's earlier calls have ended, and before its later ones."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, dict[Turn[T], None]] = {}
        """For each key, its calls in order."""
        self._joiners: list[Callable[[Hashable], None]] = []
        """Each puts a call of `take_all` into a key's line, if it covers that key."""

    def take(self, key: Hashable, *, alone: bool = False) -> Turn[T]:
        for join in self._joiners:
            join(key)
        return Turn(self._lines, key, alone)

    @asynccontextmanager
    async def take_all(self, covers: Callable[[Any], bool]) -> AsyncIterator[None]:
        """Go alone on every key that it covers, including those that have no call yet."""
        places: dict[Hashable, Turn[T]] = {}

        def join(key: Hashable) -> None:
            if key not in places and covers(key):
                places[key] = Turn(self._lines, key, asked_alone=False, _alone=True)
                self._lines.setdefault(key, {})[places[key]] = None

        earlier = [call for key, line in self._lines.items() if covers(key) for call in line]
        for key in self._lines:
            join(key)
        self._joiners.append(join)
        try:
            for call in earlier:
                await call._wait_for_end()
            yield
        finally:
            self._joiners.remove(join)
            for place in places.values():
                place._end()

    def alone_in_a_row(self, key: Hashable) -> list[Turn[T]]:
        """For the call whose turn it is: itself, and those right behind it that also asked to go alone."""
        return list(takewhile(lambda turn: turn.asked_alone, self._lines[key]))
