"""Turning the application's own clients and outboxes towards a virtual store."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

from mqdelay._client.capture import Cancel, Capture, Change, Reschedule
from mqdelay._client.session import Session
from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope
from mqdelay._model.outgoing import Outgoing
from mqdelay._runtime.coroutines import run_inline
from mqdelay._runtime.loop_thread import LoopThread
from mqdelay.backends.memory.store import Store
from mqdelay.hooks import Hook
from mqdelay.testing._like import Like
from mqdelay.testing._publications import Publications
from mqdelay.testing._stepped import SteppedBackend

T = TypeVar("T")

_TIMEOUT = 10.0


class VirtualCapture(Capture):
    def __init__(self, store: Store, clock: Clock, hooks: Iterable[Hook], like: Like) -> None:
        super().__init__(clock)
        self.store = store
        self.hooks = tuple(hooks)
        self.like = like
        self.publications = Publications(clock)
        self._keys = self.new_backend().keys
        self._stand_ins: WeakKeyDictionary[Session, Session] = WeakKeyDictionary()
        self._thread: LoopThread | None = None

    def new_backend(self) -> SteppedBackend:
        return SteppedBackend(self.store, self.clock, self.like, self.publications)

    def stand_in(self, session: Session) -> Session:
        with self.lock:
            if session not in self._stand_ins:
                self._stand_ins[session] = _StandIn(self, session)
            return self._stand_ins[session]

    def call(self, session: Session, call: Callable[[Session], Awaitable[T]]) -> T:
        # Not on the virtual client's loop, which may be the very one that waits for this call.
        with self.lock:
            if self._thread is None:
                self._thread = LoopThread()
                self.cleanup.callback(self._thread.join)
                self.cleanup.callback(self._thread.stop_after, partial(asyncio.sleep, 0))
        self.relay()
        return self._thread.start(partial(call, self.stand_in(session)))()

    def check(self, change: Change) -> None:
        if isinstance(change, Envelope):
            self.like.check_publish(change)
        else:
            self.like.check_keys()

    def _apply(self, operation: Change) -> None:
        if isinstance(operation, Cancel):
            cancel = self._keys.cancel_prefix if operation.is_prefix else self._keys.cancel
            run_inline(cancel(operation.topic, operation.key))
        elif isinstance(operation, Reschedule):
            run_inline(self._keys.reschedule(*operation))
        elif operation.key is not None:
            run_inline(self._keys.publish(operation))
        else:
            self.publications.add(operation)
            with self.store.lock:
                self.store.add(operation, None, self.clock.wait_until(operation.due_ms))


class VirtualSession(Session):
    """Each call comes after the outbox writes that were committed before it."""

    backend: SteppedBackend

    def __init__(self, capture: VirtualCapture, hooks: Iterable[Hook]) -> None:
        backend = capture.new_backend()
        all_hooks = dict.fromkeys([*hooks, *capture.hooks])
        super().__init__(Address("memory://"), backend, _TIMEOUT, capture.clock, all_hooks)
        self._capture = capture

    def use(self) -> Backend:
        self._capture.relay()
        return super().use()

    def seal(self, message: Outgoing[Any]) -> Envelope:
        self._capture.publications.note_topic(message.topic)
        return super().seal(message)

    def check_supported(self, envelope: Envelope) -> None:
        self._capture.like.check_publish(envelope)


class _StandIn(VirtualSession):
    """Works on any loop, and can be closed and used again, as by an app that starts once for each test.

    Nothing steps its backend, so a worker that the app runs on it is handed no message.
    """

    def __init__(self, capture: VirtualCapture, real: Session) -> None:
        super().__init__(capture, real.hooks)
        self.loop = real.loop
        self._real = ref(real)

    def use(self) -> Backend:
        self._capture.relay()
        if self.loop is None or not self.loop.is_running():
            self.loop = asyncio.get_running_loop()
        return self.backend

    async def close(self) -> None:
        if (real := self._real()) and real.loop is asyncio.get_running_loop():  # It connected beforehand.
            await real.close()
