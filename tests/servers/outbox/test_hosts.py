"""The database is the application's: its migrations, schemas and sessions must not lose a message."""

import io
import re
from datetime import timedelta

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Session
from sqlalchemy.pool import NullPool

from mqdelay import Client, ConfigurationError, InvalidArgument
from mqdelay.outbox import AsyncOutbox, Outbox, Relay
from tests.servers.outbox.conftest import Database
from tests.servers.outbox.drivers import LANE
from tests.support import ROOT, eventually

GUIDE = (ROOT / "docs/how-to/outbox.md").read_text()
DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}


class Base(DeclarativeBase):
    pass


class Order(Base):
    __table__ = Table("orders", Base.metadata, Column("id", Integer, primary_key=True))


def engine_for(database):
    url = make_url(database.url)
    return create_engine(url.set(drivername=DRIVERS[url.drivername]), poolclass=NullPool)


def publish(database, **options):
    connection = database.connect()
    receipt = Outbox(connection).publish("order", 1, delay="1h", **options)
    connection.commit()
    return receipt


async def test_autogenerate_leaves_the_tables_alone(database):
    publish(database)
    if not database.is_mysql:
        async with Client(database.url) as backend:
            await backend.publish("order", 1, delay="1h")

    def dropped(**options):
        with engine_for(database).connect() as connection:
            changes = compare_metadata(MigrationContext.configure(connection, opts=options), MetaData())
        return {change[1].name for change in changes}

    documented = eval(re.search("^ *include_name=(.*),$", GUIDE, re.MULTILINE)[1])
    assert dropped(include_name=documented, include_schemas=bool(database.schema)) == {"orders"}
    assert (dropped() == {"orders"}) == bool(database.schema)


async def test_the_printed_migration_makes_a_table_that_works(database, memory):
    database.admin.execute(f"DROP TABLE IF EXISTS {database.table}")
    options = {"as_sql": True, "output_buffer": (script := io.StringIO())}
    op = Operations(MigrationContext.configure(dialect=engine_for(database).dialect, opts=options))
    Outbox(op.get_bind()).create_table()
    with pytest.raises(InvalidArgument, match="only call create_table"):
        Outbox(op.get_bind()).publish("order", 1)

    for statement in script.getvalue().split(";\n\n")[:-1] * 2:
        database.admin.execute(statement)
    assert database.waiting() == []
    assert [publish(database, key=7).id] == database.waiting()


@pytest.mark.parametrize("suffix", ["", "_info"])
@pytest.mark.parametrize("by", ["create_table", "relay"])
async def test_a_dropped_table_is_made_again(database, memory, suffix, by):
    publish(database)
    database.admin.execute(f"DROP TABLE {database.table}{suffix}")
    if by == "create_table":
        database.create_table()
    else:
        async with Relay(database.url).running(memory):
            pass
    database.admin.execute(f"SELECT 1 FROM {database.table}{suffix}").fetchall()
    assert publish(database).id in database.waiting()


@LANE("mariadb")
def test_on_mysql_a_write_never_creates_the_table_and_nothing_commits(empty_mariadb):
    connection = empty_mariadb.connect()
    connection.execute("INSERT INTO orders VALUES (1)")
    with pytest.raises(ConfigurationError, match=r"create_table\(\) in a migration"):
        Outbox(connection).publish("order", 1)
    connection.rollback()

    empty_mariadb.create_table()
    connection.execute("INSERT INTO orders VALUES (2)")
    Outbox(connection).create_table()
    connection.rollback()
    assert empty_mariadb.column("SELECT id FROM orders") == []


@LANE("postgres")
async def test_tenants_and_the_relay_meet_whatever_their_search_paths(postgres, memory):
    url = make_url(postgres.url).set(drivername="postgresql+asyncpg")
    for tenant in ("acme", "globex"):
        postgres.admin.execute(f"CREATE SCHEMA {tenant}")
        settings = {"server_settings": {"search_path": f"{tenant},public"}}
        engine = create_async_engine(url, connect_args=settings, poolclass=NullPool)
        async with AsyncSession(engine) as session, session.begin():
            receipt = await AsyncOutbox(session).publish("order", 1, delay="1h", key=tenant)
            await AsyncOutbox(session).reschedule("order", key=tenant, delay="2h")
    async with Relay(f"{postgres.url}?options=-csearch_path%3Dnowhere").running(memory):
        await eventually(lambda: not postgres.waiting())
    assert await memory.get("order", key="acme")
    assert (await memory.get("order", key="globex")).due_at >= receipt.due_at + timedelta(hours=1)


@pytest.fixture
def shop(tmp_path):
    with Database(f"sqlite:///{tmp_path}/shop.db") as database:
        yield database


@pytest.mark.parametrize("beside", [Order, Order(id=2), Order.__table__], ids=["model", "object", "table"])
@pytest.mark.parametrize("routed", [False, True])
def test_a_session_with_two_databases_must_say_which(sqlite, shop, beside, routed):
    main, shops = engine_for(sqlite), engine_for(shop)

    class Routing(Session):
        def get_bind(self, mapper=None, clause=None, **_):
            return main if mapper is None and clause is None else shops

    with Routing() if routed else Session(bind=main, binds={Base: shops, Order.__table__: shops}) as session:
        session.add(Order(id=1))
        with pytest.raises(InvalidArgument, match="beside=Order"):
            Outbox(session).publish("order", 1)
        receipt = Outbox(session, beside=beside).publish("order", 1)
        session.commit()
    assert (shop.column("SELECT id FROM orders"), shop.waiting()) == ([1], [receipt.id])
    assert sqlite.column("SELECT name FROM sqlite_master") == ["orders"]


async def test_a_session_whose_binds_are_one_database_needs_no_choice(shop):
    engine = create_async_engine(shop.url.replace("sqlite", "sqlite+aiosqlite", 1), poolclass=NullPool)
    async with AsyncSession(binds={Base: engine}) as session:
        receipt = await AsyncOutbox(session).publish("order", 1)
        await AsyncOutbox(session, beside=Order).cancel("order", key=1)
        await session.commit()
    assert shop.waiting() == [receipt.id, None]


def test_beside_is_checked(sqlite):
    with pytest.raises(InvalidArgument, match="leave it out"):
        Outbox(sqlite.connect(), beside=Order)
    with Session(engine_for(sqlite)) as session, pytest.raises(InvalidArgument, match="takes a model"):
        Outbox(session, beside="orders").publish("order", 1)
