"""One handler's flow of deliveries: how many are held, how many run, and how they stop."""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

from mqdelay._client import Client
from mqdelay._errors import MqdelayError
from mqdelay._handler import Attempts, Handler
from mqdelay._quarantine import FATAL_INTERRUPTIONS, SUSPECT_INTERRUPTIONS, Quarantine
from mqdelay.backends.background import Backoff
from mqdelay.backends.seam import Delivery, Envelope, Inbox, Subscription
from mqdelay.hooks import Hook

_log = logging.getLogger("mqdelay")

# A consumer holds only what it can start, so that nothing waits here while another worker is free.
# Once its handler has proved quick it reads ahead, until a message is kept waiting.
_READ_AHEAD = 256
_QUICK_RUNS_TO_READ_AHEAD = 32
_PATIENCE_SECONDS = 1.0


class Consumer:
    def __init__(self, handler: Handler, client: Client, hooks: Sequence[Hook]) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._handler = handler
        self._client = client
        self._threads = None if handler.is_async else client._threads(handler.concurrency, str(handler))
        self._attempts = Attempts(handler, client, hooks, self._threads)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._task_name = f"mqdelay {handler}"
        self._quarantine = Quarantine.join(self)
        self._subscription: Subscription | None = None
        self._waiting: deque[tuple[float, Delivery]] = deque()
        self.handling: dict[Delivery, asyncio.Task[None]] = {}
        self._stopping = False
        self._reading_ahead = False
        self._quick_runs = 0
        self._quick_seconds = _PATIENCE_SECONDS / 2 * handler.concurrency / _READ_AHEAD
        self._patience: asyncio.TimerHandle | None = None

    @property
    def healthy(self) -> bool:
        return not self._stopping and self._subscription is not None and self._subscription.healthy

    async def subscribe(self) -> None:
        inbox = Inbox(self._handler.group, self._handler.topic.name)
        self._subscription = await self._client._use().subscribe(
            inbox, self._handler.concurrency, self._receive
        )

    async def drain(self, grace: float) -> None:
        """Stop fetching, let handlers finish within `grace` seconds, and give back the rest."""
        deadline = self._loop.time() + grace
        self._stopping = True
        try:
            if self._subscription:
                await self._subscription.stop()
            self._quarantine.release(self)
            self._give_back_waiting()
            await self._wait_for_tasks(deadline - self._loop.time())
        finally:
            await self._close()

    def start(self, delivery: Delivery) -> None:
        if self._stopping:
            self.give_back(delivery)
        else:
            self.handling[delivery] = self._spawn(self._handle(delivery))

    def give_back(self, delivery: Delivery) -> None:
        # Replacing it with itself, unlike letting it go, does not count as an interruption.
        self._spawn(self._replace(delivery, delivery.envelope))

    def dispatch(self) -> None:
        while self._waiting and len(self.handling) < self._handler.concurrency:
            if self._stopping or self._quarantine.active:
                return
            _, delivery = self._waiting.popleft()
            if delivery.held:
                self.start(delivery)

    def _receive(self, delivery: Delivery) -> None:
        if delivery.interruptions >= FATAL_INTERRUPTIONS:
            self.start(delivery)
        elif delivery.interruptions >= SUSPECT_INTERRUPTIONS:
            self._quarantine.admit(self, delivery)
        else:
            self._waiting.append((time.monotonic(), delivery))
            self.dispatch()
            if self._waiting and self._patience is None:
                self._patience = self._loop.call_later(_PATIENCE_SECONDS, self._check_patience)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # A context of its own keeps one message's context variables from reaching the next.
        task = self._loop.create_task(work, name=self._task_name, context=self._context.copy())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def _handle(self, delivery: Delivery) -> None:
        started = time.monotonic()
        try:
            successor = await self._attempts.make(delivery)
        except asyncio.CancelledError:
            if not self._stopping:  # At shutdown, `_close` gives it back.
                self.give_back(delivery)
            raise
        except Exception:
            _log.exception(
                "%s could not attempt message %r; giving it back", self._handler, delivery.envelope.id
            )
            await asyncio.sleep(_PATIENCE_SECONDS)
            self.give_back(delivery)
        else:
            if successor is None:
                delivery.ack()
            else:
                self._spawn(self._replace(delivery, successor))
            self._note_pace(time.monotonic() - started)
        finally:
            self.handling.pop(delivery, None)
            self.dispatch()

    async def _replace(self, delivery: Delivery, successor: Envelope) -> None:
        backoff = Backoff()
        while delivery.held:
            try:
                await delivery.replace(successor)
            except MqdelayError as error:
                if not backoff.failures:
                    _log.warning(
                        "%s holds message %r until it can be stored: %s", self._handler, successor.id, error
                    )
                await backoff.pause()

    def _note_pace(self, seconds: float) -> None:
        self._quick_runs = self._quick_runs + 1 if seconds < self._quick_seconds else 0
        if not self._reading_ahead and self._quick_runs >= _QUICK_RUNS_TO_READ_AHEAD:
            self._read_ahead(True)

    def _check_patience(self) -> None:
        self._patience = None
        if not self._waiting or not self._reading_ahead:
            return
        if time.monotonic() - self._waiting[0][0] < _PATIENCE_SECONDS:
            self._patience = self._loop.call_later(_PATIENCE_SECONDS, self._check_patience)
        else:
            self._read_ahead(False)
            self._give_back_waiting()

    def _read_ahead(self, on: bool) -> None:
        if self._subscription and not self._stopping:
            self._reading_ahead, self._quick_runs = on, 0
            self._subscription.resize(self._handler.concurrency + (_READ_AHEAD if on else 0))

    def _give_back_waiting(self) -> None:
        while self._waiting:
            self.give_back(self._waiting.popleft()[1])

    async def _wait_for_tasks(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while self.tasks and (left := deadline - self._loop.time()) > 0:
            await asyncio.wait(self.tasks, timeout=left)

    async def _close(self) -> None:
        if self._patience:
            self._patience.cancel()
        unfinished = dict(self.handling)
        if unfinished:
            _log.warning("%s gives back %d unfinished messages", self._handler, len(unfinished))
            for task in unfinished.values():
                task.cancel()
            await asyncio.wait(unfinished.values(), timeout=_PATIENCE_SECONDS)
            for delivery, task in unfinished.items():
                if task.cancelled() or not task.done():
                    self.give_back(delivery)
        await self._wait_for_tasks(self._client._timeout)
        for task in self.tasks:
            task.cancel()
        await self._wait_for_tasks(_PATIENCE_SECONDS)
        if self._subscription:
            await self._subscription.close()
        await self._quarantine.leave(self)
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
