"""Finding the message that kills the process, without blaming or holding up its neighbours.

A crash interrupts every message that the process holds, so the count alone accuses them all. The quarantine
sees to it that fewer are held at each further crash. Suspects start a few at a time, the most often
interrupted first, and more for as long as the process lives. The rest wait in the store, where a crash
does not count against them. A message that is still being interrupted after that runs with no other suspect.
"""

import asyncio
import logging
import math
import time
from typing import Protocol
from weakref import WeakValueDictionary

from mqdelay._contract.delivery import Delivery
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay._worker.job import Job

_log = logging.getLogger("mqdelay")

# In interruptions. Fewer than the first are everyday deploys and outages.
_SUSPECT, _PRIME_SUSPECT, FATAL_INTERRUPTIONS = 3, 5, 7
_BENEFIT_OF_THE_DOUBT = 4
_GROWTH_PER_SECOND = 4
_TURN_MS = 1000
# Lets the last acks leave, and the other suspects arrive, before the process may die.
_SETTLE_SECONDS = 0.05
_PUTTING_BACK_SECONDS = 2.0
# For a prime suspect, nothing new starts either: it might be what kills the process. This bounds that.
_PAUSE_SECONDS_PER_HUNT = 4.0
_SECONDS_BETWEEN_HUNTS = 60.0


class Member(Protocol):
    def adopt(self, jobs: list[Job]) -> list[Job]:
        """Take over the deliveries of messages that it still has, and return the other jobs."""

    def enqueue(self, job: Job, *, first: bool = False) -> None: ...
    def put_back(self, job: Job, wait_ms: int = 0) -> asyncio.Task[None]: ...
    def dispatch(self) -> None: ...


def count_interruptions(delivery: Delivery, subscribed_ms: int) -> int:
    """Lost connections alone can run the server's count up, so it never convicts a message by itself."""
    carried, counted = delivery.envelope.interruptions, delivery.interruptions
    if carried < _PRIME_SUSPECT:
        return min(carried + counted, _PRIME_SUSPECT)
    # A crash leads to a restart. A worker that has been here all along has seen no sign of one.
    if subscribed_ms < delivery.envelope.due_ms:
        counted = max(0, counted - _BENEFIT_OF_THE_DOUBT)
    return carried + counted


class Quarantine:
    """Sorts the messages that have been interrupted. A loop's consumers share it, since they die together."""

    def __init__(self) -> None:
        self._members: set[Member] = set()
        self._arrivals: dict[Member, list[Job]] = {}
        self._admitted: set[Job] = set()
        self._sorting = BackgroundLoop("quarantine", self._sort, done=lambda: not self._arrivals)
        self._hunt_began = self._last_suspect_at = self._convicted_at = -math.inf
        self._pause_left = 0.0
        self._pause: asyncio.TimerHandle | None = None

    @classmethod
    def join(cls, member: Member) -> "Quarantine":
        quarantine = _by_loop.setdefault(asyncio.get_running_loop(), cls())
        quarantine._members.add(member)
        return quarantine

    async def leave(self, member: Member) -> None:
        self._members.discard(member)
        if not self._members:
            await self._sorting.stop()
            self._admitted.clear()  # Any that were about to start would shut out the next worker's.
            self._resume()

    def receive(self, member: Member, job: Job) -> None:
        self._arrivals.setdefault(member, []).append(job)
        self._sorting.start()

    def withdraw(self, member: Member) -> list[Job]:
        """Hand back a member's jobs that have not been sorted."""
        return self._arrivals.pop(member, [])

    def allows(self, job: Job) -> bool:
        return self._pause is None or job in self._admitted

    def forget(self, job: Job) -> None:
        """The job has ended, or will not start."""
        if job in self._admitted:
            self._admitted.remove(job)
            if not self._admitted:
                self._resume()

    async def _sort(self) -> None:
        await asyncio.sleep(_SETTLE_SECONDS)
        arrivals, self._arrivals = self._arrivals, {}
        jobs = [(member, job) for member, batch in arrivals.items() for job in member.adopt(batch)]
        admitted, putting_back = [], []
        for member, job in sorted(jobs, key=lambda pair: -pair[1].interruptions):
            if job.interruptions >= FATAL_INTERRUPTIONS:
                self._convicted_at = time.monotonic()
            if not _SUSPECT <= job.interruptions < FATAL_INTERRUPTIONS:
                member.enqueue(job)
            elif self._is_cleared(job):
                job.interruptions = _PRIME_SUSPECT - 1
                putting_back.append(member.put_back(job))
            elif self._admit(job):
                admitted.append((member, job))
            else:
                # A broker pushes it back even to a loop that the culprit blocks. That must not convict it.
                job.interruptions = min(job.interruptions, _PRIME_SUSPECT)
                putting_back.append(member.put_back(job, _TURN_MS))
        if admitted and putting_back:
            await asyncio.wait(putting_back, timeout=_PUTTING_BACK_SECONDS)
            await asyncio.sleep(_SETTLE_SECONDS)
        for member, job in admitted:
            member.enqueue(job, first=True)

    def _is_cleared(self, job: Job) -> bool:
        """Once a culprit is found, the other prime suspects need not run one at a time."""
        since_conviction = time.monotonic() - self._convicted_at
        return job.interruptions >= _PRIME_SUSPECT and since_conviction < _SECONDS_BETWEEN_HUNTS

    def _admit(self, job: Job) -> bool:
        now = time.monotonic()
        if now - self._last_suspect_at > _SECONDS_BETWEEN_HUNTS and not self._admitted:
            _log.warning("Some messages were interrupted again and again; starting them a few at a time")
            self._hunt_began, self._pause_left = now, _PAUSE_SECONDS_PER_HUNT
        self._last_suspect_at = now
        if job.interruptions >= _PRIME_SUSPECT:
            # From here on interruptions convict it, once the count is in the message itself.
            if self._admitted or job.delivery.envelope.interruptions < _PRIME_SUSPECT:
                return False
            self._pause_others()
        elif len(self._admitted) >= self._width(now):
            return False
        self._admitted.add(job)
        return True

    def _width(self, now: float) -> int:
        if any(job.interruptions >= _PRIME_SUSPECT for job in self._admitted):
            return 0
        return int(_GROWTH_PER_SECOND ** min(now - self._hunt_began, 10))

    def _pause_others(self) -> None:
        if self._pause is None and self._pause_left > 0:
            self._pause = asyncio.get_running_loop().call_later(self._pause_left, self._resume)

    def _resume(self) -> None:
        if self._pause:
            self._pause_left = self._pause.when() - asyncio.get_running_loop().time()
            self._pause.cancel()
            self._pause = None
            for member in self._members:
                member.dispatch()


_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, Quarantine] = WeakValueDictionary()
