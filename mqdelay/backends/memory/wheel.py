"""A hashed timer wheel: adding and discarding take constant time, and waits are rounded up to a tick.

The textbook wheel visits every slot, and there every timer of every later lap. This one keeps a slot's laps
apart and a bitmap of each lap's occupied slots, so it wakes only for a timer or at the end of a lap.
"""

from collections import defaultdict
from typing import Generic

from mqdelay.backends.memory.timers import Item

TICK_MS = 10
SLOTS = 4096


class Wheel(Generic[Item]):
    def __init__(self, now_ms: int) -> None:
        self._hand = now_ms // TICK_MS
        self._slots: defaultdict[int, dict[int, dict[Item, int]]] = defaultdict(dict)
        """By slot and then by lap, each item's due time."""
        self._occupied: dict[int, int] = {}
        self._ticks: dict[Item, int] = {}

    def add(self, item: Item, due_ms: int) -> None:
        self._ticks[item] = tick = max(self._hand, -(-due_ms // TICK_MS))
        lap, slot = divmod(tick, SLOTS)
        self._slots[slot].setdefault(lap, {})[item] = due_ms
        self._occupied[lap] = self._occupied.get(lap, 0) | 1 << slot

    def discard(self, item: Item) -> None:
        if item in self._ticks:
            lap, slot = divmod(self._ticks.pop(item), SLOTS)
            bucket = self._slots[slot][lap]
            del bucket[item]
            if not bucket:
                self._vacate(lap, slot)

    def pop_due(self, now_ms: int) -> list[Item]:
        due: list[Item] = []
        now_tick = now_ms // TICK_MS
        while self._ticks and (tick := self._next_tick()) <= now_tick:
            self._hand = tick
            lap, slot = divmod(tick, SLOTS)
            if lap in self._slots[slot]:
                bucket = self._vacate(lap, slot)
                due += sorted(bucket, key=bucket.__getitem__)
                for item in bucket:
                    del self._ticks[item]
        self._hand = max(self._hand, now_tick)
        return due

    def next_wake_ms(self) -> int | None:
        return self._next_tick() * TICK_MS if self._ticks else None

    def _next_tick(self) -> int:
        """This lap's first occupied slot, or else the start of the next lap."""
        lap = self._hand // SLOTS
        occupied = self._occupied.get(lap, 1 << SLOTS)
        return lap * SLOTS + (occupied & -occupied).bit_length() - 1

    def _vacate(self, lap: int, slot: int) -> dict[Item, int]:
        self._occupied[lap] ^= 1 << slot
        if not self._occupied[lap]:
            del self._occupied[lap]
        return self._slots[slot].pop(lap)
