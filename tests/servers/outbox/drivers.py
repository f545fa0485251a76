"""Each library's way to run a transaction, behind one async interface."""

import inspect
import secrets
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import asyncpg
import MySQLdb.cursors
import psycopg
import psycopg2.extras
import pytest
from sqlalchemy import create_engine, make_url, orm, text
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio

from harness.mariadb import login
from mqdelay.outbox import AsyncOutbox, Outbox

ON_SQLITE = ["sqlite3", "pysqlite Session", "pysqlite Connection", "pysqlite scoped"]
ON_SQLITE += ["aiosqlite Session", "aiosqlite Connection"]
ON_POSTGRES = ["psycopg", "psycopg2", "async psycopg", "asyncpg", "psycopg Session", "psycopg2 Connection"]
ON_POSTGRES += ["asyncpg Session", "asyncpg Connection", "psycopg_async scoped"]
ON_MARIADB = ["pymysql", "mysqlclient", "pymysql Session", "mysqldb Connection", "aiomysql Session"]
LANE = pytest.mark.xdist_group
DRIVERS = [
    *ON_SQLITE,
    *(pytest.param(name, marks=LANE("postgres")) for name in ON_POSTGRES),
    *(pytest.param(name, marks=LANE("mariadb")) for name in ON_MARIADB),
]


def database_of(driver):
    return "sqlite" if driver in ON_SQLITE else "postgres" if driver in ON_POSTGRES else "mariadb"


class RollBack(Exception):
    pass


async def done(result):
    return await result if inspect.isawaitable(result) else result


class App(AsyncExitStack):
    """An application's connection. Django's is tested in a process of its own, by test_django.py."""

    def __init__(self, name, database):
        super().__init__()
        self.name, self.database = name, database
        self.is_async = "async" in name or "aio" in name
        self.is_sqlalchemy = name.endswith(("Session", "Connection", "scoped"))

    async def connect(self, autocommit=False):
        url = self.database.url
        if self.is_sqlalchemy:
            self.connection = await self._connect_sqlalchemy(autocommit)
        elif self.name == "asyncpg":
            pool = await self.enter_async_context(asyncpg.create_pool(url, min_size=1))
            self.connection = await self.enter_async_context(pool.acquire())
        elif self.name == "async psycopg":
            self.connection = await psycopg.AsyncConnection.connect(
                url, autocommit=autocommit, row_factory=psycopg.rows.dict_row
            )
            self.push_async_callback(self.connection.close)
        elif self.name == "psycopg2":
            connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
            self.connection, connection.autocommit = self.enter_context(closing(connection)), autocommit
        elif self.name == "mysqlclient":
            options = {
                "autocommit": autocommit,
                "cursorclass": MySQLdb.cursors.DictCursor,
                "charset": "latin1",
            }
            self.connection = self.enter_context(closing(MySQLdb.connect(**login(url), **options)))
        else:
            self.connection = self.database.connect(autocommit)
        self.outbox = (AsyncOutbox if self.is_async else Outbox)(self.connection)

    async def _connect_sqlalchemy(self, autocommit):
        driver, kind = self.name.split()
        url = make_url(self.database.url)
        create = sqlalchemy_asyncio.create_async_engine if self.is_async else create_engine
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = create(url.set(drivername=f"{url.drivername}+{driver}"), **options)
        self.push_async_callback(lambda: done(engine.dispose()))
        sessions = (sqlalchemy_asyncio.async_sessionmaker if self.is_async else orm.sessionmaker)(engine)
        scoped = sqlalchemy_asyncio.async_scoped_session if self.is_async else orm.scoped_session
        make = {"Session": sessions, "Connection": engine.connect, "scoped": lambda: scoped(sessions, int)}
        connection = await done(make[kind]())
        self.push_async_callback(lambda: done(connection.close()))
        return connection

    async def execute(self, statement):
        connection = self.connection.cursor() if self.name in ("psycopg2", "mysqlclient") else self.connection
        await done(connection.execute(text(statement) if self.is_sqlalchemy else statement))

    async def publish(self, *arguments, **options):
        return await done(self.outbox.publish(*arguments, **options))

    @asynccontextmanager
    async def transaction(self):
        """Commits, unless the block raises RollBack."""
        ends = self.connection
        if self.name == "asyncpg":
            await (ends := self.connection.transaction()).start()
        with suppress(RollBack):
            try:
                yield
            except BaseException:
                await done(ends.rollback())
                raise
            await done(ends.commit())

    @asynccontextmanager
    async def savepoint(self):
        nested = await done(self.connection.begin_nested()) if self.is_sqlalchemy else None
        name = f"s{secrets.token_hex(4)}"  # In MySQL, a second one of the same name replaces the first.
        if not nested:
            await self.execute(f"SAVEPOINT {name}")
        try:
            yield
        except RollBack:
            await done(nested.rollback() if nested else self.execute(f"ROLLBACK TO {name}"))
        else:
            await done(nested.commit() if nested else self.execute(f"RELEASE SAVEPOINT {name}"))
