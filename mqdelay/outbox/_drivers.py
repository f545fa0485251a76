"""Running a statement on the caller's connection, whichever library it comes from.

Every driver has async methods, so that the logic above is written once. A plain driver's never suspend.
"""

import sqlite3
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from typing import Any, TypeAlias

from mqdelay._model.errors import InvalidArgument
from mqdelay.outbox._sessions import connection_of

Rows: TypeAlias = Sequence[Sequence[Any]]

_NO_SUCH_SAVEPOINT = 1305


class DatabaseDriver(ABC):
    database = "postgresql"
    """As in `TABLES`. With SQLAlchemy, it is known once the transaction is joined."""
    placeholder = "%s"
    """Formatted with the parameter's number."""

    def __init__(self, connection: Any, beside: object = None) -> None:
        self.connection = connection
        self.beside = beside

    @abstractmethod
    async def join_transaction(self) -> bool:
        """False if the next statement would commit by itself."""

    @abstractmethod
    async def execute(self, statement: str) -> Rows: ...

    @abstractmethod
    async def execute_many(self, statement: str, rows: Rows) -> None: ...

    async def _join_in_sqlite(self, native: Any) -> bool:
        if not native.in_transaction:
            if native.isolation_level is None or getattr(native, "autocommit", None) is True:
                return False
            await self.execute(f"BEGIN {native.isolation_level}")  # As sqlite3 does before any write.
        return True

    async def _join_in_mysql(self, native: Any) -> bool:
        if not (native.get_autocommit() if hasattr(native, "get_autocommit") else native.autocommit):
            return True
        # mysqlclient does not say whether a transaction is open. Outside one, a savepoint is gone at once.
        await self.execute("SAVEPOINT mqdelay")
        try:
            await self.execute("RELEASE SAVEPOINT mqdelay")
        except Exception as error:
            if mysql_code(error) != _NO_SUCH_SAVEPOINT:
                raise
            return False
        return True


class _CursorDriver(DatabaseDriver):
    @abstractmethod
    def _cursor(self) -> Any:
        """One that ignores the caller's cursor and row factories."""

    async def execute(self, statement: str) -> Rows:
        with closing(self._cursor()) as cursor:
            cursor.execute(statement)
            return cursor.fetchall() if _is_query(statement) else []

    async def execute_many(self, statement: str, rows: Rows) -> None:
        with closing(self._cursor()) as cursor:
            cursor.executemany(statement, rows)


class SQLite(_CursorDriver):
    database = "sqlite"
    placeholder = "?"

    async def join_transaction(self) -> bool:
        return await self._join_in_sqlite(self.connection)

    def _cursor(self) -> Any:
        return sqlite3.Cursor(self.connection)


class Psycopg(_CursorDriver):
    async def join_transaction(self) -> bool:
        return _has_libpq_transaction(self.connection)

    def _cursor(self) -> Any:
        from psycopg import Cursor, rows

        return Cursor(self.connection, row_factory=rows.tuple_row)


class Psycopg2(Psycopg):
    def _cursor(self) -> Any:
        return self.connection.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor)


class PyMySQL(_CursorDriver):
    database = "mysql"
    _cursors = "pymysql.cursors"

    async def join_transaction(self) -> bool:
        return await self._join_in_mysql(self.connection)

    def _cursor(self) -> Any:
        return self.connection.cursor(import_module(self._cursors).Cursor)


class MySQLClient(PyMySQL):
    _cursors = "MySQLdb.cursors"


class Django(_CursorDriver):
    def __init__(self, connection: Any, beside: object = None) -> None:
        super().__init__(connection)
        self.database = connection.vendor

    async def join_transaction(self) -> bool:
        return not self.connection.get_autocommit()

    def _cursor(self) -> Any:
        return self.connection.cursor()


class SQLAlchemy(DatabaseDriver):
    """Takes a `Session` or a `Connection`. A session has a new connection for each transaction."""

    @property
    def is_session(self) -> bool:
        return _is_a(self.connection, "sqlalchemy.orm", "Session")

    async def join_transaction(self) -> bool:
        self._current = current = (
            connection_of(self.connection, self.beside) if self.is_session else self.connection
        )
        self.database = current.dialect.name
        self.placeholder = {"qmark": "?", "numeric_dollar": "${}"}.get(current.dialect.paramstyle, "%s")
        if not current.in_transaction():
            current.begin()  # As its first statement would.
        if self.database == "sqlite":
            return await self._join_in_sqlite(current.connection.driver_connection)
        if self.database in ("mysql", "mariadb"):
            return await self._join_in_mysql(current.connection.driver_connection)
        return self.database != "postgresql" or not current.connection.dbapi_connection.autocommit

    async def execute(self, statement: str) -> Rows:
        result = self._current.exec_driver_sql(statement)
        return result.all() if result.returns_rows else []

    async def execute_many(self, statement: str, rows: Rows) -> None:
        self._current.exec_driver_sql(statement, [tuple(row) for row in rows])


class PrintedDdl(DatabaseDriver):
    """What `op.get_bind()` gives under `alembic upgrade --sql`. It prints statements, and cannot run them."""

    def __init__(self, connection: Any, beside: object = None) -> None:
        super().__init__(connection)
        self.database = connection.dialect.name

    async def join_transaction(self) -> bool:
        raise InvalidArgument("a migration that is printed with --sql can only call create_table()")

    async def execute(self, statement: str) -> Rows:
        from sqlalchemy import text

        self.connection.execute(text(statement))
        return []

    async def execute_many(self, statement: str, rows: Rows) -> None:
        raise NotImplementedError


class AsyncPsycopg(DatabaseDriver):
    async def join_transaction(self) -> bool:
        return _has_libpq_transaction(self.connection)

    async def execute(self, statement: str) -> Rows:
        async with self._cursor() as cursor:
            await cursor.execute(statement)
            return await cursor.fetchall() if _is_query(statement) else []

    async def execute_many(self, statement: str, rows: Rows) -> None:
        async with self._cursor() as cursor:
            await cursor.executemany(statement, rows)

    def _cursor(self) -> Any:
        from psycopg import AsyncCursor, rows

        return AsyncCursor(self.connection, row_factory=rows.tuple_row)


class Asyncpg(DatabaseDriver):
    placeholder = "${}"

    async def join_transaction(self) -> bool:
        return bool(self.connection.is_in_transaction())

    async def execute(self, statement: str) -> Rows:
        return await self.connection.fetch(statement)  # type: ignore[no-any-return]

    async def execute_many(self, statement: str, rows: Rows) -> None:
        await self.connection.executemany(statement, rows)


_PLAIN: dict[tuple[str, str], type[DatabaseDriver]] = {
    ("sqlite3", "Connection"): SQLite,
    ("psycopg", "Connection"): Psycopg,
    ("psycopg2.extensions", "connection"): Psycopg2,
    ("pymysql.connections", "Connection"): PyMySQL,
    ("MySQLdb.connections", "Connection"): MySQLClient,
    ("sqlalchemy.engine.mock", "MockConnection"): PrintedDdl,
    ("sqlalchemy.orm", "Session"): SQLAlchemy,
    ("sqlalchemy.engine", "Connection"): SQLAlchemy,
    ("django.db.backends.base.base", "BaseDatabaseWrapper"): Django,
}
_ASYNC: dict[tuple[str, str], type[DatabaseDriver]] = {
    ("psycopg", "AsyncConnection"): AsyncPsycopg,
    ("asyncpg", "Connection"): Asyncpg,
    ("sqlalchemy.ext.asyncio", "AsyncSession"): SQLAlchemy,
    ("sqlalchemy.ext.asyncio", "AsyncConnection"): SQLAlchemy,
}
_SESSIONS = [("sqlalchemy.orm", "Session"), ("sqlalchemy.ext.asyncio", "AsyncSession")]


def driver_for(connection: Any, *, is_async: bool, beside: object = None) -> DatabaseDriver:
    """Ask for each write: what a proxy stands for depends on the thread or the task."""
    if _is_a(connection, "django.utils.connection", "ConnectionProxy"):
        connection = sys.modules["django.db"].connections[connection.alias]
    elif _is_a(connection, "sqlalchemy.orm", "scoped_session") or _is_a(
        connection, "sqlalchemy.ext.asyncio", "async_scoped_session"
    ):
        connection = connection()
    if beside is not None and not any(_is_a(connection, *kind) for kind in _SESSIONS):
        raise InvalidArgument("beside= chooses among the databases of a SQLAlchemy session: leave it out")
    for (module, name), driver in (_ASYNC if is_async else _PLAIN).items():
        if _is_a(connection, module, name):
            return driver(connection, beside)
    raise InvalidArgument(_refusal(connection, is_async))


def _refusal(connection: object, is_async: bool) -> str:
    kind = f"{type(connection).__module__}.{type(connection).__name__}"
    if any(_is_a(connection, *known) for known in (_PLAIN if is_async else _ASYNC)):
        fix = "is not async: use Outbox" if is_async else "is async: use AsyncOutbox"
        return f"a {kind} {fix}(connection)"
    takes = (
        "an AsyncOutbox takes SQLAlchemy's AsyncSession or AsyncConnection, or a connection of asyncpg or "
        "psycopg"
        if is_async
        else "an Outbox takes SQLAlchemy's Session or Connection, Django's connection, or a connection of "
        "sqlite3, psycopg, psycopg2, PyMySQL or mysqlclient"
    )
    return f"{takes}, not a {kind}. Give it the one that your transaction runs on"


def _is_a(connection: object, module: str, name: str) -> bool:
    # Whoever has one of a library's objects has imported it.
    return isinstance(connection, getattr(sys.modules.get(module), name, ()))


def _is_query(statement: str) -> bool:
    """A cursor cannot tell while psycopg is in pipeline mode."""
    return statement.startswith("SELECT")


def mysql_code(error: BaseException) -> object:
    """Django's error has the driver's arguments, and SQLAlchemy's holds the driver's error."""
    return next(iter(getattr(error, "orig", error).args), None)


def _has_libpq_transaction(connection: Any) -> bool:
    return not connection.autocommit or connection.info.transaction_status != 0  # PQTRANS_IDLE
