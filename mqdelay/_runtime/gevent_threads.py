"""`Threads` for a process that gevent has patched. Waiting blocks one greenlet, and the others run."""

import threading
from collections.abc import Callable
from typing import Any

from gevent import get_hub
from gevent.monkey import get_original
from gevent.queue import Queue


class GeventThreads:
    def start(self, work: Callable[[], None], name: str) -> Callable[..., None]:
        running = self.new_native_lock()

        def run() -> None:
            try:
                work()
            finally:
                get_hub().destroy()  # Patched sockets gave this thread a hub, which holds file descriptors.
                running.release()

        def wait(seconds: float = -1) -> None:
            if running.acquire(timeout=seconds):
                running.release()

        running.acquire()
        get_original("_thread", "start_new_thread")(run, ())
        return lambda timeout=None: get_hub().threadpool.apply(wait) if timeout is None else wait(timeout)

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
