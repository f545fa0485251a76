"""`postgresql://`: workers claim with SKIP LOCKED, and are woken by NOTIFY."""

import asyncio
import hashlib
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Literal
from urllib.parse import unquote

import psycopg
from psycopg import errors, pq

from mqdelay._errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay.backends.address import Address
from mqdelay.backends.admin import Finding
from mqdelay.backends.leases.backend import StoreBackend
from mqdelay.backends.leases.ledger import StoreLedger
from mqdelay.backends.leases.pool import deadline, discard_unsent_on_close
from mqdelay.backends.leases.store import LONGEST_SLEEP_MS, NOTICE_MS, Declined, Notify, pass_on
from mqdelay.backends.ledger import Ledger
from mqdelay.backends.seam import Backend, Settings
from mqdelay.backends.sql.database import Database, MissingTable, Mode, Rows, Statement
from mqdelay.backends.sql.key_records import SqlKeyRecords
from mqdelay.backends.sql.store import SqlStore

_NOW = "CAST(floor(extract(epoch FROM now()) * 1000) AS BIGINT)"
_NAMED_VALUE = re.compile(r":(\w+)")
# libpq gives no code for a failure to connect, only words.
_WRONG_SETUP = re.compile(
    r"authentication failed|no password supplied|does not exist|pg_hba\.conf|permission denied"
    r"|not permitted to log in|certificate|private key|does not support SSL|invalid .*value"
)
# A queue's statistics are always out of date, and would lead the planner away from the indexes.
_PLANNER_OFF = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
_RISKS: dict[str, tuple[Literal["warning", "fault"], str]] = {
    "fsync": ("fault", "a crash of the machine can lose or corrupt messages"),
    "full_page_writes": ("warning", "a crash of the machine can corrupt messages"),
    "synchronous_commit": ("warning", "a crash loses the messages that were confirmed last"),
    "autovacuum": ("warning", "handled messages are never cleared away, and claims slow down"),
}


def open_backend(address: Address, settings: Settings) -> Backend:
    return StoreBackend(SqlStore(Postgres(address, settings)), address, settings, durable=True)


def open_ledger(address: Address, settings: Settings) -> Ledger:
    return StoreLedger(SqlKeyRecords(Postgres(address, settings)), settings.timeout)


class Postgres(Database):
    writers = 3
    serial_type = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    bytes_type = "BYTEA"
    skip_locked = "FOR UPDATE SKIP LOCKED"
    # By default, the more messages wait, the more handled ones pile up before a vacuum.
    table_options = "WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 20000)"

    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__(address, settings)
        self._conninfo = _take_conninfo(address, settings.timeout)
        self._channel = f"{self.namespace}_wake"

    async def open(self) -> "Connection":
        try:
            driver = await psycopg.AsyncConnection.connect(
                self._conninfo, autocommit=True, prepare_threshold=None
            )
        except psycopg.Error as error:
            wrong = not isinstance(error, psycopg.OperationalError) or _WRONG_SETUP.search(str(error))
            kind = ConfigurationError if wrong else Unavailable
            raise kind(f"cannot connect to {self.address}: {_first_line(error)}") from None
        return Connection(driver, self.address, self.timeout)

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

    def move(self, condition: str, insert: str) -> list[str]:
        return [f"WITH moved AS (DELETE FROM {self.messages} WHERE {condition} RETURNING *) {insert}"]

    async def listen(self, notify: Notify) -> None:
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
        return findings


class Connection:
    def __init__(self, driver: psycopg.AsyncConnection, address: Address, timeout: float) -> None:
        self._driver = driver
        self._address = address
        self._timeout = timeout
        # Our own handle on the socket, which stays valid when the driver closes its one.
        self._socket = socket.socket(fileno=socket.dup(driver.fileno()))
        self._socket.setblocking(False)
        # Local to each transaction, so that nothing leaks through a pooler. The timeouts free our locks.
        local = dict.fromkeys(_PLANNER_OFF, "off")
        local |= dict.fromkeys(("statement_timeout", "tcp_user_timeout"), str(int(timeout * 1000) + 1000))
        self._preamble = [
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            *(f"SET LOCAL {name} = {value}" for name, value in local.items()),
        ]

    async def is_alive(self) -> bool:
        try:
            self._socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False  # To an idle connection, a server says only goodbye.

    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        preamble = [*self._preamble, *(["SET LOCAL synchronous_commit = off"] if mode == "write" else [])]
        cursor = psycopg.AsyncClientCursor(self._driver)
        try:
            bound = [cursor.mogrify(_in_dialect(text), values) for text, values in statements]
            await self._execute(cursor, ";".join([*preamble, *bound]))
            for _ in preamble:
                cursor.nextset()
            results = []
            for _ in statements:
                has_rows = cursor.pgresult is not None and cursor.pgresult.ntuples
                results.append(await cursor.fetchall() if has_rows else [])
                cursor.nextset()
        except psycopg.Error as error:
            raise self._explain(error) from None
        return results

    async def listen(self, channel: str, notify: Notify) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        self._driver.add_notify_handler(lambda notice: pass_on(notice.payload, notify))

        async def subscribe() -> None:
            async with deadline(self._timeout, self._address):
                await self._execute(self._driver.cursor(), f'LISTEN "{channel}"')

        try:
            await subscribe()
            notify(None, 0)
            while True:
                # The driver's own `notifies` wakes ten times a second.
                loop.add_reader(self._socket, readable.set)
                try:
                    async with asyncio.timeout(LONGEST_SLEEP_MS / 1000):
                        await readable.wait()
                except TimeoutError:
                    pass
                finally:
                    loop.remove_reader(self._socket)
                if not readable.is_set():
                    await subscribe()  # Again, to find out whether the connection still works.
                readable.clear()
                self._driver.pgconn.consume_input()
                while notice := self._driver.pgconn.notifies():
                    pass_on(notice.extra.decode(), notify)
        except psycopg.Error as error:
            raise self._explain(error) from None

    async def close(self) -> None:
        await self._driver.close()
        self._socket.close()

    async def _execute(self, cursor: psycopg.AsyncCursor, query: str) -> None:
        # When it is cancelled, the driver goes on waiting for the server. Hanging up ends that at once.
        running = asyncio.ensure_future(cursor.execute(query.encode()))
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            with suppress(OSError):
                discard_unsent_on_close(self._socket)
                self._socket.shutdown(socket.SHUT_RDWR)
            while not running.done():  # Even through a second cancellation.
                with suppress(asyncio.CancelledError, psycopg.Error):
                    await asyncio.shield(running)
            raise

    def _explain(self, error: psycopg.Error) -> MqdelayError:
        text = f"{self._address}: {_first_line(error)}"
        if isinstance(error, errors.UndefinedTable):
            return MissingTable(text)
        if isinstance(error, errors.InsufficientPrivilege | errors.InvalidSchemaName):
            return ConfigurationError(f"{text}. Grant that, or run `mqdelay setup` as a user who has it")
        return Declined(text) if error.diag.severity_nonlocalized == "ERROR" else Unavailable(text)


def _take_conninfo(address: Address, timeout: float) -> str:
    hosts = address.hosts
    options = {
        "host": ",".join(unquote(host or "") for host, _ in hosts),
        "port": ",".join(str(port or "") for _, port in hosts),
        "user": address.user,
        "password": address.password,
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


def _in_dialect(text: str) -> str:
    return _NAMED_VALUE.sub(r"%(\1)s", text).replace("?", "%s").replace("@now", _NOW)


def _first_line(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0]
