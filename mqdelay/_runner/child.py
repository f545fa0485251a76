"""A worker process's side of its link to the supervisor."""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Self

from mqdelay._runtime.signals import end_process_on
from mqdelay._worker.worker import Worker

if TYPE_CHECKING:
    from mqdelay.monitoring._gauges import Gauges

_log = logging.getLogger("mqdelay")

LINK_VARIABLE = "MQDELAY_SUPERVISOR_FDS"
"""Tells a process that it is a child. It holds the descriptors that `SupervisorLink` takes."""
_REPORT_SECONDS = 0.25


class Report(IntEnum):
    """What a child tells the supervisor, as one byte."""

    CONNECTED = 1
    """Handlers may run from now on, so a death may be a message's fault."""
    HEALTHY = 2
    UNHEALTHY = 3
    FAILED = 4
    """It is about to exit with an error."""
    NEEDS_RESTART = 5


class SupervisorLink:
    """Reports this process's health, and stops the process if the supervisor dies."""

    def __init__(
        self, link: int, scrapes: int, folder_lock: int | None = None, *, stop_timeout: float
    ) -> None:
        from multiprocessing.connection import Connection  # Only a child pays for these imports.

        os.set_inheritable(scrapes, False)
        self._scrapes = Connection(scrapes)
        self._socket = socket.socket(fileno=link)
        self._socket.set_inheritable(False)
        self._folder_lock = folder_lock
        if folder_lock is not None:
            os.set_inheritable(folder_lock, False)
        self._leaving = threading.Lock()
        end_process_on(signal.SIGINT)  # Ctrl-C during the imports needs no traceback from each child.
        # On a thread, since the main one may be stuck in an import or a handler.
        threading.Thread(target=self._watch, args=(stop_timeout,), name="mqdelay link", daemon=True).start()

    @classmethod
    def inherited(cls, stop_timeout: float) -> Self | None:
        """None unless a supervisor started this process."""
        descriptors = os.environ.pop(LINK_VARIABLE, None)  # A handler's subprocess is nobody's child.
        return cls(*map(int, descriptors.split()), stop_timeout=stop_timeout) if descriptors else None

    @asynccontextmanager
    async def reporting(self, workers: Sequence[Worker]) -> AsyncIterator[None]:
        """Reports come from the event loop, so they stop if a handler blocks it."""
        from mqdelay.monitoring._gauges import Gauges

        async def report() -> None:
            while True:
                await asyncio.sleep(_REPORT_SECONDS)
                self._send(_state_of(workers))

        reports = asyncio.create_task(report())
        self._send(Report.CONNECTED)
        try:
            async with Gauges(workers) as gauges:
                threading.Thread(
                    target=self._answer, args=(gauges,), name="mqdelay gauges", daemon=True
                ).start()
                yield
        except BaseException:
            self._send(Report.FAILED)
            raise
        finally:
            reports.cancel()

    def leave(self) -> None:
        """If the supervisor was killed, the last child to leave removes the metrics folder."""
        with self._leaving:
            if self._folder_lock is not None:
                from mqdelay._runner.metrics_folder import release_folder

                release_folder(self._folder_lock)
                self._folder_lock = None

    def _send(self, report: Report) -> None:
        with suppress(OSError):  # The supervisor is suspended, or dead.
            self._socket.send(bytes([report]), socket.MSG_DONTWAIT)

    def _answer(self, gauges: "Gauges") -> None:
        """On a thread, so that an attempt's age shows even if that attempt has blocked the loop."""
        with suppress(EOFError, OSError, RuntimeError):  # The supervisor has died, or the loop has closed.
            while True:
                self._scrapes.send(gauges.read(ask_server=self._scrapes.recv()))

    def _watch(self, stop_timeout: float) -> None:
        self._socket.settimeout(None)  # The application may have set a default.
        with suppress(ConnectionError):
            self._socket.recv(1)  # The supervisor never writes, so this returns when it dies.
        _log.warning("The supervisor has died, so this process is stopping")
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(stop_timeout)
        self.leave()
        os._exit(1)


def _state_of(workers: Sequence[Worker]) -> Report:
    if any(worker.needs_restart for worker in workers):
        return Report.NEEDS_RESTART
    return Report.HEALTHY if all(worker.healthy for worker in workers) else Report.UNHEALTHY
