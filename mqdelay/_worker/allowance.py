"""The arithmetic of one limit, for one customer or for a whole topic. Times are in seconds."""

import math
from collections import deque
from collections.abc import Hashable

from mqdelay._runtime.timers import Timer
from mqdelay._worker.job import Job
from mqdelay._worker.limit import Limit

# Shares of a rate's period, or of a second if that is shorter. Timers fire late, so starts may catch up by
# the first. The second covers the way from here to the handler. Spacing is widened by both, so that no period
# has too many starts.
_CATCH_UP, _MARGIN = 0.025, 0.01
_FIRST_GUESS_SECONDS = 0.01
_MOST_RESTING = 250_000


class Allowances:
    """All of one limit's allowances. With `exact` timers, which never fire late, no margin is needed."""

    def __init__(self, limit: Limit, exact: bool) -> None:
        self.per = limit.per
        self.at_once = limit.at_once or math.inf
        unit = 0 if exact else min(limit._seconds, 1)
        self.catch_up = unit * _CATCH_UP
        self.spacing = (limit._seconds + unit * (_CATCH_UP + _MARGIN)) / limit._starts
        self.active: dict[Hashable, Allowance] = {}
        self._resting: dict[Hashable, tuple[float, float]] = {}
        """For customers with no message here, only their `start_at` and `returns_at`."""
        self._sweep_at_size = 1024

    def of(self, customer: Hashable) -> "Allowance":
        if customer not in self.active:
            self.active[customer] = Allowance(self, customer, *self._resting.pop(customer, ()))
        return self.active[customer]

    def rest_if_idle(self, allowance: "Allowance", now: float) -> None:
        if allowance.admitted or allowance.queue or self.active.get(allowance.customer) is not allowance:
            return
        del self.active[allowance.customer]
        if max(times := (allowance.start_at, allowance.returns_at)) > now:
            self._resting[allowance.customer] = times
        if len(self._resting) >= self._sweep_at_size:
            waiting = [each for each in self._resting.items() if max(each[1]) > now]
            self._resting = dict(waiting[-_MOST_RESTING:])
            self._sweep_at_size = len(self._resting) * 5 // 4 + 1024


class Allowance:
    """A message is *admitted*, then has its key checked, and then *starts*.

    Both steps are spaced. The second is the one that counts, since checks take varying times.
    """

    __slots__ = (
        "_admit_at",
        "_duration",
        "_moved_at",
        "admitted",
        "customer",
        "limit",
        "queue",
        "returns_at",
        "start_at",
        "timer",
    )

    def __init__(
        self,
        limit: Allowances,
        customer: Hashable,
        start_at: float = -math.inf,
        returns_at: float = -math.inf,
    ) -> None:
        self.limit = limit
        self.customer = customer
        self.start_at = self._admit_at = start_at
        self.admitted = 0
        self.queue: deque[Job] = deque()
        self.timer: Timer | None = None
        self.returns_at = returns_at
        """When the last message that overflowed to the server is expected to get its turn."""
        self._duration = _FIRST_GUESS_SECONDS
        self._moved_at = 0.0

    @property
    def is_full(self) -> bool:
        return self.admitted >= self.limit.at_once

    @property
    def opens_at(self) -> float:
        return max(self._admit_at, self.start_at) - self.limit.catch_up

    def admit(self, now: float) -> None:
        self.admitted += 1
        self._admit_at = max(self._admit_at, now) + self.limit.spacing
        self._moved_at = now

    def seconds_to_start(self, now: float) -> float:
        return self.start_at - self.limit.catch_up - now

    def start(self, now: float) -> None:
        self.start_at = max(self.start_at, now) + self.limit.spacing

    def release(self, seconds: float | None) -> None:
        """`seconds` is how long it ran. One that never started gives its turn back."""
        self.admitted -= 1
        if seconds is None:
            self._admit_at -= self.limit.spacing
        else:
            self._duration += (seconds - self._duration) / 4

    def throttle(self, until: float) -> None:
        self.start_at = max(self.start_at, until + self.limit.catch_up)

    def seconds_each(self, now: float) -> float:
        """How far apart its turns seem to be. Attempts that do not end raise the guess as time passes."""
        duration = max(self._duration, now - self._moved_at) if self.is_full else self._duration
        return max(self.limit.spacing, duration / self.limit.at_once)

    def queue_ends_at(self, now: float) -> float:
        return max(now, self.opens_at) + len(self.queue) * self.seconds_each(now)
