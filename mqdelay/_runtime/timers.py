"""The part of an event loop that a test's virtual clock can stand in for."""

from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    def cancel(self) -> None: ...


class Timers(Protocol):
    def time(self) -> float:
        """Seconds, from any starting point."""

    def call_at(self, when: float, callback: Callable[[], object], /) -> Timer: ...
