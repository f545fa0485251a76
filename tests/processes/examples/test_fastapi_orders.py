import secrets
import subprocess
import sys

import psycopg
import pytest

from tests.support import ROOT, eventually


def test_its_own_test_passes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    subprocess.run(command, cwd=ROOT / "examples" / "fastapi_orders", check=True)


@pytest.mark.targets("rabbitmq-4.3", "postgres")
async def test_the_daemon_expires_only_the_unpaid_order(example, target, server):
    database = "sqlite+aiosqlite:///orders.db"
    if target.name == "postgres":
        name = f"t{secrets.token_hex(4)}"
        with psycopg.connect(server.url, autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        database = f"{server.url.rpartition('/')[0]}/{name}".replace("://", "+asyncpg://")
    example.choose("fastapi_orders", PAY_WITHIN="1s", DATABASE_URL=database)
    example.start("uvicorn", "api:app", "--fd", str(example.fd))
    for path in ("/orders?item=tea", "/orders/1/pay", "/orders?item=cake"):
        (await example.web.post(path)).raise_for_status()
    example.start("mqdelay", "run", "expiry:worker")

    async def expired():
        return await example.get("/orders/2") == {"status": "expired"}

    await eventually(expired)
    assert await example.get("/orders/1") == {"status": "paid"}
