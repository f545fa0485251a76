"""The client for code that has no event loop."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Self, TypeVar

from mqdelay._client import capture
from mqdelay._client.blocking_calls import BlockingCalls
from mqdelay._client.session import Session, url_or_default
from mqdelay._contract.address import PasswordSource
from mqdelay._contract.urls import Url
from mqdelay._model.clock import system_time_ns
from mqdelay._model.durations import Duration
from mqdelay._model.hooks import Hook
from mqdelay._runtime.loop_thread import CallersLoop, LoopThread, new_loop
from mqdelay._runtime.threads import threads

T = TypeVar("T")


class BlockingClient(BlockingCalls):
    """A `Client` for plain code. It connects on first use. Threads, greenlets and forks can share it.

    The arguments are those of `Client`. Make one for the whole process: it has a connection and a
    background thread, and the calls of all your threads are pipelined on them. Each call waits for the
    server's answer, so from one thread `publish_many` is much faster than a loop of `publish`.

    A Ctrl-C ends the wait, not the call: the message may still be stored.
    """

    _session: Session
    _thread: LoopThread | CallersLoop | None
    _disconnect: "weakref.finalize[..., BlockingClient]"

    def __init__(
        self,
        url: Url | None = None,
        *,
        password: PasswordSource | None = None,
        timeout: Duration = "10s",
        hooks: Iterable[Hook] = (),
        clock: Callable[[], int] = system_time_ns,
    ) -> None:
        url = url_or_default(capture.url_or_stand_in(url))
        self._new_session = partial(Session.open, url, password, timeout, tuple(hooks), clock)
        self._reset()
        _instances.add(self)

    def __repr__(self) -> str:
        return f"<BlockingClient {self._session.address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Disconnect and end the background thread. A later call connects again."""
        with self._lock:
            if thread := self._thread:
                session, self._session, self._thread = self._session, self._new_session(), None
                self._disconnect.detach()  # Calling it does nothing once the process has begun to exit.
                thread.stop_after(session.close)
        # Outside the lock: one made before gevent patched `threading` would block every greenlet.
        if thread:
            thread.join()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._session = self._new_session()
        self._made_for = type(threads())
        self._thread = None

    def _call(self, call: Callable[[Session], Awaitable[T]]) -> T:
        if capture.active:
            return capture.active.call(self._session, call)
        with self._lock:
            if self._thread is None:
                # A TLS context made before gevent patched `ssl` cannot wrap gevent's sockets.
                if self._made_for is not type(threads()):
                    self._session, self._made_for = self._new_session(), type(threads())
                self._thread = new_loop()
                # Also runs if the client is dropped without being closed.
                self._disconnect = weakref.finalize(self, self._thread.stop_after, self._session.close)
                self._disconnect.atexit = False
            wait = self._thread.start(partial(call, self._session))
        return wait()


_instances: weakref.WeakSet[BlockingClient] = weakref.WeakSet()
# A child shares these sockets with its parent: even collecting them as garbage could disturb it.
_inherited: list[tuple[Session, LoopThread | CallersLoop]] = []


def _start_afresh_in_child() -> None:
    for instance in _instances:
        if instance._thread:
            instance._disconnect.detach()
            _inherited.append((instance._session, instance._thread))
        instance._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_child)
