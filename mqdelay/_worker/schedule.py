"""When a periodic job's ticks are. Every worker works out the same times, so they need not confer."""

import reprlib
from dataclasses import dataclass
from datetime import UTC, timezone, tzinfo
from typing import Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from mqdelay._model.clock import to_datetime, to_epoch_ms
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.errors import InvalidArgument

_CRON_FIELDS = 5
_CRON_FORM = "a cron line is minute, hour, day of month, month and day of week, as in '0 9 * * MON-FRI'"


class Recurrence(Protocol):
    def next_after(self, time_ms: int) -> int:
        """The first tick that is strictly later."""


@dataclass(frozen=True, slots=True)
class Interval:
    """Ticks at whole multiples of its length since the Unix epoch."""

    length_ms: int

    def next_after(self, time_ms: int) -> int:
        return (time_ms // self.length_ms + 1) * self.length_ms


@dataclass(frozen=True, slots=True)
class Cron:
    """Follows Debian's cron, also when clocks change."""

    line: str
    zone: tzinfo

    def next_after(self, time_ms: int) -> int:
        ticks = map(to_epoch_ms, CronSim(self.line, to_datetime(time_ms).astimezone(self.zone)))
        # During an hour that is repeated, CronSim starts with the ticks of the first time round.
        return next(tick_ms for tick_ms in ticks if tick_ms > time_ms)


def read_schedule(schedule: Duration, tz: str | ZoneInfo | timezone | None) -> Recurrence:
    if callable(schedule):
        raise InvalidArgument('give a schedule, as in @worker.every("5m")')
    try:
        length_ms = to_ms(schedule)
    except InvalidArgument:
        if isinstance(schedule, str) and _looks_like_cron(schedule):
            return _read_cron(schedule, _read_zone(tz))
        raise
    if not length_ms:
        raise InvalidArgument("an interval must be longer than zero, such as '5m'")
    if tz is not None:
        raise InvalidArgument("an interval has no time zone: leave out tz=, or use a line like '0 9 * * *'")
    return Interval(length_ms)


def _looks_like_cron(text: str) -> bool:
    return "*" in text or text.startswith("@") or len(text.split()) >= _CRON_FIELDS


def _read_cron(line: str, zone: tzinfo) -> Cron:
    # CronSim also takes a sixth field for seconds, but then skips or repeats a job when clocks change.
    if len(line.split()) != _CRON_FIELDS:
        raise InvalidArgument(f"{reprlib.repr(line)} does not have five fields: {_CRON_FORM}")
    cron = Cron(line, zone)
    try:
        cron.next_after(0)
    except (CronSimError, ValueError) as error:
        raise InvalidArgument(f"cannot read {reprlib.repr(line)} ({error}): {_CRON_FORM}") from None
    except StopIteration:
        raise InvalidArgument(f"no date matches {reprlib.repr(line)}: {_CRON_FORM}") from None
    return cron


def _read_zone(tz: str | ZoneInfo | timezone | None) -> tzinfo:
    if tz is None:
        return UTC
    if isinstance(tz, ZoneInfo | timezone):
        return tz
    if not isinstance(tz, str):
        raise InvalidArgument(f"tz= takes a name such as 'Europe/Berlin', not a {type(tz).__name__}")
    try:
        return ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgument(
            f"{reprlib.repr(tz)} is not a known time zone: use a name such as 'Europe/Berlin'. "
            "If this machine has no time zone files, install the package tzdata"
        ) from None
