"""psycopg's connection, with a transaction to a round trip and errors that are mqdelay's."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress

import psycopg
from psycopg import errors

from mqdelay._contract.address import Address
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.pool import discard_unsent_on_close
from mqdelay._runtime.tasks import excuse
from mqdelay.backends.leases.store import LONGEST_SLEEP_MS, Declined, Notify, pass_on
from mqdelay.backends.sql.statements import MissingTable, Mode, Rows, Statement

_NOW = "CAST(floor(extract(epoch FROM now()) * 1000) AS BIGINT)"
_NAMED_VALUE = re.compile(r":(\w+)")
# libpq gives no code for a failure to connect, only words.
_WRONG_SETUP = re.compile(
    r"authentication failed|no password supplied|does not exist|pg_hba\.conf|permission denied"
    r"|not permitted to log in|certificate|private key|does not support SSL|invalid .*value"
)
# A queue's statistics are always out of date, and would lead the planner away from the indexes.
_PLANNER_OFF = ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
_LARGE_BYTES = 8192
# The default method takes longer than all the rest of a write. Not every server has this one.
_COMPRESS_QUICKLY = """SELECT set_config(name, 'lz4', true) FROM pg_settings
    WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"""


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
        if is_large := any(map(_has_large_value, statements)):
            preamble.append(_COMPRESS_QUICKLY)
        cursor = psycopg.AsyncClientCursor(self._driver)
        try:
            if is_large and mode == "append":
                await self._wait_for(self._send_in_binary([*map(Statement, preamble), *statements]))
                return []
            bound = [cursor.mogrify(_in_dialect(text), values) for text, values in statements]
            await self._wait_for(cursor.execute(";".join([*preamble, *bound]).encode()))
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
                await self._wait_for(self._driver.execute(f'LISTEN "{channel}"'.encode()))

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

    async def _send_in_binary(self, statements: Sequence[Statement]) -> None:
        """In a statement's text, bytes take twice the room and several times as long."""
        async with self._driver.pipeline():
            for text, values in [Statement("BEGIN"), *statements, Statement("COMMIT")]:
                await self._driver.execute(_in_dialect(text).encode(), values)

    async def _wait_for(self, request: Awaitable[object]) -> None:
        # When it is cancelled, the driver goes on waiting for the server. Hanging up ends that at once.
        excuse(running := asyncio.ensure_future(request))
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
        if isinstance(error, errors.InsufficientPrivilege):
            return ConfigurationError(f"{text}. Grant that, or run `mqdelay setup` as a user who has it")
        return Declined(text) if error.diag.severity_nonlocalized == "ERROR" else Unavailable(text)


async def connect(conninfo: str, address: Address, timeout: float) -> Connection:
    try:
        driver = await psycopg.AsyncConnection.connect(conninfo, autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        wrong = not isinstance(error, psycopg.OperationalError) or _WRONG_SETUP.search(str(error))
        kind = ConfigurationError if wrong else Unavailable
        raise kind(f"cannot connect to {address}: {_first_line(error)}") from None
    return Connection(driver, address, timeout)


def _has_large_value(statement: Statement) -> bool:
    values = statement.values.values() if isinstance(statement.values, Mapping) else statement.values
    return any(len(value) > _LARGE_BYTES for value in values if type(value) is bytes)


def _in_dialect(text: str) -> str:
    return _NAMED_VALUE.sub(r"%(\1)s", text).replace("?", "%s").replace("@now", _NOW)


def _first_line(error: psycopg.Error) -> str:
    return str(error).partition("\n")[0]
