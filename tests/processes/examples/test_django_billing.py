import asyncio
import os
import secrets
import subprocess
import sys
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support import ROOT, declare, eventually


def test_its_own_tests_pass():
    settings = {"DJANGO_SETTINGS_MODULE": "billing.settings", "MQDELAY_URL": "memory://", "PGDATABASE": ""}
    folder = ROOT / "examples" / "django_billing"
    subprocess.run(
        [sys.executable, "-m", "django", "test"], cwd=folder, env=os.environ | settings, check=True
    )


def use_postgres(example, server):
    parts, name = urlsplit(server.url), f"t{secrets.token_hex(4)}"
    with psycopg.connect(server.url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    example.environment |= {
        "PGHOST": parts.hostname,
        "PGPORT": str(parts.port),
        "PGUSER": parts.username,
        "PGPASSWORD": parts.password,
        "PGDATABASE": name,
    }
    return "postgresql://"


@pytest.mark.targets("rabbitmq-4.3", "postgres")
async def test_reminders_follow_the_commits_of_a_forking_server(example, site, target, server):
    example.choose(
        "django_billing", DJANGO_SETTINGS_MODULE="billing.settings", REMIND_AFTER="300ms", PGDATABASE=""
    )
    database = use_postgres(example, server) if target.name == "postgres" else "sqlite:///billing.db"
    assert await asyncio.to_thread(example.start("django", "migrate", "--run-syncdb").wait) == 0
    example.start("gunicorn", "--preload", "--workers", "2", "--bind", f"fd://{example.fd}", "billing.wsgi")

    async def issue(cents):
        return await example.web.post("/invoices", data={"customer": "ada@example.com", "cents": cents})

    paid, *unpaid = [response.json()["id"] for response in await asyncio.gather(*map(issue, [100] * 6))]
    assert (await issue(1_000_000)).status_code == 402
    (await example.web.post(f"/invoices/{paid}/pay")).raise_for_status()

    seen = await site.record("audit", ["invoice.overdue"])
    example.start("mqdelay", "relay", "--from", database)
    assert sorted(await seen.wait_for(5)) == sorted(unpaid)
    assert sorted(await seen.up_to_now(await site.client(), topic="invoice.overdue")) == sorted(unpaid)

    await declare(await site.client(), "billing", "invoice.overdue")
    example.start("mqdelay", "run", "billing.reminders:worker")
    responses = await asyncio.gather(*(example.web.post(f"/invoices/{pk}/remind") for pk in unpaid))
    assert {response.status_code for response in responses} == {202}

    async def reminded():
        return all([(await example.get(f"/invoices/{pk}"))["reminded_at"] for pk in unpaid])

    await eventually(reminded)
