import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from mqdelay._contract.controls import Pause
from mqdelay._model.envelope import Inbox
from mqdelay.backends.memory.store import Store


class _Handle:
    """A `Watch` or a `Lead`."""

    failing = False

    def __init__(self, end: Callable[[], object]) -> None:
        self.held = True
        self._end = end

    async def release(self) -> None:
        if self.held:
            self.held = False
            self._end()

    close = release


class MemoryControls:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def pause(self, group: str, pause: Pause) -> None:
        with self._store.lock:
            ends, kind = self._store.pauses[group], (pause.topic, pause.throttled)
            end_ms = None if pause.left_ms is None else self._store.now_ms() + pause.left_ms
            ends[kind] = max(end_ms or 0, ends.get(kind) or 0) if pause.throttled else end_ms
        self._announce()

    async def resume(self, group: str, topic: str | None) -> None:
        with self._store.lock:
            ends = self._store.pauses[group]
            for kind in [kind for kind in ends if topic in (None, kind[0])]:
                del ends[kind]
        self._announce()

    async def pauses(self, group: str) -> Sequence[Pause]:
        return self._in_force(group)

    async def watch(self, group: str, changed: Callable[[Sequence[Pause]], None]) -> _Handle:
        loop = asyncio.get_running_loop()

        def tell() -> None:
            if tell not in self._store.watchers:
                return
            if asyncio._get_running_loop() is loop:
                changed(self._in_force(group))
            elif not loop.is_closed():
                loop.call_soon_threadsafe(tell)

        self._store.watchers.add(tell)
        tell()
        return _Handle(partial(self._store.watchers.discard, tell))

    async def try_lead(self, inbox: Inbox) -> _Handle | None:
        with self._store.lock:
            if inbox in self._store.led:
                return None
            self._store.led.add(inbox)
        return _Handle(partial(self._store.led.discard, inbox))

    async def led(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        return {inbox for inbox in inboxes if inbox in self._store.led}

    async def may_know(self, group: str) -> bool:
        return True

    async def remove(self, group: str) -> None:
        await self.resume(group, None)

    def _in_force(self, group: str) -> list[Pause]:
        with self._store.lock:
            now_ms = self._store.now_ms()
            return [
                Pause(topic, None if end_ms is None else end_ms - now_ms, throttled)
                for (topic, throttled), end_ms in self._store.pauses[group].items()
                if end_ms is None or end_ms > now_ms
            ]

    def _announce(self) -> None:
        for tell in list(self._store.watchers):
            tell()
