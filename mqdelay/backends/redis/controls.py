"""Pauses and leads, each call one run of `controls.lua`."""

from collections.abc import Sequence
from typing import Any

from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.controls import CHANGED, FOREVER_MS, ControlRow
from mqdelay.backends.leases.store import Notify
from mqdelay.backends.redis.server import Script, Server
from mqdelay.backends.redis.wake_ups import WakeUps

_SCRIPT = Script("controls")


class RedisControls:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._wake_ups = WakeUps(server, by_expiry=False)
        self._common = (self._wake_ups.channel, f"{CHANGED} 0", FOREVER_MS)

    async def rows(self, group: str) -> Sequence[ControlRow]:
        rows = await self._run(group, "rows", *self._common)
        return [
            ControlRow(kind.decode(), topic.decode(), None if left < 0 else left)
            for kind, topic, left in rows
        ]

    async def put(self, group: str, row: ControlRow) -> None:
        left_ms = FOREVER_MS if row.left_ms is None else row.left_ms
        await self._run(group, "put", *self._common, row.kind, row.topic, left_ms)

    async def resume(self, group: str, topic: str | None) -> None:
        await self._run(group, "resume", *self._common, topic or "")

    async def lead(self, inbox: Inbox, holder: str, term_ms: int) -> bool:
        return bool(await self._run(inbox.group, "lead", inbox.topic, holder, term_ms))

    async def listen(self, notify: Notify) -> None:
        await self._wake_ups.listen(notify)

    async def close(self) -> None:
        await self._server.close()

    async def _run(self, group: str, *arguments: object) -> Any:
        keys = [f"{self._server.prefix}meta", f"{self._server.prefix}controls:{group}"]
        return await self._server.evaluate(_SCRIPT, keys, arguments)
