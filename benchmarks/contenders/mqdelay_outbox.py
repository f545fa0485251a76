"""An outbox on a bare driver. Its relay sends to a worker on `memory://`, so no broker sets the pace."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import psycopg
import pymysql

from benchmarks.contenders import URL, journal
from benchmarks.contenders.mqdelay import TOPIC, worker
from benchmarks.rig.journal import now_ms
from mqdelay import Client, Outgoing
from mqdelay.outbox import Outbox, Relay

PADDING = "x" * 176
OPTIONS = {
    "plain": lambda n: {},
    "keyed": lambda n: {"key": n},
    "one-key": lambda n: {"key": "one", "replace": False},
}


def payload(n):
    journal.due_ms[n] = now_ms()
    return {"n": n, "padding": PADDING}


class Application:
    def __init__(self, connection, client):
        self._connection, self._client = connection, client

    async def transactions(self, span, publishes):
        """Each stores an order of the application's own."""
        for n in range(*span):
            self._connection.cursor().execute(f"INSERT INTO orders VALUES ({n})")
            if publishes:
                Outbox(self._connection).publish(TOPIC, payload(n))
            self._connection.commit()

    async def backlog(self, span, kind):
        Outbox(self._connection).publish_many(
            Outgoing(TOPIC, payload(n), **OPTIONS[kind](n)) for n in range(*span)
        )
        self._connection.commit()

    async def relay(self, span):
        async with Relay(URL).running(self._client):
            for n in range(*span):
                while not journal.runs[n]:
                    await asyncio.sleep(0.005)


def connect():
    if URL.startswith("mysql:"):
        url = urlsplit(URL)
        login = {"user": url.username, "password": url.password, "database": url.path[1:]}
        return pymysql.connect(host=url.hostname, port=url.port, **login)
    if not URL.startswith("sqlite:"):
        return psycopg.connect(URL)
    connection = sqlite3.connect(URL.removeprefix("sqlite:///"))
    connection.execute("PRAGMA journal_mode = WAL")  # As the relay would.
    return connection


@asynccontextmanager
async def sender():
    with closing(connect()) as connection:
        connection.cursor().execute("CREATE TABLE orders (id INTEGER PRIMARY KEY)")
        Outbox(connection).create_table()
        connection.commit()
        async with Client("memory://") as client, worker.running(client):
            yield Application(connection, client)
