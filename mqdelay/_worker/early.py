"""Messages that arrive a little before they are due, as `?ahead=` or a skewed clock has them do."""

import asyncio
import time
from collections.abc import Callable

from mqdelay._model.clock import Clock
from mqdelay._model.limits import MAX_AHEAD_MS
from mqdelay._worker.job import Job

# Longer than any publisher sends ahead, or a message would go back and forth.
_LONGEST_WAIT_MS = MAX_AHEAD_MS + 100


class EarlyJobs:
    """They wait here, in no handler's slot, and go to `release` when they are due."""

    def __init__(self, clock: Clock, release: Callable[[Job], None]) -> None:
        self.timers: dict[Job, asyncio.TimerHandle] = {}
        self.body_bytes = 0
        self._clock = clock
        self._release = release

    def hold(self, job: Job) -> bool:
        """False if it is due, or so early that it should wait on the server."""
        envelope = job.delivery.envelope
        early_ms = (envelope.due_ms * 1_000_000 - self._clock.time_ns()) / 1_000_000
        if not 0 < early_ms < _LONGEST_WAIT_MS:
            return False
        self.timers[job] = asyncio.get_running_loop().call_later(early_ms / 1000, self._end_wait, job)
        self.body_bytes += len(envelope.body)
        return True

    def take_all(self) -> list[Job]:
        return [self._take(job) for job in list(self.timers)]

    def _take(self, job: Job) -> Job:
        self.timers.pop(job).cancel()
        self.body_bytes -= len(job.delivery.envelope.body)
        return job

    def _end_wait(self, job: Job) -> None:
        job.received_at = time.monotonic()  # Only from now on is it kept waiting.
        self._release(self._take(job))
