"""Telling a capturing test which of an outbox's writes were committed.

Django and SQLAlchemy can say so themselves. A bare driver cannot, so the write leaves a marker row, which
is there afterwards only if it was committed. No message goes into the table, where a relay could find it.
"""

import secrets
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from mqdelay._client.capture import Capture, OutboxWrite
from mqdelay._contract.address import Address
from mqdelay._runtime.coroutines import run_inline
from mqdelay.backends.registry import module_for
from mqdelay.outbox._drivers import Asyncpg, DatabaseDriver, Django, SQLAlchemy
from mqdelay.outbox._table import MySQLTable, Table


async def watch_for_commit(
    capture: Capture, driver: DatabaseDriver, table: Table, write: OutboxWrite
) -> None:
    """Arrange for `write` to be marked once its transaction has committed."""
    with capture.lock:
        capture.writes.append(write)
    if isinstance(driver, SQLAlchemy):
        watch = _watch_session if driver.is_session else _watch_connection
        watch(driver.connection, partial(_listen, capture), write)
    elif isinstance(driver, Django) and driver.connection.in_atomic_block:
        _watch_django(capture, driver.connection, write)
    elif isinstance(table, MySQLTable):
        await _watch_mysql(capture, driver, table, write)
    else:
        await _leave_marker(capture, driver, table, write)


def _listen(capture: Capture, target: object, name: str, listener: Callable[..., None]) -> None:
    from sqlalchemy import event

    event.listen(target, name, listener)
    capture.cleanup.callback(event.remove, target, name, listener)


def _watch_session(session: Any, listen: Callable[..., None], write: OutboxWrite) -> None:
    """The session's own commit counts, even inside a test's transaction that will be rolled back."""

    def innermost() -> Any:
        return session.get_nested_transaction() or session.get_transaction()

    uncommitted, transaction = set(), innermost()
    while transaction:
        if transaction.nested or not transaction.parent:  # A flush has one too, which commits nothing.
            uncommitted.add(transaction)
        transaction = transaction.parent

    def after_commit(_: object) -> None:
        if innermost() in uncommitted:
            uncommitted.remove(innermost())
            if not uncommitted:
                write.commit()

    listen(session, "after_commit", after_commit)


def _watch_connection(connection: Any, listen: Callable[..., None], write: OutboxWrite) -> None:
    transaction = connection.get_transaction()
    later_savepoints, undone = 0, False

    def savepoint(*_: object) -> None:
        nonlocal later_savepoints
        later_savepoints += 1

    def end_savepoint(*_: object, rolled_back: bool) -> None:
        nonlocal later_savepoints, undone
        undone |= rolled_back and not later_savepoints
        later_savepoints = max(0, later_savepoints - 1)

    def before_commit(_: object) -> None:
        if connection.get_transaction() is transaction and not undone:
            write.commit()

    def on_error(context: Any) -> None:  # The commit itself has failed, as on a deferred constraint.
        if context.connection is connection and connection.get_transaction() is transaction:
            write.committed = False

    listen(connection, "savepoint", savepoint)
    listen(connection, "release_savepoint", partial(end_savepoint, rolled_back=False))
    listen(connection, "rollback_savepoint", partial(end_savepoint, rolled_back=True))
    listen(connection, "commit", before_commit)
    listen(connection.engine, "handle_error", on_error)


def _watch_django(capture: Capture, connection: Any, write: OutboxWrite) -> None:
    callback = write.commit
    connection.on_commit(callback)
    tests_blocks = sum(block._from_testcase for block in connection.atomic_blocks)
    if not tests_blocks:
        return
    # A TestCase never commits. There, the write counts once the app's own blocks have ended, unless a
    # rollback has made Django forget the callback. The outermost block has no savepoint.
    apps_savepoints = set(connection.savepoint_ids[tests_blocks - 1 :]) - {None}

    def poll() -> None:
        if not write.committed and apps_savepoints.isdisjoint(connection.savepoint_ids):
            write.committed = any(entry[1] is callback for entry in connection.run_on_commit)

    with capture.lock:
        capture.polls[write] = poll


async def _watch_mysql(capture: Capture, driver: DatabaseDriver, table: Table, write: OutboxWrite) -> None:
    """mysqlclient forgets its password, so no second connection can look. `commit` itself has to."""
    connection, marker = driver.connection, secrets.token_hex(16)
    await driver.execute(table.insert_marker(marker))
    [(ordinal,)] = await driver.execute(f"SELECT ordinal {_among(table.name, [marker])}")
    if "commit" not in vars(connection):
        marked: dict[str, OutboxWrite] = {}
        real_commit = connection.commit

        def commit() -> None:
            standing = [rows for rows in marked if run_inline(driver.execute(f"SELECT 1 {rows}"))]
            for rows in standing:
                run_inline(driver.execute(f"DELETE {rows}"))
            real_commit()
            for rows in standing:
                marked[rows].commit()
            marked.clear()

        vars(connection).update(commit=commit, _mqdelay_marked=marked)
        capture.cleanup.callback(vars(connection).pop, "commit")
    connection._mqdelay_marked[f"FROM {table.name} WHERE ordinal = {ordinal}"] = write


class _Markers:
    """The markers that were left in one table. `take` says which of those that have ended were committed."""

    def __init__(self, take: Callable[[list[str]], dict[str, bool]]) -> None:
        self.writes: dict[str, OutboxWrite] = {}
        self._take = take

    def __call__(self) -> None:
        if self.writes:
            for marker, committed in self._take(list(self.writes)).items():
                self.writes.pop(marker).committed = committed


async def _leave_marker(capture: Capture, driver: DatabaseDriver, table: Table, write: OutboxWrite) -> None:
    marker = secrets.token_hex(16)
    take: partial[dict[str, bool]]
    if driver.database == "sqlite":
        [(path,)] = await driver.execute(
            "SELECT CAST(file AS BLOB) FROM pragma_database_list WHERE name = 'main'"
        )
        take = partial(_take_from_sqlite, path or driver.connection, table.name)
    else:
        module_for(Address("postgresql://"))  # Names the extra if psycopg is missing.
        [(transaction,)] = await driver.execute("SELECT txid_current()")
        marker = f"{transaction} {marker}"
        take = partial(_take_from_postgres, _conninfo(driver), table.name)
    await driver.execute(table.insert_marker(marker))
    with capture.lock:
        capture.polls.setdefault(take.args, _Markers(take)).writes[marker] = write


def _take_from_sqlite(
    database: bytes | sqlite3.Connection, table: str, markers: list[str]
) -> dict[str, bool]:
    """`database` is a file's path. One in memory can be read only through its own connection."""
    found, wanted = [], _among(table, markers)
    # The table may be uncommitted, the file locked by the app, or the connection another thread's.
    with suppress(sqlite3.OperationalError, sqlite3.ProgrammingError):
        if isinstance(database, bytes):
            with closing(sqlite3.connect(database, timeout=0, isolation_level=None)) as connection:
                found = connection.execute(f"SELECT CAST(id AS BLOB) {wanted}").fetchall()
                if found:
                    connection.execute(f"DELETE {wanted}")
        elif not database.in_transaction:
            found = sqlite3.Cursor(database).execute(f"SELECT CAST(id AS BLOB) {wanted}").fetchall()
    return {marker.decode(): True for (marker,) in found}


def _take_from_postgres(conninfo: str, table: str, markers: list[str]) -> dict[str, bool]:
    import psycopg

    has_ended = "SELECT txid_status(CAST(split_part(%s, ' ', 1) AS bigint)) <> 'in progress'"
    found = []
    with psycopg.connect(conninfo, autocommit=True) as connection:
        ended = [one for one in markers if connection.execute(has_ended, [one]).fetchone() == (True,)]
        if ended:
            with suppress(psycopg.errors.UndefinedTable):  # The write that created it was rolled back.
                found = connection.execute(f"DELETE {_among(table, ended)} RETURNING id".encode()).fetchall()
    return {marker: (marker,) in found for marker in ended}


def _among(table: str, markers: list[str]) -> str:
    return f"FROM {table} WHERE id IN ({', '.join(map(repr, markers))})"


def _conninfo(driver: DatabaseDriver) -> str:
    """How to reach the database again, after the app has closed its connection or given it back to a pool."""
    from psycopg.conninfo import make_conninfo

    connection = driver.connection.connection if isinstance(driver, Django) else driver.connection
    if isinstance(driver, Asyncpg):
        login, address = connection._params, connection._addr  # It has no public way to tell.
        host, port = address.split("/.s.PGSQL.") if isinstance(address, str) else address[:2]
        return make_conninfo(
            host=host, port=port, user=login.user, password=login.password, dbname=login.database
        )
    info = connection.info
    return make_conninfo(
        host=info.host, port=info.port, user=info.user, password=info.password, dbname=info.dbname
    )
