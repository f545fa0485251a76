"""anyio cancels a task again at each of its waits. The fixtures fail a test that leaks."""

import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from mqdelay import Client
from mqdelay.monitoring import serving
from mqdelay.outbox import Outbox, Relay
from tests.support import Recorder, eventually

pytestmark = pytest.mark.targets("memory")


async def test_the_server_stops(mq):
    with anyio.CancelScope() as scope:
        async with serving(0):
            scope.cancel()
    assert scope.cancelled_caught


async def test_a_relay_stops(mq, tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
        Outbox(db).publish("order", 1)
    with anyio.CancelScope() as scope:
        async with Relay(f"sqlite:///{tmp_path}/app.db").running(mq):
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught


async def test_a_client_closes(tmp_path):
    before = set(threading.enumerate())
    with anyio.CancelScope() as scope:
        async with Client(f"sqlite:///{tmp_path}/mq.db") as mq, Recorder().worker.running(mq):
            scope.cancel()
    await eventually(lambda: set(threading.enumerate()) <= before, 20)
