"""`sqlite:///relative.db` and `sqlite:////absolute.db`: one file, shared by the processes of a machine."""

import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mqdelay._contract.address import Address
from mqdelay._contract.admin import Finding
from mqdelay._contract.backend import Backend, Settings
from mqdelay._contract.ledger import Ledger
from mqdelay._model.errors import ConfigurationError
from mqdelay._runtime.reconnecting import reconnecting
from mqdelay.backends.leases.backend import StoreBackend
from mqdelay.backends.leases.controls import CHANGED, StoreControls
from mqdelay.backends.leases.store import Notify
from mqdelay.backends.ledger.stores import StoreLedger
from mqdelay.backends.sql import statements
from mqdelay.backends.sql.controls import SqlControls
from mqdelay.backends.sql.database import Database, Statement
from mqdelay.backends.sql.key_records import SqlKeyRecords
from mqdelay.backends.sql.sqlite_connection import Connection
from mqdelay.backends.sql.store import SqlStore
from mqdelay.backends.sql.tables import NAMES, Found, prepare

_OLDEST_VERSION = (3, 35)


def open_backend(address: Address, settings: Settings) -> Backend:
    db = SQLite(address, settings)
    return StoreBackend(SqlStore(db), SqlControls(db), address, settings, durable=True)


def open_controls(address: Address, settings: Settings) -> StoreControls:
    return StoreControls(SqlControls(SQLite(address, settings)), settings.timeout)


def open_ledger(address: Address, settings: Settings) -> Ledger:
    records = SqlKeyRecords(SQLite(address, settings))
    return StoreLedger(reconnecting(records, settings.timeout), settings)


class SQLite(Database):
    """There is one writer at a time, so nothing needs a lock of its own."""

    keep_idle = True
    serial_type = "INTEGER PRIMARY KEY AUTOINCREMENT"
    bytes_type = "BLOB"
    skip_locked = ""
    join_texts = "group_concat"

    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__(address, settings)
        name = address.path[1:]
        if not address.base_url.startswith("sqlite:///") or not name:
            raise ConfigurationError("name a file, as in sqlite:///relative.db or sqlite:////absolute.db")
        if name == ":memory:":
            raise ConfigurationError("sqlite:// needs a file: for messages in memory, use memory://")
        if sqlite3.sqlite_version_info < _OLDEST_VERSION:
            raise ConfigurationError(f"sqlite:// needs SQLite 3.35, and Python has {sqlite3.sqlite_version}")
        self.path = Path(os.path.expanduser(name)).absolute()

    async def open(self) -> Connection:
        return Connection(self.path, self.timeout)

    def table(self, name: str) -> str:
        return f'"{self.namespace}_{name}"'

    async def prepare(self, connection: statements.Connection) -> None:
        [rows] = await connection.run([Statement("SELECT lower(name) FROM sqlite_master")], "read")
        present = {name for name in NAMES if (f"{self.namespace}_{name}".lower(),) in rows}
        await prepare(self, connection, Found(present, self.schema, []))

    def check_exists(self) -> None:
        if not self.path.exists():
            raise ConfigurationError(
                f"there is no file {self.path} yet: check the URL's path, or write to it first"
            )

    def lock(self, names: Iterable[str], *, shared: bool = False) -> list[Statement]:
        return []

    def announce(self, soonest: Mapping[str, int]) -> list[Statement]:
        return []

    def among(self, query: str) -> str:
        return f"IN ({query})"

    def one_of(self, numbers: str) -> str:
        return f"IN ({numbers})"

    def move(self, condition: str, insert: str) -> list[str]:
        return [
            f"WITH moved AS (SELECT * FROM {self.messages} WHERE {condition}) {insert}",
            f"DELETE FROM {self.messages} WHERE {condition}",
        ]

    async def listen(self, notify: Notify) -> None:
        """SQLite sends no notices, but it can say cheaply whether anyone has written to the file."""
        self._readers.grow_to(2)  # A worker's key checks must not wait for a count.
        soonest = Statement(f"""
            SELECT topic, min(wait_ms) FROM (
                SELECT topic, (SELECT min(wake_ms) - @now FROM {self.messages} AS m
                    WHERE m.topic = i.topic AND m.group_name = i.group_name AND dead = 0) AS wait_ms
                FROM (SELECT topic, group_name FROM {self.inboxes}
                    UNION SELECT topic, '' FROM {self.inboxes}) AS i
            ) WHERE wait_ms IS NOT NULL GROUP BY topic""")
        pauses = Statement(f"SELECT * FROM {self.table('controls')} WHERE kind != 'lead'")
        connection = await self.open()
        try:
            await connection.wait_for_change()
            [known] = await connection.run([pauses], "read")
            notify(None, 0)
            while True:
                await connection.wait_for_change()
                waits, paused = await connection.run([soonest, pauses], "read")
                if paused != known:
                    notify(CHANGED, 0)
                known = paused
                for topic, wait_ms in waits:
                    notify(topic, wait_ms)
        finally:
            await connection.close()

    async def diagnose(self) -> Sequence[Finding]:
        [(journal,)] = await self.read("PRAGMA journal_mode")
        findings = [Finding("ok", f"SQLite {sqlite3.sqlite_version}, in {self.path}")]
        if journal != "wal":
            text = "The file has no write-ahead log, so readers and writers wait for each other"
            findings.append(Finding("warning", text, "Move it to a local disk"))
        return findings
