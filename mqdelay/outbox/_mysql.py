"""The relay's connection to MySQL or MariaDB: PyMySQL on a thread, with a transaction to a round trip."""

import asyncio
import math
import re
import ssl
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pymysql
from pymysql.constants import CLIENT, ER

from mqdelay._contract.address import Address
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay.backends.sql.statements import MissingTable, Mode, Rows, Statement
from mqdelay.outbox._table import MySQLTable

_NAMED_VALUE = re.compile(r":([a-z]\w*)")
_WRONG_SETUP = {
    *(ER.ACCESS_DENIED_ERROR, ER.DBACCESS_DENIED_ERROR, ER.TABLEACCESS_DENIED_ERROR),
    *(ER.BAD_DB_ERROR, ER.HOST_NOT_PRIVILEGED),
    1698,  # Access denied, with no password.
    2026,  # The server has no TLS.
    3159,  # The server requires TLS.
}


class MySQL:
    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self.timeout = timeout
        (host, port), *other_hosts = address.hosts
        if other_hosts or not address.path[1:]:
            raise ConfigurationError("name one host and a database, as in mysql://user:password@host/shop")
        address.take("charset")  # It is common in an application's URL. The relay always uses utf8mb4.
        options: dict[str, Any] = address.take_any(["unix_socket", "ssl_ca", "ssl_cert", "ssl_key"])
        checks_host = address.take_choice("ssl_check_hostname", ["true", "false"]) == "true"
        if "ssl_ca" in options:
            options |= {"ssl_verify_cert": True, "ssl_verify_identity": checks_host}
        # The driver cannot be interrupted, so these end a call that was given up on, and free its locks.
        seconds = math.ceil(timeout) + 1
        options |= dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), seconds)
        waits = ("innodb_lock_wait_timeout", "lock_wait_timeout", "net_write_timeout")
        self._options = options | {
            "host": host,
            "port": port or 3306,
            "user": address.user,
            "database": address.path[1:],
            "charset": "utf8mb4",
            "autocommit": True,
            "client_flag": CLIENT.MULTI_STATEMENTS,
            "init_command": "SET " + ", ".join(f"{name} = {seconds}" for name in waits),
        }

    async def open(self) -> "Connection":
        password = await self.address.current_password() or ""
        return Connection(self.address, self._options | {"password": password.encode()})

    def check_exists(self) -> None:
        """Connecting creates nothing."""


class Connection:
    def __init__(self, address: Address, options: dict[str, Any]) -> None:
        self._address = address
        self._options = options
        self._driver: pymysql.Connection[Any] | None = None
        self._thread = ThreadPoolExecutor(1, "mqdelay mysql")

    async def is_alive(self) -> bool:
        return True

    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._transact, statements))
        except (pymysql.Error, OSError) as error:
            raise self._explain(error) from None

    async def close(self) -> None:
        self._thread.submit(self._hang_up)
        self._thread.shutdown(wait=False)

    def _transact(self, statements: Sequence[Statement]) -> list[Rows]:
        self._driver = self._driver or pymysql.connect(**self._options)
        # Under the default isolation, locks on the gaps between rows would block the application's inserts.
        preamble = [
            f"SET @now = {MySQLTable.now_ms}",
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            "BEGIN",
        ]
        cursor = self._driver.cursor()
        bound = [
            cursor.mogrify(_NAMED_VALUE.sub(r"%(\1)s", text).replace("?", "%s"), values) if values else text
            for text, values in statements
        ]
        cursor.execute(";".join([*preamble, *bound, "COMMIT"]))
        results = []
        while cursor.nextset():
            results.append(list(cursor.fetchall()))
        return results[len(preamble) - 1 : -1]

    def _hang_up(self) -> None:
        if self._driver:
            with suppress(pymysql.Error):
                self._driver.close()

    def _explain(self, error: Exception) -> MqdelayError:
        code, reason = error.args if len(error.args) == 2 else (None, error)
        text = f"{self._address}: {reason}"
        if code == ER.NO_SUCH_TABLE:
            return MissingTable(text)
        cause = getattr(error, "original_exception", error)
        is_wrong = code in _WRONG_SETUP or isinstance(cause, ssl.SSLCertVerificationError)
        if isinstance(error, OSError):  # The driver wraps those of the network, so this one is about a file.
            return ConfigurationError(f"{text}: check ssl_ca, ssl_cert and ssl_key")
        return ConfigurationError(text) if is_wrong else Unavailable(text)
