"""The writer's side of the table. The caller's transaction is left open and usable."""

from collections.abc import Sequence

from mqdelay._client.capture import Cancel, Change
from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError, InvalidArgument, Unsupported
from mqdelay._model.limits import DAY_MS
from mqdelay.outbox._drivers import DatabaseDriver, PrintedDdl, Rows, mysql_code
from mqdelay.outbox._rows import Row, as_text
from mqdelay.outbox._table import SCHEMA, TABLES, Info, MySQLTable, PostgresTable, SQLiteTable, Table

_POSTGRES_MAY_NOT = ("42501", "3F000")
_MYSQL_NO_SUCH_TABLE = 1146
_MYSQL_STATEMENT_BYTES = 1024 * 1024


async def prepare(driver: DatabaseDriver, namespace: str) -> tuple[Table, Info]:
    """Join the caller's transaction, create or upgrade the table if need be, and check its version."""
    if not await driver.join_transaction():
        raise InvalidArgument(
            "the connection is in autocommit mode with no transaction open, so a failure of your own work "
            "could not take this back: open one, as with BEGIN, connection.transaction() or Django's "
            "transaction.atomic()"
        )
    table = _table_for(driver, namespace)
    if (found := await _read_info(driver, table)) is None:
        if isinstance(table, MySQLTable):
            raise ConfigurationError(
                f"this database has no table {table.name}, and on MySQL creating it would commit your "
                "transaction: call Outbox(connection).create_table() in a migration"
            )
        await _create_in_savepoint(driver, table)
        found = await driver.execute(table.read_info)
    if not found:  # No relay has run yet.
        return table, Info()
    table.check(found[0][0])
    return table, Info._make(map(as_text, found[0]))


async def create(driver: DatabaseDriver, namespace: str) -> None:
    if not isinstance(driver, PrintedDdl):
        await driver.join_transaction()
    table = _table_for(driver, namespace)
    if isinstance(driver, PrintedDdl) or (
        isinstance(table, MySQLTable) and await _read_info(driver, table) is None
    ):
        for statement in table.create():
            await driver.execute(statement)
    elif not isinstance(table, MySQLTable):
        await prepare(driver, namespace)
        # Writes do not look for these once the table is there.
        if isinstance(table, PostgresTable) and await driver.execute(table.find_old):
            await _create_in_savepoint(driver, table)


def check_supported(change: Change, info: Info, clock: Clock) -> None:
    """Refuse what the backend of the last relay would."""
    if change.key is not None and info.keys_refusal:
        raise Unsupported(f"this outbox's relay cannot send a key: {info.keys_refusal}")
    kind, longest_ms = "a delay", info.max_delay_ms
    if change.key is not None:
        kind, longest_ms = "a delay with a key", info.max_keyed_delay_ms
    if not isinstance(change, Cancel) and clock.wait_until(change.due_ms) > longest_ms:
        raise Unsupported(
            f"with the backend of this outbox's relay, {kind} can be at most {longest_ms / DAY_MS:.4g} days"
        )


async def insert(driver: DatabaseDriver, table: Table, rows: Sequence[Row]) -> None:
    if not isinstance(table, MySQLTable):
        marks = ", ".join(driver.placeholder.format(number + 1) for number in range(len(Row._fields)))
        await driver.execute_many(f"{table.insert} ({marks})", rows)
        return
    batch, size = [], 0
    for number, row in enumerate(rows, 1):
        batch.append(f"({', '.join(map(_mysql_literal, row))})")
        size += len(batch[-1])
        if size >= _MYSQL_STATEMENT_BYTES or number == len(rows):
            await driver.execute(f"{table.insert} {', '.join(batch)}")
            batch, size = [], 0


def _mysql_literal(value: str | bytes | int | None) -> str:
    """Bound text would pass through the connection's character set, and aiomysql 0.3 cannot bind bytes."""
    if isinstance(value, str | bytes):
        return f"X'{(value.encode() if isinstance(value, str) else value).hex()}'"
    return "NULL" if value is None else f"{value:d}"


def _table_for(driver: DatabaseDriver, namespace: str) -> Table:
    if driver.database not in TABLES:
        raise InvalidArgument(
            f"the outbox needs PostgreSQL, MySQL, MariaDB or SQLite, not {driver.database}: "
            "publish with a client"
        )
    return TABLES[driver.database](namespace)


async def _read_info(driver: DatabaseDriver, table: Table) -> Rows | None:
    """None unless both tables are there, and of this format. Someone may have dropped either."""
    if isinstance(table, PostgresTable):
        [(is_usable,)] = await driver.execute(table.is_usable)
        return await driver.execute(table.read_info) if is_usable else None
    try:
        if isinstance(table, SQLiteTable):
            # A transaction that starts with a write waits for the lock. One that has read fails at once.
            await driver.execute(f"DELETE FROM {table.name} WHERE 0")
        return await driver.execute(
            f"{table.read_info} WHERE NOT EXISTS (SELECT 1 FROM {table.name} WHERE ordinal < 0 AND 1 = 0)"
        )
    except Exception as error:
        if mysql_code(error) == _MYSQL_NO_SUCH_TABLE or "no such " in str(error):
            return None
        raise


async def _create_in_savepoint(driver: DatabaseDriver, table: Table) -> None:
    await driver.execute("SAVEPOINT mqdelay")
    try:
        first, *rest = table.create()
        await driver.execute(first)  # Before any read, so that SQLite waits for its lock.
        if isinstance(table, SQLiteTable) and await driver.execute(table.find_old):
            rest = table.upgrade()
        for statement in rest:
            await driver.execute(statement)
    except Exception as error:
        await driver.execute("ROLLBACK TO SAVEPOINT mqdelay")
        code, reason = _postgres_error(error)
        if code in _POSTGRES_MAY_NOT:
            raise ConfigurationError(cannot_create(table, reason)) from None
        raise
    await driver.execute("RELEASE SAVEPOINT mqdelay")


def cannot_create(table: Table, reason: str) -> str:
    schema = f". An administrator can make its schema: CREATE SCHEMA {SCHEMA} AUTHORIZATION <user>"
    return (
        f"cannot create or upgrade table {table.name}: {reason}. "
        "Call Outbox(connection).create_table() in a migration, as a user who may"
    ) + (schema if "for database" in reason else "")


def _postgres_error(error: BaseException | None) -> tuple[str | None, str]:
    """The server's code and words. Django and SQLAlchemy wrap the driver's error in one of their own."""
    while error:
        if code := getattr(error, "sqlstate", None) or getattr(error, "pgcode", None):
            return code, str(error).partition("\n")[0]
        error = error.__cause__
    return None, ""
