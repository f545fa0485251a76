import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from mqdelay._errors import MqdelayError
from mqdelay.backends.background import Backoff, cancel_and_wait, spawn
from mqdelay.backends.rocketmq.leases import Lease
from mqdelay.backends.rocketmq.reader import LONGEST_POLL_SECONDS, Reader
from mqdelay.backends.seam import Delivery

_log = logging.getLogger("mqdelay")

_POLL_MS = 1000
_REJOIN_SECONDS = 30
_SURPLUS_SECONDS = 1


class RocketSubscription:
    """Keeps a long poll open on each of the topic's brokers, while there is room."""

    def __init__(
        self,
        reader: Reader,
        brokers: set[str],
        capacity: int,
        deliver: Callable[[Delivery], None],
        timeout: float,
    ) -> None:
        self._reader = reader
        self._capacity = capacity
        self._deliver = deliver
        self._timeout = timeout
        self._name = ":".join(reader.inbox)
        self._delivered: set[Lease] = set()
        self._changed = asyncio.Event()
        self._stopped = False
        self._failing: set[str] = set()
        self._pollers: dict[str, asyncio.Task[None]] = {}
        reader.keeper.on_release = self._released
        self._follow(brokers)
        self._rejoining = spawn(self._rejoin(), f"rejoin {self._name}")

    @property
    def healthy(self) -> bool:
        return not self._stopped and not self._failing & self._brokers

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed.set()

    async def stop(self) -> None:
        self._stopped = True
        self._changed.set()
        await cancel_and_wait(self._rejoining)

    async def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        await self.stop()
        try:
            # The broker knows nothing of a cancelled poll, and would hide the next messages for a lease.
            if polls := [poller for broker, poller in self._pollers.items() if broker not in self._failing]:
                await asyncio.wait(polls, timeout=min(LONGEST_POLL_SECONDS + 1, self._timeout))
        finally:
            await cancel_and_wait(*self._pollers.values())
            await self._reader.close(deadline - time.monotonic())

    @property
    def _room(self) -> int:
        return self._capacity - len(self._delivered)

    def _released(self, lease: Lease) -> None:
        self._delivered.discard(lease)
        self._changed.set()

    async def _wait_for_room(self) -> None:
        while self._room <= 0 and not self._stopped:
            self._changed.clear()
            await self._changed.wait()

    def _follow(self, brokers: set[str]) -> None:
        self._brokers = brokers
        for broker in brokers:
            if not self._stopped and (broker not in self._pollers or self._pollers[broker].done()):
                self._pollers[broker] = spawn(self._poll(broker), f"poll {self._name}")

    async def _rejoin(self) -> None:
        while True:
            await asyncio.sleep(_REJOIN_SECONDS)
            with suppress(MqdelayError):  # The pollers report what is wrong.
                self._follow(await self._reader.join())

    async def _poll(self, broker: str) -> None:
        backoff = Backoff()
        while not self._stopped and broker in self._brokers:
            try:
                if backoff.failures:
                    self._follow(await self._reader.join())
                leases = await self._reader.receive(broker, self._room, _POLL_MS) if self._room > 0 else []
            except MqdelayError as error:
                if not backoff.failures:
                    _log.warning("%s cannot receive, and keeps trying: %s", self._name, error)
                self._failing.add(broker)
                await backoff.pause()
                continue
            if backoff.failures:
                _log.info("%s is receiving again", self._name)
            backoff.reset()
            self._failing.discard(broker)
            await self._hand_over(leases)
            await self._wait_for_room()

    async def _hand_over(self, leases: Sequence[Lease]) -> None:
        """The room may have gone during the poll. What finds none soon is left to other workers."""
        surplus = deque(leases)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SURPLUS_SECONDS):
                while surplus:
                    await self._wait_for_room()
                    if self._stopped:
                        break
                    if (lease := surplus.popleft()).held:
                        self._delivered.add(lease)
                        self._deliver(lease)
        await asyncio.gather(*(lease.give_back() for lease in surplus))
