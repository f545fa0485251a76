"""anyio cancels a task again at each of its waits. The fixtures fail a test that leaks."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from mqdelay.monitoring import serving
from mqdelay.outbox import Outbox, Relay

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
