"""Noticing attempts that do not end. Long handlers are legal, so this only reports."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from mqdelay._model.log_fields import message_fields
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._worker.handler import Handler
from mqdelay._worker.job import Job

_log = logging.getLogger("mqdelay")

STUCK_SECONDS = 300.0
"""How long an attempt may run, beyond its `timeout=` if it has one, before it counts as stuck."""
_LOOKS_UNTIL_STUCK = 60


class AttemptWatch:
    """Watches one handler's attempts. `has_backlog` asks the server whether messages are ready for it."""

    def __init__(
        self,
        handler: Handler,
        running: Callable[[], Sequence[Job]],
        has_backlog: Callable[[], Awaitable[bool]],
    ) -> None:
        self._handler = handler
        self._running = running
        self._has_backlog = has_backlog
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._stall = Outage(f"{handler} is stalled")
        self._closed = False
        self._asking = BackgroundLoop(f"backlog of {handler}", self._ask, done=self._is_over)

    @property
    def stalled(self) -> bool:
        """Whether stuck attempts fill every slot while messages wait."""
        return self._stall.ongoing and self._is_full()

    @property
    def oldest_seconds(self) -> float:
        """Safe on any thread."""
        now = time.monotonic()
        return now - min((job.started_at or now for job in self._running()), default=now)

    def look(self) -> None:
        """Runs on another thread, since a stuck handler may be blocking the event loop."""
        for job in self._stuck():
            if not job.reported:
                job.reported = True
                self._report(job)
        if self._is_full() and not self._asking.running:
            self._loop.call_soon_threadsafe(self._start_asking)

    async def close(self) -> None:
        self._closed = True
        await self._asking.stop()

    def _stuck(self) -> list[Job]:
        before = time.monotonic() - STUCK_SECONDS - (self._handler.timeout or 0)
        return [job for job in self._running() if job.started_at and job.started_at < before]

    def _is_full(self) -> bool:
        return len(self._stuck()) >= self._handler.concurrency

    def _is_over(self) -> bool:
        return not (self._stall.ongoing or self._is_full())

    def _start_asking(self) -> None:
        if not self._closed:
            self._asking.start()

    async def _ask(self) -> None:
        if self._is_full() and await self._has_backlog():
            self._stall.begin(
                f"all {self._handler.concurrency} of its slots hold attempts that do not end, and messages "
                "are waiting. Give the handler a timeout="
            )
        else:
            self._stall.end()
        await asyncio.sleep(STUCK_SECONDS / _LOOKS_UNTIL_STUCK)

    def _report(self, job: Job) -> None:
        envelope = job.delivery.envelope
        _log.warning(
            f"{self._handler} message %r, attempt %d, is still running after %ds, at:\n%s",
            *(envelope.id, envelope.attempt, time.monotonic() - job.started_at, self._stack(job)),
            extra=message_fields(self._handler.group, envelope),
        )

    def _stack(self, job: Job) -> str:
        if job.coroutine is None or getattr(job.coroutine, "cr_running", False):
            return thread_stack(self._loop_thread if job.coroutine else job.thread or self._loop_thread)
        return _format(list(_awaited_frames(job.coroutine)))


@contextmanager
def watching(watches: Sequence[AttemptWatch]) -> Iterator[None]:
    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(STUCK_SECONDS / _LOOKS_UNTIL_STUCK):
            for each in watches:
                each.look()

    threading.Thread(target=watch, name="mqdelay stalls", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()


def thread_stack(thread: int) -> str:
    """From the user's code on, if it is running any."""
    frames = []
    frame = sys._current_frames().get(thread)
    while frame and frame.f_globals.get("__package__") != __package__:
        frames.append(frame)
        frame = frame.f_back
    return _format(frames[::-1])


def _awaited_frames(coroutine: object) -> Iterator[FrameType]:
    """`Task.get_stack` gives only the outermost of these."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def _format(frames: Sequence[FrameType]) -> str:
    return "".join(traceback.StackSummary.extract((one, one.f_lineno) for one in frames).format()).rstrip()
