"""Keeping several worker processes running."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from mqdelay._runner.lifetime import stop_signal
from mqdelay._runner.listen import metrics_hooks
from mqdelay._runner.metrics_folder import locked_folder
from mqdelay._runner.processes import Child, Children
from mqdelay._runner.reloading import SourceWatcher
from mqdelay._runner.shared_gauges import SharedGauges
from mqdelay._runtime.backoff import Backoff
from mqdelay.monitoring._http import BLOCKED_SECONDS, Checks, answering

if TYPE_CHECKING:
    from mqdelay._runner.shared_metrics import SharedMetrics

_log = logging.getLogger("mqdelay")
T = TypeVar("T")

_FAILED_STARTS = 5
_LONGEST_PAUSE_SECONDS = 30
_STEADY_SECONDS = 30
_LOOK_SECONDS = 0.5


async def supervise(count: int, *, reload: bool, listen: str | None, stop_timeout: float) -> int:
    """Run `count` children until a signal, or until they cannot start. Returns the exit status."""
    with _shared_metrics(listen) as metrics:
        children = Children(metrics)
        supervisor = _Supervisor(children, count, reload, stop_timeout)
        # A child that is stuck is replaced, so it is no reason to restart the others by failing `/live`.
        checks = Checks(
            supervisor.is_healthy,
            gauges=SharedGauges(children).read,
            metrics=metrics.exposition if metrics else None,
        )
        async with nullcontext() if listen is None else answering(listen, checks):
            return await supervisor.run()


@contextmanager
def _shared_metrics(listen: str | None) -> Iterator["SharedMetrics | None"]:
    if not metrics_hooks(listen):
        yield None
        return
    from mqdelay._runner.shared_metrics import SharedMetrics

    with locked_folder() as (folder, lock):
        yield SharedMetrics(folder, lock)


class _Supervisor:
    def __init__(self, children: Children, count: int, reload: bool, stop_timeout: float) -> None:
        self._children = children
        self._count = count
        self._stop_timeout = stop_timeout
        self._watcher = SourceWatcher(Path.cwd()) if reload else None
        self._stop = stop_signal(on_repeat=self._kill_children)
        self._second_signal: int | None = None
        self._has_started = False

    def is_healthy(self) -> bool:
        return sum(child.healthy for child in self._children.alive) == self._count

    async def run(self) -> int:
        while True:
            try:
                failure = await self._run_until_stopped_or_changed()
            finally:
                drained = await self._stop_children(self._children.alive)
            if self._second_signal:
                return 128 + self._second_signal
            if self._stop.is_set():
                return 0 if drained else 1
            if failure:
                return failure

    async def _run_until_stopped_or_changed(self) -> int | None:
        """Returns an exit status if the children cannot start."""
        self._has_started = False
        first = self._start_child()
        ends = [self._wait_for_stop(), self._keep_running(first)]
        ends += [self._keep_running_after(first) for _ in range(self._count - 1)]
        if self._watcher:
            ends.append(self._wait_for_change(self._watcher))
        return await _first_of(ends)

    async def _wait_for_stop(self) -> None:
        await self._stop.wait()

    async def _wait_for_change(self, watcher: SourceWatcher) -> None:
        _log.info("Reloading, since %r has changed", await watcher.next_change())

    async def _keep_running_after(self, first: Child) -> int | None:
        await first.connected.wait()  # So that a mistake in the application or the URL is reported once.
        return await self._keep_running(self._start_child())

    async def _keep_running(self, child: Child) -> int | None:
        backoff, failed_starts = Backoff(_LONGEST_PAUSE_SECONDS), 0
        while True:
            began = time.monotonic()
            if trouble := await self._wait_for_trouble(child):
                _log.error("Replacing process %d, since %s", child.pid, trouble)
                await self._stop_children([child])
            status = child.status.result()
            if self._stop.is_set():  # A terminal and systemd signal the children too.
                return None
            self._has_started |= not child.failed_to_start
            failed_starts = failed_starts + 1 if child.failed_to_start else 0
            if self._is_hopeless(failed_starts):
                return await self._give_up(child.pid, status)
            _log.error("Process %d %s; starting another", child.pid, _describe(status))
            if time.monotonic() - began > _STEADY_SECONDS:
                backoff.reset()
            await backoff.pause()
            child = self._start_child()

    async def _wait_for_trouble(self, child: Child) -> str | None:
        """Returns why the child must be replaced, or None once it has ended."""
        blocked_seconds = 0.0  # Added up, so that a time when this process was suspended too is left out.
        while not child.status.done():
            if child.needs_restart:
                return "attempts that timed out have used up a handler's threads"
            if blocked_seconds >= BLOCKED_SECONDS and not self._watcher:  # A developer may be in a debugger.
                return f"its event loop has been blocked for {BLOCKED_SECONDS:g}s"
            await asyncio.wait([child.status], timeout=_LOOK_SECONDS)
            is_blocked = child.connected.is_set() and not child.responsive
            blocked_seconds = blocked_seconds + _LOOK_SECONDS if is_blocked else 0
        return None

    def _start_child(self) -> Child:
        child = self._children.start()
        _log.info("Started process %d", child.pid)
        return child

    def _is_hopeless(self, failed_starts: int) -> bool:
        """Children that work are never stopped because another cannot start."""
        if any(child.was_healthy for child in self._children.alive):
            return False
        return failed_starts >= (_FAILED_STARTS if self._has_started else 1)

    async def _give_up(self, pid: int, status: int) -> int:
        then = "waiting for a file to change" if self._watcher else "giving up"
        _log.error("Process %d %s before its workers had started; %s", pid, _describe(status), then)
        if self._watcher:
            await self._stop.wait()
        return 128 - status if status < 0 else status or 1

    async def _stop_children(self, children: Sequence[Child]) -> bool:
        """Returns whether they all stopped as they were asked to."""
        statuses = [child.status for child in children]
        if not statuses:
            return True
        _send_signal(children, signal.SIGTERM)
        _, late = await asyncio.wait(statuses, timeout=self._stop_timeout)
        if late:
            _log.error("Killing %d process(es) that did not stop in %gs", len(late), self._stop_timeout)
            _send_signal(children, signal.SIGKILL)
            await asyncio.wait(late)
        # One that is still importing has no signal handlers yet, and nothing to finish.
        return all(
            -status.result() in (0, signal.SIGTERM, signal.SIGINT, signal.SIGHUP) for status in statuses
        )

    def _kill_children(self, number: int) -> None:
        self._second_signal = number
        _send_signal(self._children.alive, signal.SIGKILL)


def _send_signal(children: Iterable[Child], number: int) -> None:
    for child in children:
        child.send_signal(number)


async def _first_of(work: Iterable[Awaitable[T]]) -> T:
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()
    finally:
        for task in tasks:
            task.cancel()


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
