"""How long a message waits between attempts."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

from mqdelay._model.durations import Duration, format_ms, to_ms
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS

DEFAULT_RETRIES = ("1s", "10s", "1m", "10m", "1h")

# A round wait is one digit of one of these units. On RabbitMQ it passes through one queue, where an
# arbitrary wait passes through one for each digit.
_UNITS = ("10ms", "100ms", "1s", "10s", "1m", "10m", "1h", "6h", "1d", "10d", "100d")
_ROUND_WAITS_MS = [
    wait
    for unit, next_unit in pairwise([*map(to_ms, _UNITS), 1000 * DAY_MS])
    for wait in range(unit, next_unit, unit)
]


class RetryWaits(Protocol):
    def wait_ms_after(self, attempt: int) -> int | None:
        """The wait that follows a failure of this attempt, or None if it was the last."""


@dataclass(frozen=True, slots=True)
class FixedWaits:
    waits_ms: Sequence[int]

    def wait_ms_after(self, attempt: int) -> int | None:
        return self.waits_ms[attempt - 1] if attempt <= len(self.waits_ms) else None


class Exponential:
    """For `retry=`: waits that double, with jitter so that messages that failed together spread out.

    `first` is the longest wait after the first failure. That limit doubles with each failure, until it
    reaches `up_to`. Each wait is chosen at random between about half of its limit and all of it.

    `attempts` counts every run, including the first. So `attempts=3` is two retries, and the third
    failure goes to dead letters.

    The waits are round numbers, such as 40s or 7m, because those are the cheapest for RabbitMQ. A limit
    that is not round is therefore never quite reached: `up_to="90s"` gives waits of 50s and 1m.
    """

    def __init__(self, first: Duration = "1s", *, up_to: Duration = "1h", attempts: int = 12) -> None:
        self._first_ms, self._up_to_ms, self._attempts = to_ms(first), to_ms(up_to), attempts
        if not self._first_ms:
            raise InvalidArgument("a wait of zero cannot grow: start from one such as '100ms'")
        if self._up_to_ms < self._first_ms:
            raise InvalidArgument(
                f"the first wait is longer than up_to={format_ms(self._up_to_ms)!r}: give a longer up_to="
            )
        if isinstance(attempts, bool) or not isinstance(attempts, int) or attempts < 1:
            raise InvalidArgument("attempts= counts the first run too: give a whole number from 1 up")

    def __repr__(self) -> str:
        first, up_to = format_ms(self._first_ms), format_ms(self._up_to_ms)
        return f"Exponential({first!r}, up_to={up_to!r}, attempts={self._attempts})"

    def wait_ms_after(self, attempt: int) -> int | None:
        """Draw the wait, in milliseconds, that follows a failure of this attempt. None after the last."""
        if attempt >= self._attempts:
            return None
        limit_ms = min(self._first_ms << min(attempt - 1, MAX_DELAY_MS.bit_length()), self._up_to_ms)
        end = bisect_right(_ROUND_WAITS_MS, limit_ms)
        # Only one round wait may be in the upper half, as 2m is for 128s. That would be no jitter.
        start = max(0, min(bisect_left(_ROUND_WAITS_MS, limit_ms / 2), end - 2))
        return random.choice(_ROUND_WAITS_MS[start:end] or [limit_ms])


def round_wait_down(wait_ms: int) -> int:
    return _ROUND_WAITS_MS[bisect_right(_ROUND_WAITS_MS, wait_ms) - 1]


def as_retry_waits(retry: Sequence[Duration] | Exponential) -> RetryWaits:
    if isinstance(retry, Exponential):
        return retry
    if isinstance(retry, str) or not isinstance(retry, Sequence):
        raise InvalidArgument(
            'retry= lists the waits between attempts, as in retry=["10s", "1m"], or is an Exponential("1s")'
        )
    if any(isinstance(wait, Exponential) for wait in retry):
        raise InvalidArgument('an Exponential stands alone: write retry=Exponential("1s"), with no brackets')
    return FixedWaits([to_ms(wait) for wait in retry])
