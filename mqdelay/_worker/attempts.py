"""One attempt at one message: whether the handler runs, and what follows."""

import asyncio
import inspect
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from mqdelay._client.client import Client, session_of
from mqdelay._contract.keys import KeyUnverifiable, Postponed, StillReading
from mqdelay._model.clock import to_datetime
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import InvalidArgument, MqdelayError, Unavailable, Unsupported
from mqdelay._model.hooks import Hook, Run, observed
from mqdelay._model.periodic import tick_id
from mqdelay._runtime.supervision import Outage
from mqdelay._worker import django
from mqdelay._worker.calls import ThreadCalls, within
from mqdelay._worker.exits import in_handler
from mqdelay._worker.handler import Handler
from mqdelay._worker.job import Job
from mqdelay._worker.message import Message, client_for, to_message
from mqdelay._worker.on_dead import call_on_dead
from mqdelay._worker.pacing import Pacer
from mqdelay._worker.quarantine import FATAL_INTERRUPTIONS
from mqdelay._worker.reports import log_expired, log_failure, log_withdrawn
from mqdelay._worker.retries import (
    Reject,
    Retry,
    Snooze,
    Verdict,
    deciding_error,
    judge,
    own_reject,
    successor_after,
    throttles_in,
)
from mqdelay._worker.stalls import thread_stack
from mqdelay._worker.ticker import Ticker

_KEY_RECHECK_MS = 1000
_SECONDS_TO_NOTICE_SHUTDOWN = 0.1
_SECONDS_THAT_A_KEY_CHECK_HOLDS = 0.05


class Intake(Protocol):
    """What an attempt needs of its consumer."""

    stopping: bool
    is_gated: bool
    """False while no pause or limit applies, which spares the usual message all of their checks."""

    def seconds_to_start(self, job: Job, needs_turn: bool) -> float:
        """If this is 0, the attempt must start at once: a limit has counted it."""

    def throttle(self, job: Job, seconds: float) -> None: ...
    async def regain(self, job: Job) -> None: ...


class NoTurn(BaseException):
    """The job may not start yet after all, and has to queue again."""


class Attempts:
    """Decides what becomes of each delivery. This is all the delivery policy there is."""

    def __init__(
        self,
        handler: Handler,
        client: Client,
        hooks: Sequence[Hook],
        threads: ThreadCalls | None,
        ticker: Ticker | None,
        intake: Intake,
    ) -> None:
        self._intake = intake
        self._handler = handler
        self._client = client
        self._session = session = session_of(client)
        self._handlers_client = client_for(client, handler.is_async)
        self._clock = session.clock
        self._hooks = hooks
        self._threads = threads
        self._ticker = ticker
        self._keys_outage = Outage(f"{handler} cannot reach the key records, so keyed messages wait")
        self._pacer = Pacer.of_running_loop()
        self._key_checks = 0

    async def make(self, job: Job) -> None:
        """Run the handler if it should run, and leave in the job what is to become of the message."""
        try:
            job.successor = await self._make(job)
        except Exception as error:
            job.successor = await self._conclude(job, error, Verdict("dead"))
        finally:
            in_handler.set(False)  # Or the tasks that the consumer starts next pass for the handler's.

    async def _make(self, job: Job) -> Envelope | None:
        envelope = job.delivery.envelope
        if envelope.due_ms > self._clock.now_ms():
            return job.unstarted()

        refusal: BaseException | None = None
        if job.interruptions >= FATAL_INTERRUPTIONS:
            reason = f"its worker died {job.interruptions} times in a row while holding it"
            refusal = own_reject("a message that kills its worker", reason)
        elif envelope.key is not None:
            try:
                if not await self._key_is_current(job):
                    log_withdrawn(self._handler, envelope)
                    return None
            except Postponed as postponed:
                return replace(
                    job.unstarted(), due_ms=postponed.due_ms, first_due_ms=None, late_since_ms=None
                )
            except (KeyUnverifiable, Unsupported) as error:
                refusal = own_reject("a message with an unknown key", f"its key cannot be checked: {error}")
            except (MqdelayError, StillReading):
                return self._put_off(job)
            if self._ticker and not refusal and envelope.id == tick_id(envelope.topic, envelope.key):
                try:
                    return await self._ticker.fire(job.unstarted())
                except MqdelayError:
                    return self._put_off(job)

        while self._pacer.must_wait():
            await self._pacer.wait()
        if not job.delivery.held:  # It went to other workers while a handler blocked the event loop.
            return None
        if self._intake.is_gated:
            refusal = job.failure if refusal is None else refusal
            await self._take_turn(job, refusal is None)
        job.started_at = time.monotonic()
        if not self._hooks:
            return await self._run(job, refusal, None)
        run = Run(
            id=envelope.id,
            topic=envelope.topic,
            group=self._handler.group,
            key=envelope.key,
            headers=dict(envelope.headers),
            attempt=envelope.attempt,
            due_at=to_datetime(envelope.attempt_due_ms),
            started_at=to_datetime(self._clock.now_ms()),
            _first_due_at=None if envelope.first_due_ms is None else to_datetime(envelope.first_due_ms),
        )
        with observed((hook.handling for hook in self._hooks), run):
            return await self._run(job, refusal, run)

    async def _take_turn(self, job: Job, will_run: bool) -> None:
        envelope = job.delivery.envelope
        while seconds := self._intake.seconds_to_start(job, will_run and not self._is_expired(envelope)):
            if seconds > _SECONDS_THAT_A_KEY_CHECK_HOLDS:
                raise NoTurn
            await asyncio.sleep(seconds)

    def _put_off(self, job: Job) -> Envelope:
        return job.unstarted().moved_to(self._clock.due_after(_KEY_RECHECK_MS))

    async def _key_is_current(self, job: Job) -> bool:
        keys = self._session.backend.keys
        # In an outage one check at a time waits for its deadline, and leaves the other slots free.
        if self._keys_outage.ongoing and self._key_checks:
            raise Unavailable("the key records are out of reach")
        self._key_checks += 1
        try:
            checked, is_current = None, False
            # A store says no for a lease that was lost too, which says nothing of a later delivery.
            while not is_current and checked is not job.delivery:
                checked = job.delivery
                is_current = await keys.is_current(checked)
        except MqdelayError as error:
            self._keys_outage.begin(error)
            raise
        except (Postponed, StillReading):
            self._keys_outage.end()
            raise
        finally:
            self._key_checks -= 1
        self._keys_outage.end()
        return is_current

    async def _run(self, job: Job, refusal: BaseException | None, run: Run | None) -> Envelope | None:
        envelope = job.delivery.envelope
        if envelope.expires_ms is not None and refusal is None and self._is_expired(envelope):
            self._expire(job, run)
            return None
        try:
            if refusal is not None:
                raise refusal
            message = self.read(job)
            if run:
                run.body = message.body
            if (timeout := self._handler.timeout) is None:
                await self._call(job, message)
            else:
                await within(timeout, self._call(job, message), lambda: _abandoned_stack(job))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and await self._is_shutdown():
                raise
            return await self._fail(job, error, run)
        job.decided = True
        if run:
            run.outcome = "done"
        return None

    def _is_expired(self, envelope: Envelope) -> bool:
        return envelope.expires_ms is not None and envelope.is_expired_at(self._clock.now_ms())

    def _expire(self, job: Job, run: Run | None) -> None:
        job.decided = True
        log_expired(self._handler, job.delivery.envelope, self._clock.now_ms())
        if run:
            run.outcome = "expired"
            with suppress(Exception):  # The topic's type may have validators of the user's.
                run.body = self._handler.topic.decode(job.delivery.envelope.body)

    async def _is_shutdown(self) -> bool:
        """Any other cancellation is the handler's own doing, and so a failure."""
        task = asyncio.current_task()
        if not (task and task.cancelling()):
            return False
        # `asyncio.run` cancels every task at once, before the worker knows of it.
        if not self._intake.stopping:
            await asyncio.sleep(_SECONDS_TO_NOTICE_SHUTDOWN)
        while not self._intake.stopping and task.uncancel():
            pass
        return self._intake.stopping

    async def _fail(self, job: Job, raised: BaseException, run: Run | None) -> Envelope | None:
        envelope, error = job.delivery.envelope, deciding_error(raised)
        for throttled in throttles_in(raised):
            self._intake.throttle(job, throttled.after_ms / 1000)
        if self._handler.is_async and not isinstance(error, Retry | Snooze | Reject):
            await django.drop_broken_async_connections()
        verdict = judge(error, envelope, self._handler.retry_waits, self._clock)
        if envelope.key is not None:
            await self._intake.regain(job)  # Or a lost lease would pass for a cancel.
            # The successor is checked when it falls due.
            with suppress(MqdelayError, KeyUnverifiable, Postponed, StillReading):
                if not await self._key_is_current(job):
                    verdict = Verdict("withdrawn")
        successor = await self._conclude(job, raised, verdict)
        job.decided = verdict.outcome != "withdrawn"
        if run:
            run.outcome, run.error = verdict.outcome, error
        return successor

    async def _conclude(self, job: Job, raised: BaseException, verdict: Verdict) -> Envelope | None:
        envelope, error = job.delivery.envelope, deciding_error(raised)
        log_failure(self._handler, envelope, raised, verdict)
        if verdict.outcome == "dead":
            await call_on_dead(self._handler, self._client, job, error)
        # The wait starts last, so that a round one is still round when it is sent.
        return successor_after(verdict, error, envelope, self._clock)

    def read(self, job: Job) -> Message[Any]:
        envelope = job.delivery.envelope
        try:
            body = self._handler.topic.decode(envelope.body)
        except InvalidArgument as error:
            raise own_reject("an unreadable message", str(error)) from None
        return to_message(envelope, body, self._handlers_client)

    async def _call(self, job: Job, message: Message[Any]) -> None:
        handler = self._handler
        in_handler.set(True)
        if self._threads is None:
            result = handler.function(message)
        else:
            result = await self._threads.call(job, handler.function, message)
        # A plain decorator can hide an async handler, which must not be acked without having run.
        if result is not None and inspect.isawaitable(result):
            job.coroutine = result
            result = await self._pacer.pace(result)
        # `return` for `raise` must not lose the message.
        if result is not None and isinstance(result, Retry | Snooze | Reject):
            raise result


def _abandoned_stack(job: Job) -> str:
    return thread_stack(job.thread) if job.thread and not job.coroutine else ""
