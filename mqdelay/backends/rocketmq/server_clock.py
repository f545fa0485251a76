"""RocketMQ takes instants, not waits. Its own clock turns one into the other, whatever ours says."""

import math

from mqdelay._model.clock import Clock, elapsed

_FRESH_SECONDS = 60


class ServerClock:
    """Errs on the slow side, since an early message is delayed again and a late one is just late."""

    def __init__(self, fallback: Clock) -> None:
        self._fallback = fallback
        self._ahead_of_monotonic_ms: float | None = None
        self._checked = -math.inf

    @property
    def known(self) -> bool:
        return self._ahead_of_monotonic_ms is not None

    @property
    def stale(self) -> bool:
        return elapsed() - self._checked > _FRESH_SECONDS

    def now_ms(self) -> int:
        if self._ahead_of_monotonic_ms is None:
            return self._fallback.now_ms()
        return int(elapsed() * 1000 + self._ahead_of_monotonic_ms)

    def observe(self, server_ms: int) -> None:
        # A reading is old by the time it is here, so the one that runs furthest ahead is the best.
        if self.stale or not self.known or server_ms > self.now_ms():
            self._checked = elapsed()
            self._ahead_of_monotonic_ms = server_ms - self._checked * 1000

    def mark_asked(self) -> None:
        """The server was asked. Whether or not it told, do not ask again for a while."""
        self._checked = elapsed()
