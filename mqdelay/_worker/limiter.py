"""Making messages wait for their turn. It runs only in the process that leads the topic, so it is exact.

A message passes its limits in order, and waits in the queue of the first that has no room. A topic's queue
is bounded by what the consumer fetches. A customer's queue holds a few seconds of work, and the rest goes
back to the server until about when its turn comes, which leaves room for the other customers.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mqdelay._model.clock import Clock
from mqdelay._runtime.timers import Timer, Timers
from mqdelay._worker.allowance import Allowance, Allowances
from mqdelay._worker.job import Job
from mqdelay._worker.limit import Limit
from mqdelay._worker.message import Message
from mqdelay._worker.retry_waits import round_wait_down

_QUEUE_SECONDS = 5.0
_MOST_IN_A_QUEUE, _MOST_QUEUED, _MOST_QUEUED_BYTES = 256, 4096, 16 * 1024 * 1024
_KEPT_READY = 16  # Under `at_once`, a turn may come at any moment.
_TRIM_SECONDS = 1.0
_SHORTEST_RETURN, _RETURN_EARLY, _LONGEST_RETURN = 0.5, 1.0, 1200.0
# A guess from hanging attempts may be far too long, so the wait grows with how late the message is.
_FIRST_GUESSED_RETURN, _GROWTH = 30.0, 20


@dataclass(slots=True)
class _Passage:
    customers: Sequence[Hashable]
    """One for each limit."""
    passed: list[Allowance] = field(default_factory=list)
    started_at: float | None = None


class Limiter:
    """Gives each job to `admit` when its turn comes, or to `overflow` with a wait in milliseconds."""

    def __init__(
        self,
        limits: Sequence[Limit],
        clock: Clock,
        timers: Timers,
        exact: bool,
        *,
        read: Callable[[Job], Message[Any]],
        admit: Callable[[Job], None],
        overflow: Callable[[Job, int], object],
        resize: Callable[[], None],
    ) -> None:
        self.room = 0
        """How many more messages the consumer should hold, to make up for those in customers' queues."""
        self._limits = [Allowances(limit, exact) for limit in limits]
        self.has_customers = any(limit.per for limit in limits)
        self.spacing = max(limit.spacing + limit.catch_up for limit in self._limits)
        self._clock = clock
        self._timers = timers
        self._read = read
        self._admit = admit
        self._overflow = overflow
        self._resize = resize
        self._passages: dict[Job, _Passage] = {}
        self._queueing: dict[Allowance, None] = {}
        self._to_serve: list[Allowance] = []
        self._queued = self._queued_bytes = 0
        self._trimming: Timer | None = None

    def waiting(self) -> Iterator[Job]:
        return (job for allowance in self._queueing for job in allowance.queue)

    def enter(self, job: Job, *, first: bool = False) -> None:
        if job.delivery.envelope.is_expired_at(self._clock.now_ms()):
            self._admit(job)  # It will not start, so it needs no turn.
            return
        try:
            self._passages[job] = _Passage(self._customers_of(job))
        except (Exception, SystemExit) as error:
            job.failure = error
            self._admit(job)
        else:
            self._advance(job, first)

    def seconds_to_start(self, job: Job) -> float:
        """For a job that was admitted. If this is 0, its start has been counted."""
        if not (passage := self._passages.get(job)) or len(passage.passed) < len(self._limits):
            return math.inf
        now = self._timers.time()
        if (seconds := max(allowance.seconds_to_start(now) for allowance in passage.passed)) > 0:
            return seconds
        passage.started_at = now
        for allowance in passage.passed:
            allowance.start(now)
        return 0

    def throttle(self, job: Job, seconds: float) -> None:
        for allowance in self._passages[job].passed if job in self._passages else ():
            if allowance.limit.per:
                allowance.throttle(self._timers.time() + seconds)

    def leave(self, job: Job) -> None:
        """The job has ended, or will not start."""
        if passage := self._passages.pop(job, None):
            began = passage.started_at
            for allowance in passage.passed:
                allowance.release(None if began is None else self._timers.time() - began)
            for allowance in passage.passed:
                self._serve(allowance)

    def take_all(self) -> list[Job]:
        jobs: list[Job] = []
        for allowance in list(self._queueing):
            jobs += [self._dequeue(allowance) for _ in range(len(allowance.queue))]
            self._serve(allowance)
        self._trim()
        return jobs

    def _customers_of(self, job: Job) -> tuple[Hashable, ...]:
        if not self.has_customers:
            return (None,) * len(self._limits)
        message = self._read(job)
        customers = tuple(limit.per and limit.per(message) for limit in self._limits)
        hash(customers)
        return customers

    def _advance(self, job: Job, first: bool = False) -> None:
        passage, now = self._passages[job], self._timers.time()
        for index in range(len(passage.passed), len(self._limits)):
            allowance = self._limits[index].of(passage.customers[index])
            if allowance.queue or allowance.is_full or allowance.opens_at > now:
                self._make_wait(job, allowance, first)
                return
            allowance.admit(now)
            passage.passed.append(allowance)
        self._admit(job)

    def _make_wait(self, job: Job, allowance: Allowance, first: bool) -> None:
        size = len(job.delivery.envelope.body)
        if allowance.limit.per:
            is_crowded = self._queued >= _MOST_QUEUED or self._queued_bytes + size > _MOST_QUEUED_BYTES
            if is_crowded or self._is_too_long(allowance, 1):
                self._send_back(job, allowance)
                return
            self._queued, self._queued_bytes = self._queued + 1, self._queued_bytes + size
            self._trimming = self._trimming or self._trim_later()
        (allowance.queue.appendleft if first else allowance.queue.append)(job)
        self._queueing[allowance] = None
        self._set_timer(allowance)
        if self._queued > self.room:
            self._set_room(max(16, 2 * self.room))

    def _serve(self, allowance: Allowance) -> None:
        """Serving one queue can free a turn in another. A list of them keeps that from recursing."""
        self._to_serve.append(allowance)
        if len(self._to_serve) == 1:
            try:
                for each in self._to_serve:
                    self._admit_from(each)
            finally:
                self._to_serve.clear()

    def _admit_from(self, allowance: Allowance) -> None:
        now = self._timers.time()
        while allowance.queue and not allowance.is_full and allowance.opens_at <= now:
            job = self._dequeue(allowance)
            if not job.delivery.held:
                self._admit(job)  # The consumer drops it, at no cost in turns.
                continue
            allowance.admit(now)
            self._passages[job].passed.append(allowance)
            self._advance(job)
        self._set_timer(allowance)
        allowance.limit.rest_if_idle(allowance, now)

    def _set_timer(self, allowance: Allowance) -> None:
        if allowance.timer:
            allowance.timer.cancel()
            allowance.timer = None
        if allowance.queue and not allowance.is_full:
            allowance.timer = self._timers.call_at(allowance.opens_at, partial(self._serve, allowance))

    def _dequeue(self, allowance: Allowance, *, last: bool = False) -> Job:
        job = allowance.queue.pop() if last else allowance.queue.popleft()
        if allowance.limit.per:
            self._queued -= 1
            self._queued_bytes -= len(job.delivery.envelope.body)
        if not allowance.queue:
            del self._queueing[allowance]
            self._set_timer(allowance)
        return job

    def _is_too_long(self, allowance: Allowance, more: int) -> bool:
        now, length = self._timers.time(), len(allowance.queue) + more
        if length <= _KEPT_READY and allowance.is_full and allowance.opens_at <= now:
            return False
        last_turn = allowance.queue_ends_at(now) - (1 - more) * allowance.seconds_each(now)
        return length > _MOST_IN_A_QUEUE or last_turn > now + _QUEUE_SECONDS

    def _send_back(self, job: Job, allowance: Allowance) -> None:
        now, late_ms = self._timers.time(), self._clock.now_ms() - job.delivery.envelope.attempt_due_ms
        each = allowance.seconds_each(now)
        turn_at = max(allowance.returns_at + each, allowance.queue_ends_at(now))
        longest = _LONGEST_RETURN
        if each > allowance.limit.spacing:
            guessed = max(_FIRST_GUESSED_RETURN, _GROWTH * late_ms / 1000, allowance.opens_at - now)
            longest = min(longest, guessed)
        allowance.returns_at = min(turn_at, now + longest)
        # The rounder a wait, the fewer rungs it takes on RabbitMQ.
        if turn_at > now + longest:
            self._overflow(job, round_wait_down(round(longest * 1000)))
        else:
            seconds = max(_SHORTEST_RETURN, turn_at - now - _RETURN_EARLY)
            self._overflow(job, round(round(seconds, 1 if seconds < 10 else 0) * 1000))
        allowance.limit.rest_if_idle(allowance, now)

    def _trim_later(self) -> Timer:
        return self._timers.call_at(self._timers.time() + _TRIM_SECONDS, self._trim)

    def _trim(self) -> None:
        """A queue that was short enough can turn out to be too long, after a hang or a throttle."""
        for allowance in [each for each in self._queueing if each.limit.per]:
            while allowance.queue and self._is_too_long(allowance, 0):
                self._send_back(self._dequeue(allowance, last=True), allowance)
        if self._trimming:
            self._trimming.cancel()
        self._trimming = self._trim_later() if self._queued else None
        if not self._queued and self.room:
            self._set_room(0)

    def _set_room(self, room: int) -> None:
        self.room = room
        self._resize()
