"""Where a claim starts to look, so that it need not pass every message that was ever handled.

While any session keeps a snapshot open, as a backup does, PostgreSQL keeps deleted rows in its indexes.
Once that has made a claim slow, the next ones start at the earliest live row, and look only a moment ahead.
A slow commit can still put a row behind them, so now and then a claim looks at everything again.
"""

import time
from typing import NamedTuple

from mqdelay.backends.leases.store import LONGEST_SLEEP_MS

_SLOW_MS = 10
_REST_BETWEEN_FULL_LOOKS = 10
"""In lengths of the last one."""
_TIME_TO_COMMIT_MS = 250
_LOOK_AHEAD_MS = 100
_ALL_TIME_MS = 2**61


class Position(NamedTuple):
    wake_ms: int
    id: int = 0


class Range(NamedTuple):
    """Where a claim looks, among its topic's uncopied messages and its inbox's own."""

    uncopied_ms: int = -_ALL_TIME_MS
    uncopied_id: int = 0
    own_ms: int = -_ALL_TIME_MS
    own_id: int = 0
    ahead_ms: int = _ALL_TIME_MS


_EVERYTHING = Range()


class Floors:
    """Those of one inbox."""

    def __init__(self) -> None:
        self._range = _EVERYTHING
        self._valid_until = 0.0

    def next_range(self) -> Range:
        return self._range if time.monotonic() < self._valid_until else _EVERYTHING

    def note_time(self, looked: Range, took_ms: float) -> None:
        if looked == _EVERYTHING and took_ms > _SLOW_MS:
            rest_ms = min(took_ms * _REST_BETWEEN_FULL_LOOKS, LONGEST_SLEEP_MS)
            self._valid_until = time.monotonic() + rest_ms / 1000

    def note_left(
        self,
        looked: Range,
        now_ms: int,
        uncopied: Position | None,
        own: Position | None,
        old_copy: int | None,
    ) -> int | None:
        """Takes the earliest rows that a claim left. Returns how long to wait before the next one.

        `old_copy` is None unless the topic has other groups. Then it is an id that new copies will exceed.
        """
        recent = Position(now_ms - _TIME_TO_COMMIT_MS)
        uncopied_floor, own_floor = min(uncopied or recent, recent), min(own or recent, recent)
        if old_copy is not None and own_floor.wake_ms > uncopied_floor.wake_ms:
            # A copy keeps its message's time.
            own_floor = max(
                Position(looked.own_ms, looked.own_id), Position(uncopied_floor.wake_ms, old_copy)
            )
        self._range = Range(*uncopied_floor, *own_floor, _LOOK_AHEAD_MS)
        waits = [position.wake_ms - now_ms for position in (uncopied, own) if position]
        return min(waits, default=None if looked == _EVERYTHING else _LOOK_AHEAD_MS)
