"""The one way to start, stop and watch a background loop."""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from weakref import WeakSet

from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.tasks import cancel_and_wait, start_task

_log = logging.getLogger("mqdelay")


class Outage:
    """Logs a trouble as it begins and as it ends, and not at every failed try in between.

    `consequence` says what the trouble means for the user, as in "Cannot read the queue".
    """

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._kinds: set[type] = set()

    @property
    def ongoing(self) -> bool:
        return bool(self._kinds)

    def begin(self, cause: object) -> None:
        """A new kind of cause is logged too: a server that was down may now refuse the password."""
        if type(cause) not in self._kinds:
            self._kinds.add(type(cause))
            _log.warning("%s: %s", self._consequence, cause)

    def end(self) -> None:
        if self.ongoing:
            _log.info("Recovered from: %s", self._consequence)
            self._kinds.clear()


class Crash:
    """Logs a background task's unexpected error once. `any_crashed()` is true until it ends."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def ongoing(self) -> bool:
        return self in _crashed

    def begin(self, error: BaseException) -> None:
        if not self.ongoing:
            _crashed.add(self)
            _log.error("The background task %r failed, and is restarted", self._name, exc_info=error)

    def end(self) -> None:
        _crashed.discard(self)


class BackgroundLoop:
    """Calls `step` again and again, until `done()` is true or the loop is stopped.

    A step that raises is called again after a pause, and the loop is unhealthy until a step returns.
    An `MqdelayError` is an outage, which is logged once if `outage` says what it means. Any other
    exception is a crash, which is logged with its traceback and makes `any_crashed()` true.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Awaitable[None]],
        *,
        outage: str | None = None,
        done: Callable[[], bool] = lambda: False,
    ) -> None:
        self._name = name
        self._step = step
        self._done = done
        self._outage = Outage(outage) if outage else None
        self._crash = Crash(name)
        self._backoff = Backoff()
        self._task: asyncio.Task[None] | None = None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.done()

    @property
    def failing(self) -> bool:
        return self._backoff.failures > 0

    @property
    def healthy(self) -> bool:
        return self.running and not self.failing

    def start(self) -> None:
        """Does nothing if it is running, so a loop that is done when idle can be started for each job."""
        if not self.running:
            # An empty context keeps one caller's trace out of the work that is done for others.
            self._task = start_task(self._run(), f"mqdelay {self._name}", contextvars.Context())

    def recovered(self) -> None:
        """For a step that lasts as long as all is well, such as listening, to say that all is well."""
        if self.failing:
            self._backoff.reset()
            self._crash.end()
            if self._outage:
                self._outage.end()

    async def wait(self, seconds: float | None = None) -> None:
        """Wait for the loop to be done."""
        if self._task:
            await asyncio.wait([self._task], timeout=seconds)

    async def stop(self) -> None:
        await cancel_and_wait(self._task)

    async def _run(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        try:
            # A library may swallow a cancellation, or raise one that nobody asked for.
            while not self._done() and not task.cancelling():
                try:
                    await self._step()
                except (Exception, asyncio.CancelledError) as error:
                    if task.cancelling():
                        raise
                    self._report(error)
                    await self._backoff.pause()
                else:
                    self.recovered()
        finally:
            self._crash.end()

    def _report(self, error: BaseException) -> None:
        if isinstance(error, MqdelayError):
            if self._outage:
                self._outage.begin(error)
        else:
            self._crash.begin(error)


def any_crashed() -> bool:
    """Whether a loop in this process has raised something unexpected, and has not yet recovered."""
    return bool(_crashed)


_crashed: WeakSet[Crash] = WeakSet()
