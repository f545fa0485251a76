"""One handler's flow of deliveries: how many are held, how many run, and how they stop."""

import asyncio
import contextvars
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from mqdelay._client.client import Client, session_of
from mqdelay._contract.delivery import Delivery, Subscription
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import MqdelayError
from mqdelay._model.hooks import Hook
from mqdelay._runtime.read_ahead import LONGEST_WAIT_SECONDS, ReadAhead
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._runtime.tasks import cancel_and_wait, start_task
from mqdelay._worker.attempts import Attempts, NoTurn
from mqdelay._worker.brakes import Brakes
from mqdelay._worker.calls import ThreadCalls
from mqdelay._worker.early import EarlyJobs
from mqdelay._worker.handler import Handler
from mqdelay._worker.job import Job
from mqdelay._worker.limiter import Limiter
from mqdelay._worker.quarantine import TURN_MS, Fate, Quarantine, count_interruptions
from mqdelay._worker.settling import Settler
from mqdelay._worker.stalls import AttemptWatch
from mqdelay._worker.ticker import Ticker

_log = logging.getLogger("mqdelay")

_SECONDS_TO_CANCEL = 1.0
_FEWEST_SPARE_THREADS = 16
_PASSING_THROUGH = 128  # Room for one customer's overflow to come and go, while others run.
_SHARE_FOR_GIVING_BACK = 0.8  # Of the time after the grace period. The last acks need the rest.


class Consumer:
    def __init__(
        self, handler: Handler, client: Client, hooks: Sequence[Hook], ticker: Ticker | None
    ) -> None:
        self._handler = handler
        self.session = session = session_of(client)
        self._threads = None
        # An attempt that times out keeps its thread, so a spare one takes over its slot.
        self._spare_threads = max(handler.concurrency, _FEWEST_SPARE_THREADS) if handler.timeout else 0
        self._no_threads = Outage(f"{handler} cannot start any attempt, and needs a restart")
        if not handler.is_async:
            executor = session.new_executor(handler.concurrency + self._spare_threads, f"mqdelay {handler}")
            self._threads = ThreadCalls(executor, self._thread_freed)
        self._settler = Settler(handler)
        self._attempts = Attempts(handler, client, hooks, self._threads, ticker, self)
        self.watch = AttemptWatch(handler, lambda: list(self._running), self._has_backlog)
        self.inbox = Inbox(handler.group, handler.topic.name)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._task_name = f"mqdelay {handler}"
        self._quarantine = Quarantine.join()
        self._interrupted: list[Job] = []
        self._screening = BackgroundLoop(
            f"suspects of {handler}", self._screen, done=lambda: not self._interrupted
        )
        self._held_up = BackgroundLoop(
            f"dispatch of {handler}", self._dispatch_later, done=lambda: not self._is_held_up()
        )
        self._read_ahead = ReadAhead(handler.concurrency)
        self._subscription: Subscription | None = None
        self._early = EarlyJobs(session.clock, self._enqueue)
        self._waiting: deque[Job] = deque()
        self._waiting_bytes = 0
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._subscribed_ms = session.clock.now_ms()
        self.stopping = False
        self.is_gated = bool(handler.limits)
        self._hurried = self._loop.create_future()
        self._wait_check: asyncio.TimerHandle | None = None
        timers = session.virtual_timers or self._loop
        self._limiter = None
        if handler.limits:
            self._limiter = Limiter(
                handler.limits,
                session.clock,
                timers,
                exact=timers is not self._loop,
                read=self._attempts.read,
                admit=self._queue_for_a_slot,
                overflow=partial(self._put_back, late=True),
                resize=self._resize,
            )
        spacing = self._limiter.spacing if self._limiter else 0
        self.brakes = Brakes(handler, session, timers, spacing, self._obey_brakes, self._should_lead)

    @property
    def healthy(self) -> bool:
        is_up = not self.stopping and self._subscription is not None and self._subscription.healthy
        return is_up and self.brakes.healthy and not self.watch.stalled and not self.out_of_threads

    @property
    def out_of_threads(self) -> bool:
        return not self.stopping and self._slots() <= 0

    @property
    def abandoned_threads(self) -> int | None:
        return len(self._threads.abandoned) if self._threads and self._spare_threads else None

    @property
    def waiting_for_a_turn(self) -> list[Job]:
        return list(self._limiter.waiting()) if self._limiter else []

    async def subscribe(self) -> None:
        await self.brakes.start()
        capacity = self._capacity()
        subscription = await self.session.use().subscribe(self.inbox, capacity, self._receive)
        self._subscription = self._settler.subscription = subscription
        subscription.keep_while_blocked(self._started)
        if self._capacity() != capacity:  # The first deliveries may come before `subscribe` returns.
            self._resize()

    async def drain(self, grace: float) -> None:
        """Stop fetching, let handlers finish within `grace` seconds, and give back the rest.

        Whatever the server does, it takes no longer than that and the client's timeout.
        """
        grace_ends, timeout = self._loop.time() + grace, self.session.timeout
        self.stopping = True
        try:
            if self._subscription:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(grace_ends + timeout / 4):
                        await self._subscription.stop()
            for job in self._adopt(self._take_interrupted()):
                self._put_back(job)
            self._put_back_waiting()
            finishing = start_task(self._wait_for_tasks(grace_ends), self._task_name)
            await asyncio.wait([finishing, self._hurried], return_when=asyncio.FIRST_COMPLETED)
            await cancel_and_wait(finishing)
        finally:
            await self._close(min(grace_ends, self._loop.time()), timeout)

    def end_grace(self) -> None:
        self._hurried.cancel()

    def _adopt(self, jobs: list[Job]) -> list[Job]:
        """Give each job here whose delivery was lost its new one, and return the other arrivals."""
        lost: defaultdict[Hashable, list[Job]] = defaultdict(list)
        unstarted = [*self._early.timers, *self.waiting_for_a_turn, *self._waiting]
        for job in [*unstarted, *self._settler.remembered, *self._running]:
            if not job.delivery.held:
                lost[job.delivery.fingerprint].append(job)
        strangers = []
        for arrival in jobs:
            if not (lost and (same := lost.get(arrival.delivery.fingerprint))):
                strangers.append(arrival)
                continue
            job = same.pop()
            job.delivery = arrival.delivery
            self._settler.settle_remembered(job)
        return strangers

    def _enqueue(self, job: Job, *, first: bool = False) -> None:
        if self.stopping or (self.is_gated and not self.brakes.released):
            self._put_back(job)
        elif self._early.hold(job):
            self._fit_early(len(job.delivery.envelope.body))
        elif self._limiter:
            self._limiter.enter(job, first=first)
        else:
            self._queue_for_a_slot(job, first)

    def seconds_to_start(self, job: Job, needs_turn: bool) -> float:
        if not self.brakes.released:
            return math.inf
        return self._limiter.seconds_to_start(job) if self._limiter and needs_turn else 0

    def throttle(self, job: Job, seconds: float) -> None:
        if self._limiter and self._limiter.has_customers:
            self._limiter.throttle(job, seconds)
        else:
            self.brakes.throttle(seconds)

    async def regain(self, job: Job) -> None:
        await self._settler.regain(job)

    def _queue_for_a_slot(self, job: Job, first: bool = False) -> None:
        if not self._waiting and self._may_start(job):
            self._start(job)
            return
        size = len(job.delivery.envelope.body)
        self._waiting_bytes += size
        (self._waiting.appendleft if first else self._waiting.append)(job)
        if self._waiting[0] is job:  # Otherwise, what holds up the first one holds up this one too.
            self._dispatch()
        if self._waiting:
            if self._read_ahead.note_waiting(self._waiting_bytes, size):
                self._resize()
            self._wait_check = self._wait_check or self._loop.call_later(
                LONGEST_WAIT_SECONDS, self._check_wait
            )

    def _put_back(self, job: Job, wait_ms: int = 0, *, late: bool = False) -> asyncio.Task[None]:
        """Replacing a message with itself, unlike letting it go, does not count as an interruption.

        With `late`, the wait shows as lateness.
        """
        self._forget(job)
        successor = job.unstarted()
        if late:
            successor = replace(successor, late_since_ms=successor.attempt_due_ms)
        if wait_ms:
            successor = successor.moved_to(max(successor.due_ms, self.session.clock.due_after(wait_ms)))
        return self._settler.replace(job, successor)

    def _dispatch(self) -> None:
        while self._waiting and self._may_start(self._waiting[0]):
            self._start(self._take_waiting())
        if self._is_held_up():
            self._held_up.start()

    def _is_held_up(self) -> bool:
        return bool(self._waiting) and not self._quarantine.allows(self._waiting[0])

    async def _dispatch_later(self) -> None:
        await self._quarantine.wait_until_unpaused()
        self._dispatch()

    def _receive(self, delivery: Delivery) -> None:
        job = Job(delivery, 0, time.monotonic())
        if delivery.interruptions or delivery.envelope.interruptions:
            job.interruptions = count_interruptions(delivery, self._subscribed_ms)
        if not job.interruptions:
            self._enqueue(job)
        elif not self.stopping:
            self._interrupted.append(job)
            self._screening.start()
        elif self._adopt([job]):
            self._enqueue(job)

    def _take_interrupted(self) -> list[Job]:
        jobs, self._interrupted = self._interrupted, []
        return jobs

    async def _screen(self) -> None:
        await self._quarantine.gather()
        jobs, suspects = self._adopt(self._take_interrupted()), []
        for job, fate in zip(jobs, await self._quarantine.judge(jobs), strict=True):
            if fate is Fate.RUN:
                self._enqueue(job)
            elif fate is Fate.RUN_AS_SUSPECT:
                suspects.append(job)
            else:
                self._quarantine.note_leaving(self._put_back(job, 0 if fate is Fate.PUT_BACK else TURN_MS))
        if suspects:
            await self._quarantine.wait_for_the_rest()
        for job in suspects:
            self._enqueue(job, first=True)

    def _fit_early(self, last_size: int) -> None:
        """Messages that are not due yet must neither keep a free slot empty nor fill the memory."""
        early, free_slots = len(self._early.timers), self._handler.concurrency - len(self._running)
        if self._limiter:  # Reading ahead ends by giving back what waits, and waiting is usual here.
            return
        if self._read_ahead.note_waiting(self._early.body_bytes + self._waiting_bytes, last_size):
            self._resize()
        is_crowded = free_slots and early >= free_slots + self._read_ahead.count
        if is_crowded and self._read_ahead.note_early(early, self._early.body_bytes // early):
            self._resize()

    def _may_start(self, job: Job) -> bool:
        slots = self._slots() if self._threads else self._handler.concurrency
        return len(self._running) < slots and not self.stopping and self._quarantine.allows(job)

    def _slots(self) -> int:
        if not (self._threads and self._threads.abandoned):
            return self._handler.concurrency
        return self._handler.concurrency - max(0, len(self._threads.abandoned) - self._spare_threads)

    def _should_lead(self) -> bool:
        """Stuck attempts still count towards `at_once`, so another process could start nothing either."""
        counts_attempts = any(limit.at_once for limit in self._handler.limits)
        return self._slots() > 0 and (counts_attempts or not self.watch.stalled)

    def _thread_freed(self) -> None:
        self._no_threads.end()
        self._resize()
        self._dispatch()

    def _started(self) -> list[Delivery]:
        """Safe on any thread."""
        jobs = list(self._running) + list(self._settler.tasks.values())
        return [job.delivery for job in jobs if job.started_at]

    async def _has_backlog(self) -> bool:
        if self._waiting or self.waiting_for_a_turn:
            return True
        with suppress(MqdelayError):
            stats = await self.session.backend.admin.stats([self.inbox], estimate=True)
            return [one.ready for one in stats.groups or () if (one.group, one.topic) == self.inbox] != [0]
        return True  # A server that cannot count may well have some.

    def _start(self, job: Job) -> None:
        if job.delivery.held:
            # A context of its own keeps one message's context variables from reaching the next.
            self._running[job] = self._loop.create_task(
                self._handle(job), name=self._task_name, context=self._context.copy()
            )
        else:
            self._forget(job)

    def _forget(self, job: Job) -> None:
        self._quarantine.forget(job)
        if self._limiter:
            self._limiter.leave(job)

    def _take_waiting(self) -> Job:
        job = self._waiting.popleft()
        self._waiting_bytes -= len(job.delivery.envelope.body)
        return job

    async def _handle(self, job: Job) -> None:
        had_turn = True
        try:
            if job not in self._running:  # An eager task begins inside `create_task`.
                await asyncio.sleep(0)
            started = time.monotonic()
            await self._attempts.make(job)
        except NoTurn:
            had_turn = False
        except asyncio.CancelledError:
            if not self.stopping:  # At shutdown, `_close` gives it back.
                self._put_back(job)
            raise
        else:
            seconds = time.monotonic() - started
            self._settler.settle(job, seconds)
            if not self._limiter and self._read_ahead.note_run(seconds, len(job.delivery.envelope.body)):
                self._resize()
        finally:
            self._running.pop(job, None)
            if self._limiter or job.interruptions:
                self._forget(job)
            if not had_turn:
                self._enqueue(job, first=True)
            if self._waiting:
                self._dispatch()
            if self._spare_threads and self.out_of_threads:
                self._no_threads.begin("all of its threads are in attempts that timed out and never ended")

    def _check_wait(self) -> None:
        self._wait_check = None
        lacks_threads = self._slots() < self._handler.concurrency
        if not self._waiting or not (self._read_ahead.count or lacks_threads):
            return
        if time.monotonic() - self._waiting[0].received_at < LONGEST_WAIT_SECONDS:
            self._wait_check = self._loop.call_later(LONGEST_WAIT_SECONDS, self._check_wait)
        else:
            self._read_ahead.stop()
            self._resize()
            self._put_back_waiting()

    def _obey_brakes(self) -> None:
        self.is_gated = self.brakes.paused or bool(self._limiter)
        self._resize()
        if not self.brakes.released:
            self._put_back_waiting()

    def _capacity(self) -> int:
        if not (self.brakes.released and (slots := self._slots())):
            return 0
        if self._limiter and self._limiter.has_customers:
            slots += _PASSING_THROUGH + self._limiter.room
        return slots + self._read_ahead.count

    def _resize(self) -> None:
        if self._subscription and not self.stopping:
            self._subscription.resize(self._capacity())

    def _put_back_waiting(self) -> None:
        waiting = [self._take_waiting() for _ in range(len(self._waiting))]
        limited = self._limiter.take_all() if self._limiter else []
        for job in [*waiting, *limited, *self._early.take_all()]:
            self._put_back(job)

    async def _wait_for_tasks(self, deadline: float) -> None:
        while (tasks := self._unfinished_tasks()) and (left := deadline - self._loop.time()) > 0:
            await asyncio.wait(tasks, timeout=left)

    def _unfinished_tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in [*self._settler.tasks, *self._running.values()] if not task.done()]

    async def _close(self, began: float, timeout: float) -> None:
        await self._screening.wait(timeout / 4)  # It puts back the jobs that it has in hand.
        await self._cancel_handlers(min(_SECONDS_TO_CANCEL, timeout / 4))
        await self._wait_for_tasks(began + timeout * _SHARE_FOR_GIVING_BACK)
        for task in self._unfinished_tasks():
            task.cancel()
        if self._subscription:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(began + timeout):
                    await self._subscription.close()
        await self._wait_for_tasks(began + timeout)
        await self._wait_for_threads(began + timeout)
        await self.watch.close()
        await self._screening.stop()
        await self._held_up.stop()
        await self._quarantine.leave()
        await self.brakes.close()  # Last, so that the next leader starts nothing beside these handlers.
        self._settler.close()
        for timer in [self._wait_check, *self._early.timers.values()]:
            if timer:
                timer.cancel()
        if self._threads:
            self._threads.close()

    async def _wait_for_threads(self, deadline: float) -> None:
        """They may still be using what the worker's lifespan opened."""
        if self._threads and self._threads.abandoned:
            _, left = await asyncio.wait(self._threads.abandoned, timeout=deadline - self._loop.time())
            if left:
                message = "%s stops with %d threads still in its handler"
                _log.error(message, self._handler, len(left), extra=self._handler.log_fields)

    async def _cancel_handlers(self, seconds: float) -> None:
        if not (unfinished := dict(self._running)):
            return
        _log.warning(
            "%s gives back %d unfinished messages",
            self._handler,
            len(unfinished),
            extra=self._handler.log_fields,
        )
        for task in unfinished.values():
            task.cancel()
        await asyncio.wait(unfinished.values(), timeout=seconds)
        for job, task in unfinished.items():
            self._forget(job)
            if task.cancelled() or not task.done():
                self._put_back(job)
