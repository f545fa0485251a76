"""Django's database connections, around handlers."""

import asyncio
import secrets
import subprocess
import sys
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.support import ROOT, eventually

pytestmark = pytest.mark.targets("postgres")

TEST_CASE = """
import sys, unittest, django
from django.conf import settings
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}})
django.setup()
from django.db import connection
from django.test import TestCase
from mqdelay import Worker
from mqdelay.testing import VirtualClient

class Orders(TestCase):
    def test_a_handler_shares_the_transaction(self):
        connection.cursor().execute("CREATE TABLE orders (id INTEGER)")
        worker = Worker("a")
        worker.on("order")(lambda message: connection.cursor().execute("INSERT INTO orders VALUES (7)"))
        with VirtualClient(worker) as mq:
            mq.publish("order", 7)
            self.assertEqual([run.outcome for run in mq.advance("0s")], ["done"])
        self.assertEqual(connection.cursor().execute("SELECT id FROM orders").fetchall(), [(7,)])

unittest.main(argv=["test"])
"""


@pytest.mark.parametrize("max_age", ["0", "600"])
async def test_handlers_go_on_after_the_database_drops_their_connections(site, mq, server, max_age):
    parts, name = urlsplit(server.url), secrets.token_hex(4)
    login = {
        "PGHOST": parts.hostname,
        "PGPORT": str(parts.port),
        "PGUSER": "postgres",
        "PGPASSWORD": "postgres",
    }
    own_store = f"sqlite:///{site.folder}/messages.db"
    mq = await site.client(own_store)
    site.process(
        "run", "tests.apps.django_worker:worker", url=own_store, CONN_MAX_AGE=max_age, PGAPPNAME=name, **login
    )
    for done in (2, 4):
        await mq.publish("order", 1)
        await mq.publish("other", 1)
        await eventually(lambda done=done: len(site.journal("end")) == done)
        with psycopg.connect(server.url) as admin:
            dropped = admin.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = %s",
                [name],
            )
            assert dropped.fetchall()


async def test_a_test_case_keeps_its_transaction(tmp_path):
    command = [sys.executable, "-c", TEST_CASE, str(tmp_path / "shop.db")]
    done = await asyncio.to_thread(subprocess.run, command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "Ran 1 test" in done.stderr) == (0, True), done.stderr
