"""Finding the message that kills the process, without blaming or holding up its neighbours.

A crash interrupts every message that the process holds, so the count alone accuses them all. The quarantine
sees to it that fewer are held at each further crash. Suspects start a few at a time, the most often
interrupted first, and more for as long as the process lives. The rest wait in the store, where a crash
does not count against them. A message that is still being interrupted after that runs with no other suspect.
"""

import asyncio
import logging
import math
import sys
import time
from enum import Enum, auto
from itertools import chain
from weakref import WeakValueDictionary

from mqdelay._contract.delivery import Delivery
from mqdelay._runtime.batching import Batcher
from mqdelay._worker.job import Job

_log = logging.getLogger("mqdelay")

# In interruptions. Fewer than the first are everyday deploys and outages.
_SUSPECT, _PRIME_SUSPECT, FATAL_INTERRUPTIONS = 3, 5, 7
_BENEFIT_OF_THE_DOUBT = 4
_GROWTH_PER_SECOND = 4
TURN_MS = 1000
# Lets the last acks leave, and the other suspects arrive, before the process may die.
_SETTLE_SECONDS = 0.05
_PUTTING_BACK_SECONDS = 2.0
# For a prime suspect, nothing new starts either: it might be what kills the process. This bounds that.
_PAUSE_SECONDS_PER_HUNT = 4.0
_SECONDS_BETWEEN_HUNTS = 60.0


class Fate(Enum):
    RUN = auto()
    RUN_AS_SUSPECT = auto()
    """Ahead of the others, once `wait_for_the_rest` has returned."""
    PUT_BACK = auto()
    WAIT_ON_SERVER = auto()
    """For `TURN_MS`."""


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
        self._consumers = 0
        self._gathering: asyncio.Future[None] | None = None
        self._judging = Batcher(self._judge_together, "quarantine", limit=sys.maxsize)
        self._leaving: set[asyncio.Task[None]] = set()
        self._admitted: set[Job] = set()
        self._hunt_began = self._last_suspect_at = self._convicted_at = -math.inf
        self._pause_left = 0.0
        self._pause: asyncio.TimerHandle | None = None
        self._unpaused = asyncio.Event()

    @classmethod
    def join(cls) -> "Quarantine":
        quarantine = _by_loop.setdefault(asyncio.get_running_loop(), cls())
        quarantine._consumers += 1
        return quarantine

    async def leave(self) -> None:
        self._consumers -= 1
        if not self._consumers:
            await self._judging.close()
            self._admitted.clear()  # Any that were about to start would shut out the next worker's.
            self._resume()

    async def gather(self) -> None:
        """Returns to every consumer at once, so that the messages of one crash are judged together."""
        if self._gathering is None or self._gathering.done():
            loop = asyncio.get_running_loop()
            self._gathering = loop.create_future()
            loop.call_later(_SETTLE_SECONDS, self._gathering.set_result, None)
        await asyncio.shield(self._gathering)

    async def judge(self, jobs: list[Job]) -> list[Fate]:
        return await self._judging.submit(jobs)

    def note_leaving(self, putting_back: asyncio.Task[None]) -> None:
        self._leaving.add(putting_back)
        putting_back.add_done_callback(self._leaving.discard)

    async def wait_for_the_rest(self) -> None:
        """A crash would count against the messages that are still on their way back to the server."""
        await asyncio.sleep(0)  # The other consumers have yet to act on their verdicts.
        if self._leaving:
            await asyncio.wait(self._leaving, timeout=_PUTTING_BACK_SECONDS)
            await asyncio.sleep(_SETTLE_SECONDS)

    async def wait_until_unpaused(self) -> None:
        if self._pause:
            await self._unpaused.wait()

    def allows(self, job: Job) -> bool:
        return self._pause is None or job in self._admitted

    def forget(self, job: Job) -> None:
        """The job has ended, or will not start."""
        if job in self._admitted:
            self._admitted.remove(job)
            if not self._admitted:
                self._resume()

    async def _judge_together(self, batches: list[list[Job]]) -> list[list[Fate]]:
        jobs = sorted(chain(*batches), key=lambda job: -job.interruptions)
        fates = {job: self._judge(job) for job in jobs}
        return [[fates[job] for job in batch] for batch in batches]

    def _judge(self, job: Job) -> Fate:
        if job.interruptions >= FATAL_INTERRUPTIONS:
            self._convicted_at = time.monotonic()
        if not _SUSPECT <= job.interruptions < FATAL_INTERRUPTIONS:
            return Fate.RUN
        if self._is_cleared(job):
            job.interruptions = _PRIME_SUSPECT - 1
            return Fate.PUT_BACK
        if self._admit(job):
            return Fate.RUN_AS_SUSPECT
        # RabbitMQ delivers it again even while the culprit blocks the loop. That crash must not convict it.
        job.interruptions = min(job.interruptions, _PRIME_SUSPECT)
        return Fate.WAIT_ON_SERVER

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
            self._unpaused.clear()
            self._pause = asyncio.get_running_loop().call_later(self._pause_left, self._resume)

    def _resume(self) -> None:
        if self._pause:
            self._pause_left = self._pause.when() - asyncio.get_running_loop().time()
            self._pause.cancel()
            self._pause = None
            self._unpaused.set()


_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, Quarantine] = WeakValueDictionary()
