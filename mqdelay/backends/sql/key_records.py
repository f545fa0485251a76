"""A broker's key states, in a table."""

from collections.abc import Mapping, Sequence

from mqdelay._contract.ledger import HORIZON_MS
from mqdelay.backends.leases.store import topic_key
from mqdelay.backends.ledger.stores import StoredState, Swap
from mqdelay.backends.sql.database import Database, Statement


class SqlKeyRecords:
    def __init__(self, database: Database) -> None:
        self._db = database
        keys = database.keys
        self._insert = f"""INSERT INTO {keys} (topic_key, expires_ms, topic, due_ms, state)
            VALUES (:name, @now + :life_ms, :topic, :due_ms, :new) ON CONFLICT DO NOTHING RETURNING 1"""
        self._update = f"""UPDATE {keys}
            SET expires_ms = @now + :life_ms, topic = :topic, due_ms = :due_ms, state = :new
            WHERE topic_key = :name AND state = :old RETURNING 1"""
        expired = f"""SELECT topic_key FROM {keys} WHERE expires_ms < @now
            ORDER BY expires_ms LIMIT ? {database.skip_locked}"""
        self._sweep = f"DELETE FROM {keys} WHERE topic_key {database.among(expired)}"

    async def identity(self) -> str:
        return str((await self._db.read(f"SELECT identity FROM {self._db.schema}"))[0][0])

    async def exchange(
        self, names: Sequence[str], swaps: Mapping[str, Swap], after: int, cuts: Sequence[int]
    ) -> StoredState:
        order = sorted(swaps)  # Every client takes its row locks in this order, so none can deadlock.
        writes = [
            Statement(
                self._update if swaps[name].old else self._insert, {"name": name, **swaps[name]._asdict()}
            )
            for name in order
        ]
        if swaps:
            writes.append(Statement(self._sweep, [100 + len(swaps)]))
        keys, prefixes_in = self._db.keys, f"SELECT version, topic_key FROM {self._db.prefixes} WHERE version"
        reads = [
            Statement(f"SELECT topic_key, state FROM {keys} WHERE topic_key IN ({_marks(names)})", names),
            Statement(
                f"{prefixes_in} > ? UNION ALL {prefixes_in} IN ({_marks([0, *cuts])})", [after, 0, *cuts]
            ),
        ]
        *written, states, prefixes = await self._db.run([*writes, *reads], "durable" if swaps else "read")
        return StoredState(
            dict(states), {name for name, rows in zip(order, written, strict=False) if rows}, prefixes
        )

    async def add_prefix(self, name: str) -> None:
        table = self._db.prefixes
        number = f"SELECT @now AS version UNION ALL SELECT max(version) + 1 FROM {table}"
        statements = [
            *self._db.lock(["the prefixes"]),  # So that they become visible in the order of their numbers.
            Statement(f"INSERT INTO {table} SELECT max(version), ? FROM ({number}) AS later", [name]),
            Statement(f"DELETE FROM {table} WHERE version < @now - {HORIZON_MS}"),
        ]
        await self._db.run(statements, "durable")

    async def soonest(
        self, topic: str, after: tuple[int, str], until_ms: int, limit: int
    ) -> Sequence[tuple[int, str]]:
        self._db.check_exists()
        rows = await self._db.read(
            f"""SELECT due_ms, topic_key FROM {self._db.keys}
                WHERE topic = :topic AND due_ms > 0
                AND (due_ms, topic_key) > (:due, :topic_key) AND due_ms <= :until
                ORDER BY due_ms, topic_key LIMIT :limit""",
            topic=topic,
            due=after[0],
            topic_key=topic_key(topic, after[1]),
            until=until_ms,
            limit=limit,
        )
        return [(due_ms, name.removeprefix(topic_key(topic, ""))) for due_ms, name in rows]

    async def topics(self) -> Sequence[str]:
        return await self._db.topics_in(self._db.keys)

    async def close(self) -> None:
        await self._db.close()


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
