"""What mqdelay assumes about its drivers beyond their public API.

pyproject.toml bounds each of these drivers but Django, where only a test's capture is at stake. Before
raising a bound, run this file on the new release.
"""

import asyncio
import inspect
import subprocess
import sys
import tomllib
import warnings
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import aiormq
import pika
import pytest
import redis.asyncio
from aiormq import spec
from aiormq.abc import ChannelFrame
from pamqp.header import ContentHeader
from pika.adapters.asyncio_connection import AsyncioConnection

from tests.support import ROOT

on_rabbitmq = pytest.mark.targets("rabbitmq-4.3")


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize("driver", ["pika", "aio-pika", "redis"])
def test_the_driver_has_an_upper_bound(driver):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = sum(project["optional-dependencies"].values(), project["dependencies"])
    assert {",<" in text for text in requirements if text.startswith(f"{driver}>=")} == {True}


def test_pika_has_the_private_methods_that_the_transport_calls_or_overrides():
    assert parameters(AsyncioConnection._create_channel) == ["channel_number", "on_open_callback"]
    assert parameters(AsyncioConnection._terminate_stream) == ["error"]
    assert parameters(pika.channel.Channel._on_deliver) == ["method_frame", "header_frame", "body"]
    assert parameters(pika.channel.Channel._publish_marshaled) == ["marshaled_frames"]
    assert parameters(pika.channel.Channel._send_method) == ["method", "content"]


@on_rabbitmq
async def test_a_thread_safe_pika_channel_leads_to_its_connection_and_its_inner_channel(site):
    with closing(pika.Connection(pika.URLParameters(site.url))) as connection:
        channel = connection.channel()
        assert channel._wrapper is connection
        assert isinstance(channel._channel, pika.channel.Channel)
        assert connection._connection.params.host and connection._connection.server_properties["version"]


@on_rabbitmq
async def test_a_blocking_pika_connection_notes_a_refusal_before_later_callbacks_run(site):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        connection = pika.BlockingConnection(pika.URLParameters(site.url))
    with connection:
        assert connection._impl.params.host and connection._impl.server_properties["version"]
        channel, noted = connection.channel(), []
        channel._impl.add_on_close_callback(
            lambda _, reason: noted.append(reason in connection._server_channel_closures)
        )
        with pytest.raises(pika.exceptions.ChannelClosedByBroker):
            channel.queue_declare("missing", passive=True)
    assert noted == [True]


def test_aiormq_checks_names_only_in_validate():
    class Unchecked(spec.Queue.Declare):
        def validate(self):
            pass

    assert b"a.*" in Unchecked(queue="a.*").marshal()


@on_rabbitmq
async def test_aiormq_writes_what_is_queued_and_forgets_a_channel_before_it_answers_its_close(site):
    async with await aiormq.connect(site.url) as connection:
        channel, seen = await connection.channel(), []
        put_nowait = connection.write_queue.put_nowait

        def publish(exchange):
            frames = [spec.Basic.Publish(exchange=exchange), ContentHeader()]
            payload = ChannelFrame.marshall(channel.number, frames).payload
            put_nowait(SimpleNamespace(payload=payload, should_close=False, should_drain=True, drain=list))

        channel.confirmations[1] = answer = asyncio.Future()
        publish("")
        assert isinstance(await answer, spec.Basic.Ack) and not channel.confirmations

        connection.write_queue.put_nowait = lambda frame: (
            seen.append(connection.channels.get(channel.number)) or put_nowait(frame)
        )
        publish("missing")
        with pytest.raises(aiormq.ChannelNotFoundEntity):
            await channel.closing
        assert seen == [None]


@on_rabbitmq
async def test_aiormq_hands_the_answer_to_a_get_to_its_getter(site):
    async with await aiormq.connect(site.url) as connection:
        channel = await connection.channel()
        queue = (await channel.queue_declare(exclusive=True)).queue
        channel.getter = channel.create_future()
        await channel.rpc(spec.Basic.Get(queue=queue))
        assert isinstance((await channel.getter)[0], spec.Basic.GetEmpty)


@pytest.mark.targets("redis")
async def test_a_redis_connection_shows_its_socket(site):
    connection = redis.asyncio.ConnectionPool.from_url(site.url.partition("?")[0]).make_connection()
    await connection.connect()
    try:
        assert connection._writer.get_extra_info("socket").getpeername()[1] == connection.port
        assert not connection._reader.at_eof()
    finally:
        await connection.disconnect()


_DJANGO_TEST_CASE = """
import unittest

import django
from django.conf import settings
from django.db import connection, transaction
from django.test import TestCase

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
django.setup()


class Blocks(TestCase):
    def test(self):
        with transaction.atomic():
            connection.on_commit(print)
            assert [block._from_testcase for block in connection.atomic_blocks] == [True, True, False]
            assert len(connection.savepoint_ids) == 2
            assert [entry[1] for entry in connection.run_on_commit] == [print]


unittest.main()
"""


def test_django_marks_a_test_cases_own_atomic_blocks_and_lists_its_commit_callbacks():
    """In a process of its own, since Django's settings can be made only once."""
    result = subprocess.run([sys.executable, "-c", _DJANGO_TEST_CASE], capture_output=True, text=True)
    assert result.returncode == 0 and "Ran 1 test" in result.stderr, result.stderr


@pytest.mark.targets("postgres")
async def test_asyncpg_remembers_where_and_as_whom_it_connected(server):
    import asyncpg

    url, connection = urlsplit(server.url), await asyncpg.connect(server.url)
    login, address = connection._params, connection._addr
    await connection.close()
    assert (login.user, login.password, login.database) == (url.username, url.password, url.path[1:])
    assert address[:2] == (url.hostname, url.port)
