"""Format 1 followed PostgreSQL's search path. Its tables move, and its processes are told to upgrade."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from harness import RabbitMQ
from mqdelay import ConfigurationError
from mqdelay.admin import Admin
from tests.servers.stores.test_postgres_schema import on_postgres, shop  # noqa: F401
from tests.support import declare
from tests.targets import with_options


@asynccontextmanager
async def old_client(release, url):
    """Gives a function that publishes under a key, and returns "stored" or the error."""
    command = [sys.executable, Path(__file__).with_name("old_sql_client.py"), url]
    where = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **where) as old:

        async def publish(body):
            print(body, file=old.stdin, flush=True)
            return (await asyncio.to_thread(old.stdout.readline)).strip()

        yield publish


async def publish_once(release, url, body):
    async with old_client(release, url) as publish:
        return await publish(body)


@on_postgres
async def test_tables_move_from_any_schema_with_their_grants(site, shop, release):  # noqa: F811
    odd = '"Acme:x?100%"'
    user, as_user = shop.new_user()
    shop.run(f"CREATE SCHEMA {odd}")
    async with old_client(release, shop.searching(f"{odd},public")) as publish:
        assert await publish("before") == "stored"
        shop.run(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {odd} TO {user}")
        await asyncio.gather(*(site.client(shop.url) for _ in range(4)))
        assert await publish("on the open connection") != "stored"
        assert "upgrade mqdelay" in await publish("on a new one")

    mq, seen = await site.client(as_user), await site.record(url=as_user)
    await mq.publish("order", "after")
    assert sorted(await seen.wait_for(2)) == ["after", "before"]
    assert shop.schemas_with_tables() == ["mqdelay"]
    assert shop.autogenerate() == []


@pytest.mark.targets("sqlite", "postgres")
async def test_an_old_process_is_refused_by_new_tables(site, mq, release):
    await mq.publish("order", "new", key="7", delay="1h")
    assert "upgrade mqdelay" in await publish_once(release, site.url, "7")
    assert [pending.body for pending in await Admin(mq).waiting()] == ["new"]


@on_postgres
async def test_tables_in_two_schemas_are_neither_merged_nor_passed_over(site, shop, release):  # noqa: F811
    shop.run("CREATE SCHEMA acme")
    for schema in ("acme", "public"):
        assert await publish_once(release, shop.searching(schema), schema) == "stored"
    with pytest.raises(ConfigurationError, match=r"several schemas: acme, public.*\?schema="):
        await site.client(shop.url)
    for schema in ("acme", "public"):
        seen = await site.record(url=with_options(shop.url, schema=schema))
        assert await seen.wait_for(1) == [schema]


@on_postgres
async def test_a_brokers_key_records_move(site, shop, release, shared_server):  # noqa: F811
    url = with_options(shared_server("rabbitmq-4.3", RabbitMQ).new_vhost(), keys=quote(shop.url))
    async with old_client(release, url) as publish:
        for key in ("kept", "cancelled"):
            assert await publish(key) == "stored"
        mq = await site.client(url)
        await mq.cancel("order", key="cancelled")
        assert await publish("on the open connection") != "stored"
        assert "upgrade mqdelay" in await publish("on a new one")
    await declare(mq)
    seen = await site.record(url=url)
    await seen.wait_for(1)
    assert await seen.up_to_now(mq) == ["kept"]
    assert shop.schemas_with_tables() == ["mqdelay"]
