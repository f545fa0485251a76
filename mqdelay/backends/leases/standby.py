"""Keeping leases alive from another thread while a handler blocks the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence

from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.supervision import Crash
from mqdelay.backends.leases.store import Store
from mqdelay.backends.leases.subscription import LeasedSubscription

_LOOKS_PER_LEASE = 8


class StandbyRenewer:
    """Renews the leases that are half spent, which happens only if their own loop has fallen behind.

    Once the loop has been blocked for a whole lease, it keeps only the messages whose handlers have started.
    """

    def __init__(
        self, store: Store, lease_ms: int, subscriptions: Callable[[], Sequence[LeasedSubscription]]
    ) -> None:
        self._store = store
        self._lease_seconds = lease_ms / 1000
        self._asked_at: float | None = None
        """When the loop was asked for a sign of life that it has not given yet."""
        self._subscriptions = subscriptions
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._watch, args=[asyncio.get_running_loop()], name="mqdelay leases", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        crash = Crash("standby lease renewals")
        while not self._stopped.wait(self._lease_seconds / _LOOKS_PER_LEASE) and not loop.is_closed():
            try:
                behind = [one for one in self._subscriptions() if one.half_spent()]
                # After a crash it tries with nothing to renew too, to find out whether it works again.
                if behind or crash.ongoing:
                    self._ask_for_a_sign(loop)
                    asyncio.run(self._renew(behind))
                    crash.end()
            except MqdelayError:
                pass  # The subscriptions report outages.
            except (Exception, asyncio.CancelledError) as error:
                crash.begin(error)
        crash.end()

    def _ask_for_a_sign(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._asked_at is None:
            self._asked_at = time.monotonic()
            loop.call_soon_threadsafe(setattr, self, "_asked_at", None)

    def _is_blocked(self) -> bool:
        asked_at = self._asked_at  # Half a lease had passed by then.
        return asked_at is not None and time.monotonic() - asked_at > self._lease_seconds / 2

    async def _renew(self, subscriptions: Sequence[LeasedSubscription]) -> None:
        store = self._store.clone()
        renewing = asyncio.create_task(self._renew_through(store, subscriptions))
        try:
            while not renewing.done() and not self._stopped.is_set():
                await asyncio.wait([renewing], timeout=0.1)
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            await store.close()
        if not renewing.cancelled():
            renewing.result()

    async def _renew_through(self, store: Store, subscriptions: Sequence[LeasedSubscription]) -> None:
        await store.connect()
        for subscription in subscriptions:
            if self._is_blocked():
                await subscription.release_unstarted(store)
            await subscription.renew_half_spent(store)
