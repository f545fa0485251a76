"""`Threads` for a process that gevent has patched. Waiting blocks one greenlet, and the others run."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from operator import call
from typing import Any

from gevent import get_hub
from gevent.monkey import get_original
from gevent.queue import Queue

_HALT_SECONDS = 2.0
_hubs: dict[threading.Lock, Any] = {}
"""Each thread's, by the lock that the thread holds while it runs."""


class GeventThreads:
    def start(self, work: Callable[[], None], name: str) -> Callable[[], None]:
        running = self.new_native_lock()

        def run() -> None:
            _hubs[running] = get_hub()
            try:
                work()
            finally:
                get_hub().destroy()  # Patched sockets gave this thread a hub, which holds file descriptors.
                del _hubs[running]
                running.release()

        def wait() -> None:
            with running:
                pass

        running.acquire()
        get_original("_thread", "start_new_thread")(run, ())
        return lambda: get_hub().threadpool.apply(wait)

    def new_mailbox(self) -> "_Mailbox":
        return _Mailbox()

    def new_native_lock(self) -> threading.Lock:
        lock: threading.Lock = get_original("_thread", "allocate_lock")()
        return lock


class _Mailbox:
    """gevent's queues belong to one thread, so the reader's hub does the putting."""

    def __init__(self) -> None:
        self._loop = get_hub().loop
        self._items = Queue()

    def put(self, item: Any, /) -> None:
        self._loop.run_callback_threadsafe(self._items.put, item)

    def get(self) -> Any:
        # A hub with no active watcher takes a wait for a deadlock, and raises LoopExit.
        with self._loop.async_() as watcher:
            watcher.start(lambda: None)
            return self._items.get()


class _Halter:
    """Blocks our threads for good, once the last exit function has run and Python has dropped them all.

    Before 3.14, Python unwinds a daemon thread that wakes after that. Inside a greenlet, that is a segfault.
    """

    def __del__(self) -> None:
        never = GeventThreads().new_native_lock()
        never.acquire()
        for running, hub in _hubs.copy().items():
            # With no Python code between these two, the thread cannot lose the GIL there.
            steps: list[Callable[[], object]] = [running.release, never.acquire]
            with suppress(AttributeError, ValueError):  # The hub has just been destroyed.
                hub.loop.run_callback_threadsafe(list, map(call, steps))
            running.acquire(timeout=_HALT_SECONDS)


atexit.register(id, _Halter())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hubs.clear)
