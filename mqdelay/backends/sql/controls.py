"""Pauses and leads, in the table `controls`."""

from collections.abc import Sequence

from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.controls import CHANGED, FOREVER_MS, ControlRow
from mqdelay.backends.leases.store import Notify
from mqdelay.backends.sql.database import Database, Statement


class SqlControls:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._table = db.table("controls")

    async def rows(self, group: str) -> Sequence[ControlRow]:
        rows = await self._db.read(
            f"""SELECT kind, topic, NULLIF(end_ms, {FOREVER_MS}) - @now FROM {self._table}
            WHERE group_name = :group AND end_ms > @now""",
            group=group,
        )
        return [ControlRow(*row) for row in rows]

    async def put(self, group: str, row: ControlRow) -> None:
        end_ms = str(FOREVER_MS) if row.left_ms is None else f"@now + {row.left_ms:d}"
        text = self._upsert(end_ms, "old.kind = 'pause' OR old.end_ms < excluded.end_ms")
        await self._change(Statement(text, (group, row.topic, row.kind, "")))

    async def resume(self, group: str, topic: str | None) -> None:
        text = f"""DELETE FROM {self._table} WHERE group_name = :group
            AND (kind != 'lead' AND :topic IN ('', topic) OR end_ms <= @now)"""
        await self._change(Statement(text, {"group": group, "topic": topic or ""}))

    async def lead(self, inbox: Inbox, holder: str, term_ms: int) -> bool:
        text = self._upsert(f"@now + {term_ms:d}", "old.holder = excluded.holder OR old.end_ms <= @now")
        [rows] = await self._db.run([Statement(f"{text} RETURNING 1", (*inbox, "lead", holder))], "write")
        return bool(rows)

    async def listen(self, notify: Notify) -> None:
        await self._db.listen(notify)

    async def close(self) -> None:
        await self._db.close()

    def _upsert(self, end_ms: str, replaces: str) -> str:
        return f"""INSERT INTO {self._table} AS old (group_name, topic, kind, holder, end_ms)
            VALUES (?, ?, ?, ?, {end_ms}) ON CONFLICT (group_name, topic, kind)
            DO UPDATE SET holder = excluded.holder, end_ms = excluded.end_ms WHERE {replaces}"""

    async def _change(self, statement: Statement) -> None:
        await self._db.run([statement, *self._db.announce({CHANGED: 0})], "durable")
