"""Django's own tests of the outbox: `python django_cases.py DATABASE_URL`."""

import sys
import unittest
from contextlib import suppress
from urllib.parse import urlsplit

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, connections, transaction
from django.test import TestCase, TransactionTestCase

from mqdelay import InvalidArgument, Worker
from mqdelay.outbox import Outbox
from mqdelay.testing import VirtualClient

url = urlsplit(sys.argv.pop())
login = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
database = {"ENGINE": "django.db.backends.postgresql", **login}
if url.scheme == "sqlite":
    database = {"ENGINE": "django.db.backends.sqlite3"}
elif url.scheme == "mysql":
    database = {"ENGINE": "django.db.backends.mysql", **login}
settings.configure(DATABASES={"default": {"NAME": url.path[1:], **database}})
django.setup()

outbox, worker = Outbox(connection), Worker("a")
worker.on("order")(lambda message: None)


def write():
    with suppress(ZeroDivisionError), transaction.atomic():
        outbox.publish("order", "rolled back", id="rolled back")
        raise ZeroDivisionError
    with transaction.atomic():
        Outbox(connections["default"]).publish("order", "100% committed", delay="1h", id="committed", key=1)
        with transaction.atomic():
            outbox.cancel("order", key=1)
            transaction.set_rollback(True)


class Captured:
    def test_only_what_is_committed_arrives(self):
        with VirtualClient(worker, capture=True) as mq:
            with transaction.atomic():
                outbox.publish("order", "not committed yet")
                assert mq.advance("0s") == []
                transaction.set_rollback(True)
            write()
            assert [run.body for run in mq.advance("1h")] == ["100% committed"]

    async def test_in_an_async_test(self):
        async with VirtualClient(worker, capture=True) as mq:
            await sync_to_async(write)()
            assert [run.body for run in await mq.advance("1h")] == ["100% committed"]


class NeverCommitting(Captured, TestCase):
    def test_running_the_commit_callbacks_sends_nothing_twice(self):
        with VirtualClient(worker, capture=True) as mq:
            with self.captureOnCommitCallbacks(execute=True):
                outbox.publish("order", 1)
                assert len(mq.advance("0s")) == 1
            assert mq.advance("0s") == []


class Committing(Captured, TransactionTestCase):
    def _fixture_teardown(self):
        """There are no models, and the caller looks at the outbox's rows."""

    def test_rows_follow_the_transaction(self):
        write()

    def test_it_needs_atomic(self):
        with self.assertRaisesRegex(InvalidArgument, r"transaction\.atomic"):
            outbox.publish("order", 1)


unittest.main()
