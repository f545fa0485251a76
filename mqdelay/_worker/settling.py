"""Telling the server what became of each message, through outages and lost deliveries."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from mqdelay._contract.delivery import Subscription
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import MqdelayError
from mqdelay._model.log_fields import message_fields
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.tasks import start_task
from mqdelay._worker.handler import Handler
from mqdelay._worker.job import Job

_log = logging.getLogger("mqdelay")

_SECONDS_TO_REMEMBER = 300.0
_SECONDS_TO_LOSE_A_DELIVERY = 0.5  # Half of the shortest lease.


class Settler:
    def __init__(self, handler: Handler) -> None:
        self.subscription: Subscription | None = None
        self.tasks: dict[asyncio.Task[None], Job] = {}
        self.remembered: dict[Job, asyncio.TimerHandle] = {}
        """Attempts that ended while their delivery was lost, kept for a while in case it comes back."""
        self._handler = handler
        self._context = contextvars.copy_context()

    def settle(self, job: Job, seconds: float) -> None:
        """Apply the result of an attempt that took this long."""
        if seconds > _SECONDS_TO_LOSE_A_DELIVERY and job.decided:
            self._remember(job)
            self._spawn(job, self._regain_and_settle(job))
        else:
            self._settle(job)

    def settle_remembered(self, job: Job) -> None:
        if expiry := self.remembered.pop(job, None):
            expiry.cancel()
            self._settle(job)

    def replace(self, job: Job, successor: Envelope) -> asyncio.Task[None]:
        return self._spawn(job, self._replace(job, successor))

    async def regain(self, job: Job) -> None:
        if self.subscription and time.monotonic() - job.received_at > _SECONDS_TO_LOSE_A_DELIVERY:
            with suppress(MqdelayError):
                await self.subscription.regain(job.delivery)

    def close(self) -> None:
        for expiry in self.remembered.values():
            expiry.cancel()

    def _settle(self, job: Job) -> None:
        if not job.delivery.held:
            self._remember(job)
        elif job.successor is None:
            job.delivery.ack()
        else:
            self.replace(job, job.successor)

    async def _regain_and_settle(self, job: Job) -> None:
        await self.regain(job)
        if job.delivery.held:
            self.settle_remembered(job)

    def _remember(self, job: Job) -> None:
        if job.decided:
            loop = asyncio.get_running_loop()
            self.remembered[job] = loop.call_later(_SECONDS_TO_REMEMBER, self.remembered.pop, job)

    def _spawn(self, job: Job, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = start_task(work, f"mqdelay {self._handler}", self._context.copy())
        self.tasks[task] = job
        task.add_done_callback(self.tasks.pop)
        return task

    async def _replace(self, job: Job, successor: Envelope) -> None:
        backoff = Backoff()
        while job.delivery.held:
            try:
                await job.delivery.replace(successor)
                return
            except MqdelayError as error:
                if not backoff.failures:
                    _log.warning(
                        "%s holds message %r until it can be stored: %s",
                        self._handler,
                        successor.id,
                        error,
                        extra=message_fields(self._handler.group, job.delivery.envelope),
                    )
                await backoff.pause()
        self._remember(job)
