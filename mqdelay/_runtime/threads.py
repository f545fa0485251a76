"""Threads of the operating system, even where gevent has turned `threading` into greenlets.

asyncio keeps one running loop for each real thread. A loop on a greenlet would look like everyone's:
Django would refuse queries, and no second loop could start.
"""

import asyncio
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Mailbox(Protocol[T]):
    """A queue that any thread may fill, and only the thread that made it reads."""

    def put(self, item: T, /) -> None: ...

    def get(self) -> T: ...


class Threads(Protocol):
    def start(self, work: Callable[[], None], name: str) -> Callable[[], None]:
        """Run `work` on a daemon thread. Returns a function that waits for it to end."""

    def new_mailbox(self) -> Mailbox[Any]: ...

    def new_native_lock(self) -> threading.Lock:
        """A lock that blocks the whole thread, and never switches greenlets."""


class _StandardThreads:
    def start(self, work: Callable[[], None], name: str) -> Callable[[], None]:
        thread = threading.Thread(target=work, name=name, daemon=True)
        thread.start()
        return thread.join

    def new_mailbox(self) -> Mailbox[Any]:
        return queue.SimpleQueue()

    def new_native_lock(self) -> threading.Lock:
        return threading.Lock()


def call_on_thread(work: Callable[[], T], name: str) -> asyncio.Future[T]:
    """Unlike an executor, this works while the process exits, and does not hold the exit up."""
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        threading.Thread(target=fulfil, args=(outcome, work), name=name, daemon=True).start()
    except RuntimeError:  # From Python 3.12 on, no thread starts at exit.
        fulfil(outcome, work)
    return outcome


def fulfil(outcome: asyncio.Future[T], work: Callable[[], T]) -> None:
    """Do the work on this thread, unless it was cancelled.

    `asyncio.wrap_future` would not do: from Python 3.15 on, it does not wake the loop from a greenlet.
    """
    if outcome.cancelled():
        return
    try:
        settle = partial(outcome.set_result, work())
    except Exception as error:
        settle = partial(outcome.set_exception, error)
    with suppress(RuntimeError):  # The loop has closed.
        outcome.get_loop().call_soon_threadsafe(lambda: outcome.cancelled() or settle())


def threads() -> Threads:
    """Ask when a thread is needed, not at import: gunicorn patches after it has preloaded the application."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        from mqdelay._runtime.gevent_threads import GeventThreads

        return GeventThreads()
    return _StandardThreads()
