"""A memory backend that hands out messages only when told to, so that handlers run only in `advance`."""

import asyncio
from collections.abc import Callable

from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope
from mqdelay.backends.memory.backend import MemoryBackend
from mqdelay.backends.memory.controls import MemoryControls
from mqdelay.backends.memory.store import Store
from mqdelay.backends.memory.subscription import MemorySubscription
from mqdelay.testing._like import Like
from mqdelay.testing._publications import Publications, VirtualKeys


class _SteppedSubscription(MemorySubscription):
    changed: asyncio.Event | None = None

    def wake(self) -> None:
        if self.changed:  # A captured client may publish from any thread.
            self._loop.call_soon_threadsafe(self.changed.set)


class SteppedBackend(MemoryBackend):
    subscription_type = _SteppedSubscription

    def __init__(self, store: Store, clock: Clock, like: Like, publications: Publications) -> None:
        super().__init__(store, clock)
        self.keys = VirtualKeys(store, clock, like, publications)
        self._publications = publications
        self._like = like

    @property
    def controls(self) -> MemoryControls:
        self._like.check_controls()
        return super().controls

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        self._publications.add(envelope)
        return super().publish(envelope)

    async def run_what_is_due(self, waiting_for_a_turn: Callable[[], int]) -> None:
        changed = asyncio.Event()
        while True:
            changed.clear()
            for subscription in self.subscriptions:
                assert isinstance(subscription, _SteppedSubscription)
                subscription.changed = changed
                subscription.fetch()
            if sum(len(subscription.held) for subscription in self.subscriptions) == waiting_for_a_turn():
                return
            # A message that loses its turn goes back to waiting, and tells the store nothing.
            look_again = asyncio.get_running_loop().call_later(0.01, changed.set)
            await changed.wait()
            look_again.cancel()
