import os
import secrets
import sqlite3
from contextlib import ExitStack, closing

import psycopg
import pymysql
import pytest

from harness import MariaDB, Postgres
from harness.mariadb import login
from mqdelay import Client
from mqdelay.outbox import Outbox
from tests.servers.outbox.drivers import DRIVERS, LANE, App, database_of

SERVERS = [pytest.param(name, marks=LANE(name)) for name in ("postgres", "mariadb")]


class MySQLConnection(pymysql.Connection):
    def execute(self, statement, values=None):
        """As the other drivers' connections have."""
        cursor = self.cursor()
        cursor.execute(statement, values)
        return cursor


class Database(ExitStack):
    """An empty database with a table of the application's own, `orders`."""

    def __init__(self, url):
        super().__init__()
        self.url = url
        self.is_sqlite, self.is_mysql = url.startswith("sqlite"), url.startswith("mysql")
        self.schema = "mqdelay." if url.startswith("postgres") else ""
        self.table = f"{self.schema}mqdelay_outbox"
        self.admin = self.connect(autocommit=True)
        self.admin.execute("CREATE TABLE orders (id INTEGER)")

    def connect(self, autocommit=False, **options):
        if self.is_sqlite:
            path, level = self.url.removeprefix("sqlite:///"), None if autocommit else ""
            connection = sqlite3.connect(
                path, timeout=30, isolation_level=level, check_same_thread=False, **options
            )
        elif self.is_mysql:
            connection = MySQLConnection(**login(self.url), autocommit=autocommit, **options)
        else:
            connection = psycopg.connect(self.url, autocommit=autocommit, **options)
        return self.enter_context(closing(connection))

    def column(self, query):
        values = [value for (value,) in self.admin.execute(query).fetchall()]
        return [value.decode() if isinstance(value, bytes) else value for value in values]

    def waiting(self, column="id"):
        return self.column(f"SELECT {column} FROM {self.table} ORDER BY ordinal")

    def create_table(self, **options):
        connection = self.connect()
        Outbox(connection, **options).create_table()
        connection.commit()


@pytest.fixture
def sqlite(tmp_path):
    with Database(f"sqlite:///{tmp_path}/app.db") as database:
        yield database


@pytest.fixture
def postgres(shared_server):
    url, name = shared_server("postgres", Postgres).url, f"t{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    with Database(f"{url.rpartition('/')[0]}/{name}") as database:
        yield database


@pytest.fixture
def empty_mariadb(shared_server):
    """MQDELAY_TEST_MYSQL_URL runs the same tests on a server of your own, such as MySQL."""
    url = os.environ.get("MQDELAY_TEST_MYSQL_URL") or shared_server("mariadb", MariaDB).url
    name = f"t{secrets.token_hex(4)}"
    with MySQLConnection(**login(url)) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    with Database(f"{url.rpartition('/')[0]}/{name}") as database:
        yield database


@pytest.fixture
def mariadb(empty_mariadb):
    empty_mariadb.create_table()
    return empty_mariadb


@pytest.fixture(params=["sqlite", *SERVERS])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=DRIVERS)
def unconnected_app(request):
    return App(request.param, request.getfixturevalue(database_of(request.param)))


@pytest.fixture
async def app(unconnected_app):
    """An application on each driver in turn."""
    async with unconnected_app:
        await unconnected_app.connect()
        yield unconnected_app


@pytest.fixture
async def memory():
    async with Client(f"memory://?namespace=t{secrets.token_hex(4)}") as mq:
        yield mq
