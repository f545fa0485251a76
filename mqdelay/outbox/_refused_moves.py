"""A reschedule that the backend refused is a fault only while the message that it could not move waits."""

import asyncio
from collections.abc import Sequence

from mqdelay._client.session import Session
from mqdelay.outbox._source import Claim, Settlement, Source
from mqdelay.outbox._table import NEVER_MS

_MOST_WATCHED = 500


class RefusedMoves:
    def __init__(self, source: Source, session: Session) -> None:
        self._source = source
        self._session = session
        self._by_key: dict[tuple[str, str | None], list[Claim]] = {}

    async def drop_those_whose_message_is_gone(self) -> None:
        moves = [claim for claim in await self._source.set_aside_moves(_MOST_WATCHED) if not claim.fault]
        self._by_key.clear()
        for move in moves:
            self._watch(move)
        # An error says nothing about the message, and the next send will report it.
        found = await asyncio.gather(*map(self._is_gone, moves), return_exceptions=True)
        if gone := [move for move, is_gone in zip(moves, found, strict=True) if is_gone is True]:
            await self._source.settle([(move, None) for move in gone])

    def overtaken_by(self, settlements: Sequence[Settlement]) -> list[Settlement]:
        """Those to delete along with these, because their key has since been published or cancelled."""
        overtaken: list[Settlement] = []
        for claim, failure in settlements:
            row = claim.row
            if failure and failure.wait_ms is None and row.operation == "reschedule" and not claim.fault:
                self._watch(claim._replace(until_ms=NEVER_MS))
            elif self._by_key and not failure and row.operation in ("publish", "cancel"):
                overtaken += [(move, None) for move in self._by_key.pop((row.topic, row.message_key), ())]
        return overtaken

    def _watch(self, move: Claim) -> None:
        self._by_key.setdefault((move.row.topic, move.row.message_key), []).append(move)

    async def _is_gone(self, move: Claim) -> bool:
        async with asyncio.timeout(self._session.timeout):
            return await self._session.use().keys.get(move.row.topic, move.row.message_key or "") is None
