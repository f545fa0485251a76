"""What each database does in its own way for the relay, and the URLs that choose among them."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from mqdelay._contract.address import Address, PasswordSource
from mqdelay._contract.backend import Settings
from mqdelay._contract.urls import Url, url_text
from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError
from mqdelay._runtime.deadlines import deadline
from mqdelay.backends.registry import module_for
from mqdelay.backends.sql.statements import Rows, Statement
from mqdelay.outbox._source import Source, listed
from mqdelay.outbox._table import FOLLOWS, KEY_ORDER, REPLACES, SCHEMA, MySQLTable, PostgresTable, SQLiteTable

if TYPE_CHECKING:
    from mqdelay.backends.sql.postgres import Postgres
    from mqdelay.backends.sql.sqlite import SQLite

_MYSQL_POLL_SECONDS = 0.1


class _ReturningSource(Source):
    """Borrows a SQL backend's connections and dialect, and none of its tables."""

    _database: "Postgres | SQLite"

    async def _take(self, claimable: str, count: int, lease_ms: int) -> Rows:
        chosen = self._database.among(self._oldest(claimable, count, self._database.skip_locked))
        claim = f"""UPDATE {self.table.name} SET next_try_ms = @now + {lease_ms} WHERE ordinal {chosen}
            RETURNING {self._columns()}"""
        return (await self._run([Statement(claim)], "write"))[0]


class _PostgresSource(_ReturningSource):
    _database: "Postgres"
    table: PostgresTable
    # Given equalities, the planner may walk the primary key instead. These comparisons fit only one index.
    _after_in_key = f"({', '.join(KEY_ORDER)}) > (:topic, :key, {FOLLOWS}, :after)"
    _prefix_lengths = "unnest(ARRAY(SELECT DISTINCT length(message_key) {})) AS lengths (value)"
    # Only UTF-8 has a last character that can be named. In another encoding, merely naming it fails.
    _last_with_prefix = """CASE getdatabaseencoding() WHEN 'UTF8'
        THEN this.message_key || repeat(chr(CASE getdatabaseencoding() WHEN 'UTF8' THEN 1114111 END), 64)
        ELSE (SELECT max(message_key) FROM {}) END"""
    _list_tables = f"SELECT tablename FROM pg_tables WHERE schemaname = '{SCHEMA}'"

    async def watch(self, wake: Callable[[], None]) -> None:
        async with deadline(self._database.timeout, self.address):
            connection = await self._database.open()
        try:
            await connection.listen(self.table.bare_name, lambda *_: wake())
        finally:
            await connection.close()

    async def upgrade_statements(self) -> list[str]:
        return self.table.create() if await self._read(self.table.find_old) else []

    def _neighbour(self, side: Literal["<", ">"], effect: int, key: str = "this.message_key") -> str:
        order = ", ".join(f"{column} {'DESC' if side == '<' else 'ASC'}" for column in KEY_ORDER)
        key = f"this.topic, {key}, {effect}"
        return f"""(
            SELECT CASE WHEN (topic, message_key, effect) = ({key}) THEN ordinal END FROM {self.table.name}
            WHERE message_key IS NOT NULL AND ({", ".join(KEY_ORDER)}) {side} ({key}, this.ordinal)
            ORDER BY {order} LIMIT 1
        )"""


class _SQLiteSource(_ReturningSource):
    _database: "SQLite"
    table: SQLiteTable
    _key_index_hint = "INDEXED BY {}"
    _prefix_lengths = "json_each((SELECT json_group_array(DISTINCT length(message_key)) {})) AS lengths"
    _last_with_prefix = "this.message_key || X'FF'"
    _list_tables = "SELECT name FROM sqlite_master WHERE type = 'table'"

    async def watch(self, wake: Callable[[], None]) -> None:
        connection = await self._database.open()
        try:
            while True:
                await connection.wait_for_change()
                wake()
        finally:
            await connection.close()

    async def upgrade_statements(self) -> list[str]:
        return self.table.upgrade() if await self._read(self.table.find_old) else []

    def _column(self, name: str) -> str:
        # Any column can hold anything, and one text that is not UTF-8 would fail the whole batch.
        if name == "body":
            return "CAST(body AS BLOB)"
        return f"CASE typeof({name}) WHEN 'text' THEN CAST({name} AS BLOB) ELSE {name} END"


class _MySQLSource(Source):
    """Only by the primary key does a write pass the rows of the application's open transactions."""

    _key_index_hint = "FORCE INDEX ({})"
    _primary_hint = "FORCE INDEX (PRIMARY)"
    _delete = f"DELETE done FROM {{table}} AS done {_primary_hint}"
    _prefix_lengths = "(SELECT DISTINCT length(message_key) AS value {}) AS lengths"
    _list_tables = "SHOW TABLES"

    async def watch(self, wake: Callable[[], None]) -> None:
        while True:  # MySQL has no way to announce a commit.
            wake()
            await asyncio.sleep(_MYSQL_POLL_SECONDS)

    async def upgrade_statements(self) -> list[str]:
        return []

    def _covered_earlier(self) -> str:
        # It reads a range that depends on another row only in a join. An equality on the topic, or a
        # bare condition on the later columns, would make it read all of the index instead.
        return f"""(
            SELECT other.ordinal FROM {self.table.name} AS own {self._primary_hint}
            STRAIGHT_JOIN {self.table.name} AS other {self._key_index_hint.format(self.table.key_index)}
            WHERE own.ordinal = this.ordinal AND other.topic >= own.topic AND other.topic <= own.topic
                AND other.message_key >= own.message_key
                AND other.message_key < concat(own.message_key, X'FF')
                AND other.effect + 0 IN ({REPLACES}, {FOLLOWS}) AND other.ordinal + 0 < own.ordinal
            LIMIT 1
        )"""

    async def _take(self, claimable: str, count: int, lease_ms: int) -> Rows:
        """There is no RETURNING. So it chooses first, and then locks those that no other relay has taken."""
        if not (chosen := await self._read(self._oldest(claimable, count))):
            return []
        free = f"WHERE ordinal IN ({listed(ordinal for (ordinal,) in chosen)}) AND next_try_ms <= @now"
        rows, _, [(until_ms,)] = await self._run(
            [
                Statement(f"SELECT {self._columns()} FROM {self._by_ordinal} {free} FOR UPDATE"),
                Statement(f"UPDATE {self._by_ordinal} SET next_try_ms = @now + {lease_ms} {free}"),
                Statement(f"SELECT @now + {lease_ms}"),
            ],
            "write",
        )
        return [(ordinal, until_ms, *rest) for ordinal, _, *rest in rows]


def open_source(url: Url, timeout: float, password: PasswordSource | None = None) -> Source:
    """Checks the URL, and does no I/O."""
    url = url_text(url)
    if not isinstance(url, str) or "://" not in url:
        raise ConfigurationError("an outbox is at a URL, such as sqlite:///shop.db or postgresql://host/shop")
    address = Address(url, password)
    settings = Settings(namespace := address.take_namespace(), timeout, Clock())
    source: Source
    if address.scheme == "sqlite":
        source = _SQLiteSource(module_for(address).SQLite(address, settings), SQLiteTable(namespace))
    elif address.scheme in ("postgres", "postgresql"):
        source = _PostgresSource(module_for(address).Postgres(address, settings), PostgresTable(namespace))
    elif address.scheme in ("mysql", "mariadb"):
        try:
            from mqdelay.outbox._mysql import MySQL
        except ModuleNotFoundError as error:
            raise ConfigurationError(
                f"{address.scheme}:// needs {error.name}: install mqdelay with its extra, mqdelay[mysql]"
            ) from error
        source = _MySQLSource(MySQL(address, timeout), MySQLTable(namespace))
    else:
        raise ConfigurationError(
            f"an outbox is at a mysql://, postgresql:// or sqlite:// URL, not at {address}"
        )
    address.refuse_leftovers()
    return source
