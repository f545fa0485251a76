"""Our tables in a database that belongs to the application."""

import asyncio
import secrets
from urllib.parse import quote

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from mqdelay import ConfigurationError
from mqdelay.admin import Admin
from mqdelay.backends.sql.statements import Statement
from tests.servers.stores.test_sql import new_database
from tests.targets import with_options

on_postgres = pytest.mark.targets("postgres")


class Shop:
    """An empty database."""

    def __init__(self, server):
        self.url = new_database(server)
        self._engine = sqlalchemy.create_engine(
            self.url.replace("postgresql", "postgresql+psycopg"), poolclass=sqlalchemy.NullPool
        )

    def run(self, command):
        with self._engine.begin() as connection:
            connection.exec_driver_sql(command.replace("%", "%%"))

    def searching(self, path):
        return with_options(self.url, options=quote(f"-csearch_path={path}"))

    def new_user(self, name=None):
        """Returns the name and the URL of a user who may create tables in `public`, and no schema."""
        name = name or f"u{secrets.token_hex(4)}"
        self.run(f"CREATE USER {name} PASSWORD 'p'; GRANT CREATE ON SCHEMA public TO {name}")
        return name, self.url.replace("postgres:postgres@", f"{name}:p@")

    def schemas_with_tables(self):
        inspector = sqlalchemy.inspect(self._engine)
        names = set(inspector.get_schema_names()) - {"information_schema"}
        return sorted(name for name in names if inspector.get_table_names(name))

    def autogenerate(self):
        with self._engine.connect() as connection:
            return compare_metadata(MigrationContext.configure(connection), sqlalchemy.MetaData())


@pytest.fixture
def shop(server):
    return Shop(server)


@on_postgres
async def test_alembic_leaves_the_tables_alone(site, shop):
    shop.run("CREATE TABLE forgotten (id INTEGER)")
    await site.client(shop.url)
    assert [(change, table.name) for change, table in shop.autogenerate()] == [("remove_table", "forgotten")]


@on_postgres
async def test_the_search_path_decides_nothing(site, shop):
    shop.run("CREATE SCHEMA acme; CREATE SCHEMA globex")
    paths = ["acme,public", "globex", "nowhere", "public"]
    clients = await asyncio.gather(*(site.client(shop.searching(path)) for path in paths))
    for mq, path in zip(clients, paths, strict=True):
        await mq.publish("order", path)
    assert sorted(await (await site.record(url=shop.url)).wait_for(4)) == paths
    assert shop.schemas_with_tables() == ["mqdelay"]


@on_postgres
@pytest.mark.parametrize("way", ["administrator", "option"])
async def test_a_user_who_cannot_create_a_schema_is_told_two_ways(site, shop, way):
    user, url = shop.new_user()
    command = f"CREATE SCHEMA mqdelay AUTHORIZATION {user}"
    with pytest.raises(ConfigurationError, match=rf"{command}.*\?schema=public"):
        await site.client(url)
    if way == "administrator":
        shop.run(command)
    else:
        url = with_options(url, schema="public")
    await (await site.client(url)).publish("order", 1)
    assert await (await site.record(url=url)).wait_for(1) == [1]


@on_postgres
async def test_urls_that_disagree_about_the_schema_are_refused(site, shop):
    await site.client(with_options(shop.url, schema="queues"))
    for url in (shop.url, with_options(shop.url, schema="public")):
        with pytest.raises(ConfigurationError, match=r"give every URL \?schema=queues"):
            await site.client(url)
    assert shop.schemas_with_tables() == ["queues"]


@on_postgres
async def test_the_doctor_sees_our_schema_become_the_applications(site, shop):
    mq = await site.client(shop.searching("mqdelay,public"))
    [risk] = [finding for finding in await mq._session.backend.admin.diagnose() if finding.level != "ok"]
    assert "Alembic" in risk.text


@pytest.mark.targets("sqlite", "postgres")
@pytest.mark.parametrize("table", ["messages", "inboxes"])
async def test_a_table_that_was_dropped_is_created_again(site, mq, table, caplog):
    database = mq._session.backend._store._db
    await database.run([Statement(f"DROP TABLE {database.table(table)}")], "durable")
    await mq.publish("order", 1, delay="1h")
    assert (await Admin(mq).stats()).waiting == 1
    assert f"_{table}" in caplog.text
