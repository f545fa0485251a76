"""A connection to a SQLite file that is safe to await, to share with other processes, and to fork."""

import asyncio
import math
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

from mqdelay._model.clock import elapsed
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay._runtime.threads import fulfil, threads
from mqdelay.backends.leases.store import Declined
from mqdelay.backends.sql.statements import MissingTable, Mode, Rows, Statement

T = TypeVar("T")

_WATCH_SECONDS = 0.05
# SQLite's own wait for a lock backs off to 100 ms, and cannot be interrupted.
_BUSY_SECONDS = 0.001
_UNUSABLE = {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM}


class Connection:
    """Does its work on a daemon thread. An executor would refuse work at exit, or hold the exit up."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.in_use = threads().new_native_lock()  # A fork waits for it, and must not switch greenlets.
        self._path = path
        self._timeout = timeout
        # Looked up now, since gevent may have patched `queue` after this module was imported.
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._file: sqlite3.Connection | None = None
        self._data_version: int | None = None
        with _registering:
            _connections.add(self)
        self._has_thread = True
        try:
            threading.Thread(target=self._serve, name="mqdelay sqlite", daemon=True).start()
        except RuntimeError:  # From Python 3.12 on, no thread starts at exit. The work then blocks the loop.
            self._has_thread = False

    async def is_alive(self) -> bool:
        return True

    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        now = str(time.time_ns() // 1_000_000)

        def transact(file: sqlite3.Connection) -> list[Rows]:
            if mode != "read":
                file.execute(f"PRAGMA synchronous = {'NORMAL' if mode == 'write' else 'FULL'}")
            with file:
                file.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
                return [
                    file.execute(text.replace("@now", now), values).fetchall() for text, values in statements
                ]

        return await self._on_thread(lambda: self._when_free(transact))

    async def wait_for_change(self) -> None:
        def watch() -> None:
            seen = self._data_version
            while self._data_version == seen and not self._closing.wait(_WATCH_SECONDS):
                [self._data_version] = self._when_free(
                    lambda file: file.execute("PRAGMA data_version").fetchone()
                )

        await self._on_thread(watch)

    async def close(self) -> None:
        def finish() -> None:
            with self.in_use:
                self.close_file()

        self._closing.set()
        closed = self._on_thread(finish)
        self._jobs.put(None)
        await asyncio.shield(closed)

    def close_file(self) -> None:
        if self._file:
            with suppress(sqlite3.Error):
                self._file.close()
        self._file = self._data_version = None

    def _on_thread(self, job: Callable[[], T]) -> asyncio.Future[T]:
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self._has_thread:
            self._jobs.put(partial(fulfil, outcome, job))
        else:
            fulfil(outcome, job)
        return outcome

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()

    def _when_free(self, work: Callable[[sqlite3.Connection], T]) -> T:
        # A blocked loop cannot keep the deadline.
        give_up_at = math.inf if self._has_thread else elapsed() + self._timeout
        while not self._closing.is_set():
            try:
                with self.in_use:
                    return work(self._file or self._open_file())
            except sqlite3.Error as error:
                if _code(error) != sqlite3.SQLITE_BUSY:
                    raise self._explain(error) from error
                if elapsed() > give_up_at:
                    raise Declined(f"{self._path}: {error}") from error
            time.sleep(_BUSY_SECONDS)
        raise Unavailable("the client was closed")

    def _open_file(self) -> sqlite3.Connection:
        file = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            file.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error:
            file.close()
            raise
        self._file = file
        return file

    def _explain(self, error: sqlite3.Error) -> MqdelayError:
        if _code(error) == sqlite3.SQLITE_NOTADB:
            return ConfigurationError(f"cannot use {self._path}: {error}")
        if _code(error) in _UNUSABLE:
            return ConfigurationError(
                f"cannot use {self._path}: {error}. Its folder must exist, and both must be writable"
            )
        if str(error).startswith("no such table"):
            return MissingTable(f"{self._path}: {error}")
        kind = Declined if _code(error) == sqlite3.SQLITE_FULL else Unavailable
        return kind(f"{self._path}: {error}")


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


# A child that inherits an open file believes that it holds its parent's locks, and its writes can be lost.
_connections: WeakSet[Connection] = WeakSet()
_registering = threading.Lock()


def _close_files_for_fork() -> None:
    _registering.acquire()
    for connection in _connections:
        connection.in_use.acquire()
        connection.close_file()


def _resume_after_fork() -> None:
    for connection in _connections:
        connection.in_use.release()
    _registering.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_close_files_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork
    )
