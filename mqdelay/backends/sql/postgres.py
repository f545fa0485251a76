"""`postgresql://`: workers claim with SKIP LOCKED, and are woken by NOTIFY."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal
from urllib.parse import unquote

import psycopg
from psycopg import pq

from mqdelay._contract.address import Address
from mqdelay._contract.admin import Finding
from mqdelay._contract.backend import Backend, Settings
from mqdelay._contract.ledger import Ledger
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.reconnecting import reconnecting
from mqdelay.backends.leases.backend import StoreBackend
from mqdelay.backends.leases.controls import StoreControls
from mqdelay.backends.leases.store import NOTICE_MS, Notify
from mqdelay.backends.ledger.stores import StoreLedger
from mqdelay.backends.sql import statements, tables
from mqdelay.backends.sql.controls import SqlControls
from mqdelay.backends.sql.database import Database, Statement
from mqdelay.backends.sql.key_records import SqlKeyRecords
from mqdelay.backends.sql.postgres_connection import Connection, connect
from mqdelay.backends.sql.postgres_schema import Schema
from mqdelay.backends.sql.store import SqlStore

_SAMPLE_PAGES = 350
_RISKS: dict[str, tuple[Literal["warning", "fault"], str]] = {
    "fsync": ("fault", "a crash of the machine can lose or corrupt messages"),
    "full_page_writes": ("warning", "a crash of the machine can corrupt messages"),
    "synchronous_commit": ("warning", "a crash loses the messages that were confirmed last"),
    "autovacuum": ("warning", "handled messages are never cleared away, and claims slow down"),
}


def open_backend(address: Address, settings: Settings) -> Backend:
    db = Postgres(address, settings)
    return StoreBackend(SqlStore(db), SqlControls(db), address, settings, durable=True)


def open_controls(address: Address, settings: Settings) -> StoreControls:
    return StoreControls(SqlControls(Postgres(address, settings, is_ledger=True)), settings.timeout)


def open_ledger(address: Address, settings: Settings) -> Ledger:
    records = SqlKeyRecords(Postgres(address, settings, is_ledger=True))
    return StoreLedger(reconnecting(records, settings.timeout), settings)


class Postgres(Database):
    serial_type = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    bytes_type = "BYTEA"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    join_texts = "string_agg"
    ms_since_now = "date_part('epoch', clock_timestamp() - now()) * 1000"
    by_bytes, byte_order, byte_index = "~{}~", "USING ~<~", "text_pattern_ops"
    # By default, the more messages wait, the more handled ones pile up before a vacuum.
    table_options = "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000)"

    def __init__(self, address: Address, settings: Settings, *, is_ledger: bool = False) -> None:
        self._is_ledger = is_ledger
        self._home = Schema(address, settings.namespace)
        super().__init__(address, settings)
        self._conninfo = _take_conninfo(address, settings.timeout)
        self._channel = f"{self.namespace}_wake"

    async def open(self) -> Connection:
        # ?password=, if there is one, is in the conninfo already, and None leaves it there.
        password = await self.address.current_password() or None
        conninfo = psycopg.conninfo.make_conninfo(self._conninfo, password=password)
        return await connect(conninfo, self.address, self.timeout)

    def table(self, name: str) -> str:
        return self._home.table(name)

    async def prepare(self, connection: statements.Connection) -> None:
        await tables.prepare(self, connection, await self._home.find_tables(connection))

    def advice_on_rights(self) -> str:
        advice = ""
        if self._is_ledger:
            advice += (
                ". Give it the broker's URL, with that user in ?keys=. Then let this user "
                f"select, insert, update and delete in {self.keys} and {self.prefixes}"
            )
        if not self._home.is_chosen:
            advice += (
                ". If this user may create tables but not a schema, have an administrator run "
                f"`CREATE SCHEMA {self._home.name} AUTHORIZATION {self.address.user or 'the_user'}`, "
                "or add ?schema=public to the URL"
            )
        return advice

    def lock(self, names: Iterable[str], *, shared: bool = False) -> list[Statement]:
        digests = (hashlib.sha256(f"{self.namespace} {name}".encode()).digest() for name in set(names))
        numbers = sorted(int.from_bytes(digest[:7]) for digest in digests)
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        return [Statement(f"SELECT {function}({number})") for number in numbers]

    def announce(self, soonest: Mapping[str, int]) -> list[Statement]:
        return [
            Statement("SELECT pg_notify(?, ?)", (self._channel, f"{topic} {wait_ms}"))
            for topic, wait_ms in soonest.items()
            if wait_ms < NOTICE_MS
        ]

    def among(self, query: str) -> str:
        return f"= ANY(ARRAY({query}))"

    def one_of(self, numbers: str) -> str:
        # One constant is parsed much faster than a list of them.
        return f"= ANY(CAST('{{{numbers}}}' AS BIGINT[]))"

    def move(self, condition: str, insert: str) -> list[str]:
        return [f"WITH moved AS (DELETE FROM {self.messages} WHERE {condition} RETURNING *) {insert}"]

    async def sample(self) -> tuple[str, float] | None:
        size = "pg_relation_size(quote_ident(:schema) || '.' || quote_ident(:name))"
        [(pages,)] = await self.read(
            f"SELECT {size} / CAST(current_setting('block_size') AS INTEGER)",
            schema=self._home.name,
            name=f"{self.namespace}_messages",
        )
        if pages <= 2 * _SAMPLE_PAGES:
            return None
        share = _SAMPLE_PAGES / pages
        # The same pages each time, or the numbers would jump about while nothing changes.
        return f"TABLESAMPLE SYSTEM ({100 * share:.9f}) REPEATABLE (0)", share

    async def listen(self, notify: Notify) -> None:
        # Only a client with workers listens. Their claims run side by side, and must not wait for a count.
        self._readers.grow_to(2)
        self._writers.grow_to(3)
        async with deadline(self.timeout, self.address):
            connection = await self.open()
        try:
            await connection.listen(self._channel, notify)
        finally:
            await connection.close()

    async def diagnose(self) -> Sequence[Finding]:
        names = ("server_version", *_RISKS)
        [(version, *values)] = await self.read(
            "SELECT " + ", ".join(f"current_setting('{name}')" for name in names)
        )
        findings = [Finding("ok", f"PostgreSQL {version}")]
        for (name, (level, harm)), value in zip(_RISKS.items(), values, strict=True):
            if value == "off":
                fix = f"Set {name} = on in postgresql.conf, and wherever it is overridden"
                findings.append(Finding(level, f"{name} is off: {harm}", fix))
        if not self._home.is_chosen and await self.read(
            "SELECT 1 WHERE :name = ANY(current_schemas(false))", name=self._home.name
        ):
            text = f"The schema {self._home.name} is on the search path, so Alembic would drop its tables"
            fix = "If migrations run as this user: ALTER ROLE CURRENT_USER SET search_path = public"
            findings.append(Finding("warning", text, fix))
        return findings


def _take_conninfo(address: Address, timeout: float) -> str:
    hosts = address.hosts
    options = {
        "host": ",".join(unquote(host or "") for host, _ in hosts),
        "port": ",".join(str(port or "") for _, port in hosts),
        "user": address.user,
        "dbname": address.path[1:],
        "fallback_application_name": "mqdelay",
        "keepalives_idle": "60",
    }
    if len(hosts) > 1:
        options["target_session_attrs"] = "read-write"
        options["connect_timeout"] = str(max(2, int(timeout / len(hosts))))
    options |= address.take_any([option.keyword.decode() for option in pq.Conninfo.get_defaults()])
    options["client_encoding"] = "utf8"
    return psycopg.conninfo.make_conninfo(**{name: value for name, value in options.items() if value})
