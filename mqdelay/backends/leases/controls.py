"""Pauses and leads on a store. Each is a row that ends at a time on the store's clock."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, Protocol

from mqdelay._contract.controls import WATCH_OUTAGE, Pause
from mqdelay._model.envelope import Inbox
from mqdelay._runtime.holding import Hold, Moment
from mqdelay._runtime.reconnecting import reconnecting
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.leases.store import Notify

CHANGED = ":controls"
"""Stands for the topic in the notice that a pause has changed. No topic has a ':'."""
FOREVER_MS = 10**15
"""The end of a pause that lasts until it is resumed."""
LEAD_SECONDS = 8.0
"""How long a leader goes on after its last renewal. The store's term is a little longer."""

_LEAD_MARGIN_SECONDS = 1.0
# Notices can go missing, as they do behind a pooler.
_LOOK_EVERY_SECONDS = 4.0


class ControlRow(NamedTuple):
    kind: Literal["pause", "throttle", "lead"]
    topic: str
    """Empty for all of the group's."""
    left_ms: int | None


class ControlStore(Protocol):
    """Every call is atomic. Those that change a pause send the notice `CHANGED`."""

    async def rows(self, group: str) -> Sequence[ControlRow]:
        """Those that have not ended."""

    async def put(self, group: str, row: ControlRow) -> None:
        """A pause replaces the last of its topic, and a throttle only one that ends sooner."""

    async def resume(self, group: str, topic: str | None) -> None: ...

    async def lead(self, inbox: Inbox, holder: str, term_ms: int) -> bool:
        """Give the holder a new term, unless another's has not ended. A term of 0 lets go."""

    async def listen(self, notify: Notify) -> None:
        """As `Store.listen`."""

    async def close(self) -> None: ...


class _Watch:
    def __init__(self, read: Callable[[], Awaitable[None]], watches: set["_Watch"]) -> None:
        self.noticed = asyncio.Event()
        self.loop = BackgroundLoop("pauses", self._wait_and_read, outage=WATCH_OUTAGE)
        self._read = read
        self._watches = watches
        watches.add(self)

    @property
    def failing(self) -> bool:
        return self.loop.failing

    async def close(self) -> None:
        self._watches.discard(self)
        await self.loop.stop()

    async def _wait_and_read(self) -> None:
        if not self.loop.failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_EVERY_SECONDS):
                    await self.noticed.wait()
        self.noticed.clear()
        await self._read()


class StoreControls:
    """A backend gives the `listener` that it has anyway, which must pass its notices to `notify`."""

    def __init__(self, store: ControlStore, timeout: float, listener: BackgroundLoop | None = None) -> None:
        self._listener = listener or BackgroundLoop("notices", partial(store.listen, self.notify))
        self._store = reconnecting(store, timeout)
        self._watches: set[_Watch] = set()
        self._leads: dict[Inbox, Hold] = {}

    def notify(self, topic: str | None, wait_ms: int) -> None:
        if topic in (None, CHANGED):
            for watch in self._watches:
                watch.noticed.set()

    async def pause(self, group: str, pause: Pause) -> None:
        row = ControlRow("throttle" if pause.throttled else "pause", pause.topic or "", pause.left_ms)
        await self._store.put(group, row)

    async def resume(self, group: str, topic: str | None) -> None:
        await self._store.resume(group, topic)

    async def pauses(self, group: str) -> Sequence[Pause]:
        rows = await self._store.rows(group)
        return [
            Pause(topic or None, left, kind == "throttle") for kind, topic, left in rows if kind != "lead"
        ]

    async def watch(self, group: str, changed: Callable[[Sequence[Pause]], None]) -> _Watch:
        async def read() -> None:
            changed(await self.pauses(group))

        watch = _Watch(read, self._watches)
        try:
            await read()
        except BaseException:
            self._watches.discard(watch)
            raise
        watch.loop.start()
        self._listener.start()
        return watch

    async def try_lead(self, inbox: Inbox) -> Hold | None:
        lead = partial(self._store.lead, inbox, secrets.token_hex(8))
        renew, asked = partial(lead, int((LEAD_SECONDS + _LEAD_MARGIN_SECONDS) * 1000)), Moment.now()
        if not await renew():
            return None
        self._leads[inbox] = hold = Hold(asked, LEAD_SECONDS, renew, partial(lead, 0))
        return hold

    async def led(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        found = set()
        for group in {inbox.group for inbox in inboxes}:
            found |= {Inbox(group, row.topic) for row in await self._store.rows(group) if row.kind == "lead"}
        return found & set(inboxes)

    async def may_know(self, group: str) -> bool:
        return True

    async def remove(self, group: str) -> None:
        await self.resume(group, None)

    async def close(self) -> None:
        await asyncio.gather(*(watch.close() for watch in list(self._watches)))
        await asyncio.gather(*(hold.release() for hold in self._leads.values()))
        await self._listener.stop()
        await self._store.close()
