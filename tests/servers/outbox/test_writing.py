"""What an outbox does to its caller's transaction, and what it leaves alone."""

import secrets
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.rows import dict_row
from pymysql.cursors import SSDictCursor

from mqdelay import ConfigurationError, InvalidArgument, Outgoing, Topic
from mqdelay.outbox import Outbox

on_postgres = pytest.mark.xdist_group("postgres")


def test_first_use_neither_commits_nor_spoils_the_transaction(database):
    connection = database.connect()
    outbox = Outbox(connection)
    connection.execute("INSERT INTO orders VALUES (1)")
    outbox.publish("order", 1)
    connection.rollback()

    connection.execute("INSERT INTO orders VALUES (2)")
    receipt = outbox.publish("order", 2)
    assert database.column("SELECT id FROM orders") == []
    connection.commit()
    assert database.column("SELECT id FROM orders") == [2]
    assert database.waiting() == [receipt.id]


@pytest.mark.parametrize("first_use", [True, False])
def test_a_write_begins_a_transaction_as_any_other_would(database, first_use):
    connection = database.connect()
    outbox = Outbox(connection)
    if not first_use:
        outbox.create_table()
        connection.commit()
    outbox.publish("order", 1)
    outbox.cancel("order", key="7")
    connection.rollback()

    outbox.create_table()
    connection.commit()
    assert database.waiting() == []


def test_autocommit_needs_an_open_transaction(database):
    connection = database.connect(autocommit=True)
    with pytest.raises(InvalidArgument, match="no transaction open"):
        Outbox(connection).publish("order", 1)

    connection.execute("BEGIN")
    kept = Outbox(connection).publish("order", 2)
    connection.execute("SAVEPOINT inner_work")
    Outbox(connection).publish("order", 3)
    connection.execute("ROLLBACK TO inner_work")
    connection.execute("COMMIT")
    assert database.waiting() == [kept.id]


def test_many_writers_can_be_first_at_once(database):
    connections, together = [database.connect() for _ in range(6)], threading.Barrier(6)

    def write(connection):
        together.wait()
        for _ in range(5):
            Outbox(connection).publish("order", 1)
            connection.commit()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(write, connections))
    assert len(database.waiting()) == 30


def test_a_newer_table_is_refused_and_the_transaction_goes_on(database):
    database.create_table()
    database.admin.execute(f"INSERT INTO {database.table}_info VALUES (3, 0, 0, NULL)")
    connection = database.connect()
    connection.execute("INSERT INTO orders VALUES (1)")
    with pytest.raises(ConfigurationError, match=r"version 3.*upgrade mqdelay"):
        Outbox(connection).publish("order", 1)
    connection.commit()
    assert database.column("SELECT id FROM orders") == [1]


def test_the_callers_factories_make_no_difference(database):
    if database.is_sqlite:
        connection = database.connect(detect_types=sqlite3.PARSE_DECLTYPES)
        connection.row_factory, connection.text_factory = lambda *_: {"a": "row"}, bytes
    elif database.is_mysql:
        connection = database.connect(cursorclass=SSDictCursor, use_unicode=False)
    else:
        connection = database.connect(row_factory=dict_row, cursor_factory=psycopg.RawCursor)
    receipt = Outbox(connection).publish("order", 1)
    connection.commit()
    assert database.waiting() == [receipt.id]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda outbox: outbox.publish("order", 1, delay=30), "bare number"),
        (lambda outbox: outbox.publish(Topic("order", int), "seven"), "does not fit"),
        (lambda outbox: outbox.publish("order", 1, headers={"x-delay": 1}), "steers delivery"),
        (lambda outbox: outbox.publish_many([Outgoing("order", 1), "order"]), r"messages\[1\]"),
        (lambda outbox: outbox.cancel("order", key=7.5), "must be text"),
        (lambda outbox: outbox.reschedule("order", key=7), "give the new time"),
    ],
)
def test_a_bad_argument_is_refused_before_any_statement(sqlite, call, cause):
    connection, statements = sqlite.connect(), []
    connection.set_trace_callback(statements.append)
    with pytest.raises(InvalidArgument, match=cause):
        call(Outbox(connection))
    assert statements == []


def test_anything_but_a_connection_is_told_where_to_find_one(sqlite):
    with pytest.raises(InvalidArgument, match=r"not a sqlite3\.Cursor\. Give it"):
        Outbox(sqlite.connect().cursor())


@on_postgres
def test_a_user_who_cannot_create_the_table_is_told_so_and_can_use_it_later(postgres):
    role, connection = f"r{secrets.token_hex(4)}", postgres.connect()
    postgres.admin.execute(f"CREATE ROLE {role}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    connection.execute(f"SET ROLE {role}")
    with pytest.raises(ConfigurationError, match=r"create_table.*CREATE SCHEMA"):
        Outbox(connection).publish("order", 1)
    connection.execute("SELECT 'still usable'")
    connection.commit()

    with postgres.admin.transaction():
        Outbox(postgres.admin).create_table()
    postgres.admin.execute(f"GRANT SELECT, INSERT, UPDATE ON {postgres.table} TO {role}")
    postgres.admin.execute(f"GRANT SELECT ON {postgres.table}_info TO {role}")
    receipt = Outbox(connection).publish("order", 1, key="7")
    connection.commit()
    assert postgres.waiting() == [receipt.id]


@on_postgres
def test_psycopgs_pipeline_mode(postgres):
    connection = postgres.connect()
    with connection.pipeline():
        receipts = [Outbox(connection).publish("order", n) for n in range(2)]
    connection.commit()
    assert postgres.waiting() == [receipt.id for receipt in receipts]


@on_postgres
@pytest.mark.parametrize("replace", [True, False])
def test_serializable_writers_neither_wait_for_nor_fail_each_other(postgres, replace):
    connections = [postgres.connect() for _ in range(3)]
    for connection in connections:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        connection.execute("SET lock_timeout = '5s'")
        connection.execute("SELECT 'a snapshot from before the table'")
    with postgres.admin.transaction():
        Outbox(postgres.admin).create_table()

    for connection in connections * 2:
        Outbox(connection).publish("order", 1, key="7", replace=replace)
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE")  # Lets the work of their commits overlap.
    for connection in connections:
        connection.commit()
    assert len(postgres.waiting()) == 6
