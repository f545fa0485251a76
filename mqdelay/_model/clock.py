"""Instants, as whole milliseconds since the Unix epoch."""

import re
import sys
import time
import zoneinfo
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from mqdelay._model.errors import InvalidArgument

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_NS_PER_MS = 1_000_000
_ZONE_NAME = re.compile(r"(?P<time>.*?)(?: +|\[)(?P<zone>[A-Za-z]+/[\w/+-]+)]?")
_TIME_EXAMPLES = (
    "write it as '2030-01-31 09:00 Europe/Berlin', 2030-01-31T09:00+01:00, or 2030-01-31T08:00Z for UTC"
)

EPOCH_MS_RANGE = range(-62_135_596_800_000, 253_402_300_800_000)
"""What a datetime can hold."""


def system_time_ns() -> int:
    """Looks `time.time_ns` up at each call, so that a test's freezegun or mock applies."""
    return time.time_ns()


def elapsed() -> float:
    """`time.monotonic`, which freezegun cannot stop. Under a stopped one, no timeout or pause would end."""
    return time.monotonic() if sys.platform == "win32" else time.clock_gettime(time.CLOCK_MONOTONIC)


@dataclass(frozen=True, slots=True)
class Clock:
    """This process's idea of the time."""

    time_ns: Callable[[], int] = system_time_ns

    def now_ms(self) -> int:
        return self.time_ns() // _NS_PER_MS

    def due_after(self, delay_ms: int) -> int:
        return self._next_ms() + delay_ms if delay_ms else self.now_ms()

    def wait_until(self, due_ms: int) -> int:
        """What is left of a delay. It never exceeds the delay given, so `30m` stays a round wait."""
        return max(0, due_ms - self._next_ms())

    def _next_ms(self) -> int:
        return -(-self.time_ns() // _NS_PER_MS)


@lru_cache(maxsize=64)  # A burst's messages share their time.
def to_datetime(epoch_ms: int) -> datetime:
    return _EPOCH + epoch_ms * _MILLISECOND


def to_epoch_ms(at: datetime) -> int:
    """Read an aware datetime, rounding up."""
    if not isinstance(at, datetime):
        raise InvalidArgument(f"a time must be a datetime with a time zone, not a {type(at).__name__}")
    if at.utcoffset() is None:
        raise InvalidArgument(
            f"{at.isoformat()} has no time zone: give it one, as in datetime.now(UTC) or at.astimezone()"
        )
    return -((_EPOCH - at) // _MILLISECOND)


def read_time(text: str) -> datetime:
    """Read an ISO 8601 time that ends in an offset, a zone's name such as `Europe/Berlin`, or both.

    Abbreviations are refused, since CST and IST each stand for several zones.
    """
    named = _ZONE_NAME.fullmatch(text.strip())
    try:
        at = datetime.fromisoformat((named["time"] if named else text.strip()).upper().replace(" UTC", "Z"))
    except ValueError:
        raise InvalidArgument(f"cannot read the time {text!r}: {_TIME_EXAMPLES}") from None
    if named:
        return _in_zone(at, _find_zone(named["zone"]))
    if at.tzinfo is None:
        raise InvalidArgument(f"{text!r} has no time zone: {_TIME_EXAMPLES}")
    return at


def _find_zone(name: str) -> zoneinfo.ZoneInfo:
    for known in zoneinfo.available_timezones():
        if known.lower() == name.lower():
            return zoneinfo.ZoneInfo(known)
    raise InvalidArgument(
        f"there is no time zone {name!r} on this machine: write it as Europe/Berlin, or pip install tzdata"
    )


def _in_zone(at: datetime, zone: zoneinfo.ZoneInfo) -> datetime:
    # The two differ only in the hour that a change of the clocks skips or repeats.
    first, second = (at.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    if at.tzinfo is not None:
        if at.utcoffset() not in (first.utcoffset(), second.utcoffset()):
            raise InvalidArgument(
                f"{zone} does not have the offset of {at.isoformat()}: give one or the other"
            )
        return at
    if first.utcoffset() != second.utcoffset():
        problem = "comes twice" if first.timestamp() < second.timestamp() else "does not exist"
        raise InvalidArgument(
            f"{at} {problem} in {zone}, since the clocks change: "
            f"write {first.isoformat()} or {second.isoformat()}"
        )
    return first
