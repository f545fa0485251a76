"""The supervisor's child processes: starting them, hearing from them and reaping them."""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from typing import TYPE_CHECKING

from mqdelay._runner.child import LINK_VARIABLE, Report

if TYPE_CHECKING:
    from mqdelay._runner.shared_metrics import SharedMetrics

_SILENCE_SECONDS = 2.5


class Child:
    """This process's own command line, run again. Nothing is forked, so no connection is shared."""

    def __init__(self, metrics: "SharedMetrics | None") -> None:
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        self.scrapes, their_scrapes = Pipe()
        """Where the child is asked for its gauges."""
        with theirs, their_scrapes:
            inherited = [theirs.fileno(), their_scrapes.fileno(), *([metrics.lock] if metrics else [])]
            for descriptor in inherited:
                os.set_inheritable(descriptor, True)
            environment = os.environ | {LINK_VARIABLE: " ".join(map(str, inherited))}
            if metrics:
                environment["PROMETHEUS_MULTIPROC_DIR"] = str(metrics.folder)
            self.pid = os.posix_spawn(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
        self.status: asyncio.Future[int] = self._loop.create_future()
        """Its exit status, or minus the signal that ended it."""
        self.connected = asyncio.Event()
        self.was_healthy = False
        self._last_report: int | None = None
        self._reported_at = 0.0
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read_reports)

    @property
    def healthy(self) -> bool:
        return self._last_report == Report.HEALTHY and self.responsive

    @property
    def responsive(self) -> bool:
        """Whether its event loop is turning."""
        return time.monotonic() - self._reported_at < _SILENCE_SECONDS

    @property
    def needs_restart(self) -> bool:
        return self._last_report == Report.NEEDS_RESTART

    @property
    def failed_to_start(self) -> bool:
        """A message may kill a process before its first healthy report, and that does not count."""
        return not self.was_healthy and self._last_report in (None, Report.FAILED)

    def send_signal(self, number: int) -> None:
        if not self.status.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def on_exit(self, status: int) -> None:
        self._read_reports()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        self.status.set_result(status)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            while reports := self._socket.recv(4096):
                self.connected.set()
                self.was_healthy |= Report.HEALTHY in reports
                self._last_report, self._reported_at = reports[-1], time.monotonic()
            self._loop.remove_reader(self._socket)


class Children:
    """Those that are alive. Make it on the main thread's loop."""

    def __init__(self, metrics: "SharedMetrics | None") -> None:
        self._metrics = metrics
        self._by_pid: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    @property
    def alive(self) -> list[Child]:
        return list(self._by_pid.values())

    def start(self) -> Child:
        child = Child(self._metrics)
        self._by_pid[child.pid] = child
        return child

    def _reap(self) -> None:
        """Waits for any process, since PID 1 also inherits those that a dead child had started."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._by_pid.pop(ended[0], None):
                    child.on_exit(os.waitstatus_to_exitcode(ended[1]))
                if self._metrics:
                    asyncio.get_running_loop().call_soon(self._metrics.retire, ended[0])
