"""Timers on the virtual clock, for limits and pauses."""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True, slots=True)
class _Timer:
    when: float
    callback: Callable[[], object] | None = field(compare=False)

    def cancel(self) -> None:
        self.callback = None


class VirtualTimers:
    """The clock moves in milliseconds. These keep finer time, so that a rate of 3/s does not drift."""

    def __init__(self, now_ms: Callable[[], int]) -> None:
        self._now_ms = now_ms
        self._origin_ms = now_ms()
        self._heap: list[_Timer] = []
        self._firing_at: tuple[int, float] | None = None

    def time(self) -> float:
        if self._firing_at and self._firing_at[0] == self._now_ms():
            return self._firing_at[1]
        return (self._now_ms() - self._origin_ms) / 1000

    def call_at(self, when: float, callback: Callable[[], object], /) -> _Timer:
        heapq.heappush(self._heap, timer := _Timer(when, callback))
        return timer

    def next_ms(self) -> int | None:
        while self._heap and not self._heap[0].callback:
            heapq.heappop(self._heap)
        return self._origin_ms + math.ceil(round(self._heap[0].when * 1000, 3)) if self._heap else None

    def fire_next(self) -> bool:
        """False if none is due."""
        if (due_ms := self.next_ms()) is None or due_ms > self._now_ms():
            return False
        timer = heapq.heappop(self._heap)
        self._firing_at = self._now_ms(), timer.when
        assert timer.callback
        timer.callback()
        return True
