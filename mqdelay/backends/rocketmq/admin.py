"""What can be seen and repaired through a proxy, which has no counts and no lists."""

from collections.abc import AsyncGenerator, Callable, Sequence

from mqdelay._contract.admin import Finding, Stats, judge_clock
from mqdelay._contract.delivery import Delivery
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unavailable, Unsupported
from mqdelay.backends.rocketmq.keeper import put_back
from mqdelay.backends.rocketmq.protocol import MAX_BATCH
from mqdelay.backends.rocketmq.proxy import Proxy
from mqdelay.backends.rocketmq.reader import Reader
from mqdelay.backends.rocketmq.topology import Topology

_TOLERABLE_SKEW_MS = 1000
_SEE_CONFIG = "mqadmin getBrokerConfig -n NAMESRV_ADDR -c CLUSTER"


class RocketAdmin:
    def __init__(
        self, proxy: Proxy, topology: Topology, clock: Clock, open_dead_letters: Callable[[Inbox], Reader]
    ) -> None:
        self._proxy = proxy
        self._topology = topology
        self._clock = clock
        self._open_dead_letters = open_dead_letters

    async def inboxes(self, named: Sequence[Inbox] = ()) -> Sequence[Inbox]:
        if not named:
            raise Unsupported("a RocketMQ proxy cannot list groups: name the group and the topic")
        return named

    async def stats(self, named: Sequence[Inbox] = (), estimate: bool = False) -> Stats:
        await self._proxy.retry(self._proxy.connect)
        return Stats(None, None, None, None, None, None)

    async def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Sequence[Delivery], None]:
        # There is no way to look without taking, so all are taken, and those left over are stored anew.
        reader = self._open_dead_letters(inbox)
        try:
            await self._proxy.retry(self._proxy.connect)
            for broker in await self._proxy.retry(reader.join):
                await self._take_all(reader, broker)
            yield sorted(reader.renewer.held, key=lambda letter: letter.envelope.due_ms)
        finally:
            try:
                await put_back(list(reader.renewer.held))
            finally:
                await reader.close(self._proxy.timeout)
            if lost_acks := reader.renewer.unconfirmed_acks:
                raise Unavailable(
                    f"RocketMQ did not confirm {lost_acks} changes: list the dead letters again"
                )

    async def remove(self, inbox: Inbox) -> None:
        raise Unsupported(
            f"a RocketMQ proxy cannot delete a group. Run:\n\n{self._topology.removal_commands(inbox)}"
        )

    async def move(self, inbox: Inbox, group: str) -> None:
        raise Unsupported(
            "RocketMQ cannot give a waiting retry to another group, so a group cannot be renamed. Run both "
            f"groups until {inbox.group!r} has no backlog, retries or dead letters, and then unsubscribe it"
        )

    async def diagnose(self) -> Sequence[Finding]:
        asked_ms = self._clock.now_ms()
        await self._proxy.retry(self._proxy.read_server_clock)
        return [
            Finding("ok", "The RocketMQ 5 proxy answers"),
            self._compare_clocks(asked_ms),
            Finding(
                "unknown",
                "With asynchronous flush, the default, a crash of the broker's host loses the last messages",
                f"Look for flushDiskType=SYNC_FLUSH in: {_SEE_CONFIG}",
            ),
            Finding(
                "unknown",
                "A group with no worker loses its messages and dead letters when the broker's retention ends",
                f"Look for a fileReservedTime well over 24 (hours) in: {_SEE_CONFIG}",
            ),
        ]

    async def _take_all(self, reader: Reader, broker: str) -> None:
        began_ms = self._proxy.clock.now_ms() + _TOLERABLE_SKEW_MS
        while letters := await reader.receive(broker, MAX_BATCH, 0):
            # One that a worker has just renewed is new by the first time, and not by the second.
            failed_ms = min(min(letter.stored_ms, letter.envelope.due_ms) for letter in letters)
            if self._proxy.clock.known and failed_ms > began_ms:
                return  # A group that keeps failing would never let the topic run dry.

    def _compare_clocks(self, asked_ms: int) -> Finding:
        if not self._proxy.clock.known:
            return Finding("unknown", "The server does not tell its time", "Keep the clocks in step with NTP")
        return judge_clock(self._proxy.clock.now_ms(), asked_ms, self._clock.now_ms(), _TOLERABLE_SKEW_MS)
