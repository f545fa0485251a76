"""Where waiting messages sit until they fall due."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, Protocol, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Agenda(Protocol[Item]):
    def add(self, item: Item, due_ms: int) -> None: ...

    def discard(self, item: Item) -> None: ...

    def pop_due(self, now_ms: int) -> list[Item]:
        """Remove and return what is due, earliest first."""

    def next_wake_ms(self) -> int | None:
        """When `pop_due` is next worth calling. None if nothing waits."""


class Heap(Generic[Item]):
    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Item]] = []
        self._live: set[Item] = set()
        self._arrivals = count()

    def add(self, item: Item, due_ms: int) -> None:
        self._live.add(item)
        heapq.heappush(self._heap, (due_ms, next(self._arrivals), item))

    def discard(self, item: Item) -> None:
        self._live.discard(item)
        # Discarded entries stay until they surface, or outnumber the others.
        if len(self._heap) > 2 * len(self._live):
            self._heap = [entry for entry in self._heap if entry[2] in self._live]
            heapq.heapify(self._heap)

    def pop_due(self, now_ms: int) -> list[Item]:
        due = []
        while (wake_ms := self.next_wake_ms()) is not None and wake_ms <= now_ms:
            item = heapq.heappop(self._heap)[2]
            self._live.remove(item)
            due.append(item)
        return due

    def next_wake_ms(self) -> int | None:
        while self._heap and self._heap[0][2] not in self._live:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def in_order(self) -> Iterator[tuple[int, Item]]:
        """Earliest first, each with its number of arrival. It visits only as much as is asked for."""
        frontier = [] if self.next_wake_ms() is None else [(self._heap[0], 0)]
        while frontier:
            (_, arrival, item), index = heapq.heappop(frontier)
            if item in self._live:
                yield arrival, item
            for child in range(2 * index + 1, min(2 * index + 3, len(self._heap))):
                heapq.heappush(frontier, (self._heap[child], child))
