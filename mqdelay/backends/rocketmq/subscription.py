import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from mqdelay._contract.delivery import Delivery
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rocketmq.keeper import Keeper
from mqdelay.backends.rocketmq.leases import RocketDelivery
from mqdelay.backends.rocketmq.reader import LONGEST_POLL_SECONDS, Reader

_POLL_MS = 1000
_REJOIN_SECONDS = 30
_SURPLUS_SECONDS = 1


class RocketSubscription:
    """Keeps a long poll open on each of the topic's brokers, while there is room."""

    def __init__(
        self,
        reader: Reader,
        keeper: Keeper,
        brokers: set[str],
        capacity: int,
        deliver: Callable[[Delivery], None],
        timeout: float,
    ) -> None:
        self._reader = reader
        self._keeper = keeper
        self._capacity = capacity
        self._deliver = deliver
        self._timeout = timeout
        self._name = ":".join(reader.inbox)
        self._delivered: set[RocketDelivery] = set()
        self._changed = asyncio.Event()
        self._stopped = False
        self._pollers: dict[str, BackgroundLoop] = {}
        reader.renewer.on_release = self._released
        self._follow(brokers)
        # It reports no outage: the pollers do.
        self._rejoining = BackgroundLoop(f"rejoin {self._name}", self._rejoin)
        self._rejoining.start()

    @property
    def healthy(self) -> bool:
        return not self._stopped and all(self._pollers[broker].healthy for broker in self._brokers)

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed.set()

    def keep_while_blocked(self, started: Callable[[], Sequence[Delivery]]) -> None:
        """Every lease runs out."""

    async def regain(self, delivery: Delivery) -> None:
        """A lease knows when it has run out, and only its new holder has the handle."""

    async def stop(self) -> None:
        self._stopped = True
        self._changed.set()
        self._keeper.stop()
        await self._rejoining.stop()

    async def close(self) -> None:
        deadline = time.monotonic() + self._timeout
        await self.stop()
        pollers = list(self._pollers.values())
        try:
            # The broker knows nothing of a cancelled poll, and would hide the next messages for a lease.
            seconds = min(LONGEST_POLL_SECONDS + 1, self._timeout)
            polls = (poller.wait(seconds) for poller in pollers if poller.healthy)
            await asyncio.gather(self._keeper.close(seconds), *polls)
        except asyncio.CancelledError:
            deadline = 0
            raise
        finally:
            await asyncio.gather(*(poller.stop() for poller in pollers))
            await self._reader.close(deadline - time.monotonic())

    @property
    def _room(self) -> int:
        return self._capacity - len(self._delivered)

    def _released(self, lease: RocketDelivery) -> None:
        self._delivered.discard(lease)
        self._changed.set()

    async def _wait_for_room(self) -> None:
        while self._room <= 0 and not self._stopped:
            self._changed.clear()
            await self._changed.wait()

    def _follow(self, brokers: set[str]) -> None:
        self._brokers = brokers
        for broker in brokers:
            if broker not in self._pollers:
                self._pollers[broker] = BackgroundLoop(
                    f"poll {self._name}",
                    partial(self._poll, broker),
                    outage=f"{self._name} cannot receive, and keeps trying",
                    done=partial(self._is_over, broker),
                )
            if not self._stopped:
                self._pollers[broker].start()

    def _is_over(self, broker: str) -> bool:
        return self._stopped or broker not in self._brokers

    async def _rejoin(self) -> None:
        await asyncio.sleep(_REJOIN_SECONDS)
        self._follow(await self._reader.join())

    async def _poll(self, broker: str) -> None:
        poller = self._pollers[broker]
        if poller.failing:
            self._follow(await self._reader.join())
        leases = await self._reader.receive(broker, self._room, _POLL_MS) if self._room > 0 else []
        poller.recovered()
        await self._hand_over(leases)
        await self._wait_for_room()

    async def _hand_over(self, leases: Sequence[RocketDelivery]) -> None:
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
