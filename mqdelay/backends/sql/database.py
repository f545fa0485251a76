"""Transactions on one namespace's tables, which are created on first use."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, Self

from mqdelay._contract.address import Address
from mqdelay._contract.admin import Finding
from mqdelay._contract.backend import Settings
from mqdelay._model.errors import Unavailable
from mqdelay._runtime import pool
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.reconnecting import NotConnected
from mqdelay.backends.leases.store import Declined, Notify
from mqdelay.backends.sql.statements import Connection, MissingTable, Mode, Rows, Statement

__all__ = ["Database", "Statement"]


class Database(ABC):
    keep_idle: ClassVar[bool] = False
    serial_type: ClassVar[str]
    bytes_type: ClassVar[str]
    skip_locked: ClassVar[str]
    join_texts: ClassVar[str]
    table_options: ClassVar[str] = ""
    ms_since_now: ClassVar[str] = "0"
    """How long the transaction has taken, where deleted rows can slow it."""
    # What makes a comparison, an ORDER BY and an index go by a text's bytes, whatever the collation.
    by_bytes: ClassVar[str] = "{}"
    byte_order: ClassVar[str] = ""
    byte_index: ClassVar[str] = ""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.namespace = settings.namespace
        self.timeout = settings.timeout
        self.messages, self.inboxes, self.keys, self.prefixes, self.schema = (
            self.table(name) for name in ("messages", "inboxes", "keys", "prefixes", "schema")
        )
        self._make_pools()

    def clone(self) -> Self:
        other = copy.copy(self)
        other._make_pools()
        return other

    @abstractmethod
    async def open(self) -> Connection: ...

    @abstractmethod
    def table(self, name: str) -> str:
        """How a statement names one of `tables.TABLES`."""

    @abstractmethod
    async def prepare(self, connection: Connection) -> None:
        """Find the tables, and hand them to `tables.prepare`."""

    @abstractmethod
    def lock(self, names: Iterable[str], *, shared: bool = False) -> list[Statement]:
        """Keep out other transactions that lock these names, until this one ends."""

    @abstractmethod
    def announce(self, soonest: Mapping[str, int]) -> list[Statement]:
        """Tell those who `listen` how soon each topic has something due."""

    @abstractmethod
    def among(self, query: str) -> str:
        """`IN`, with a query that runs exactly once."""

    @abstractmethod
    def one_of(self, numbers: str) -> str:
        """`IN`, with whole numbers that are separated by commas."""

    @abstractmethod
    def move(self, condition: str, insert: str) -> list[str]:
        """Delete the messages that meet a condition, and run an insert that reads them as `moved`."""

    @abstractmethod
    async def listen(self, notify: Notify) -> None: ...

    @abstractmethod
    async def diagnose(self) -> Sequence[Finding]: ...

    async def sample(self) -> tuple[str, float] | None:
        """A clause that reads a part of the messages, and its share of them. None to read them all."""
        return None

    def advice_on_rights(self) -> str:
        """What to add to the error of a user who may not create the tables."""
        return ""

    def check_exists(self) -> None:  # noqa: B027
        """Keep a look at a mistyped database from creating it, where connecting would."""

    async def connect(self) -> None:
        async with deadline(self.timeout, self.address), self._writers.borrow():
            pass

    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        connections = self._readers if mode == "read" else self._writers
        async with deadline(self.timeout, self.address):
            with suppress(MissingTable):  # A new connection creates it again.
                async with connections.borrow() as connection:
                    return await connection.run(statements, mode)
            async with connections.borrow() as connection:
                return await connection.run(statements, mode)

    async def read(self, text: str, **values: object) -> Rows:
        return (await self.run([Statement(text, values)], "read"))[0]

    async def topics_in(self, table: str) -> list[str]:
        """Skips through an index that begins with the topic, where DISTINCT would read all of it."""
        self.check_exists()
        rows = await self.read(f"""
            WITH RECURSIVE found (name) AS (
                SELECT CAST('' AS TEXT)
                UNION ALL
                SELECT (SELECT topic FROM {table} WHERE topic > name ORDER BY topic LIMIT 1)
                FROM found WHERE name IS NOT NULL
            ) SELECT name FROM found WHERE name > '' """)
        return [topic for (topic,) in rows]

    async def close(self) -> None:
        await self._readers.close()
        await self._writers.close()

    def _make_pools(self) -> None:
        self._readers = pool.Pool(self._open_and_prepare, 1, keep_idle=self.keep_idle)
        self._writers = pool.Pool(self._open_and_prepare, 1, keep_idle=self.keep_idle)

    async def _open_and_prepare(self) -> Connection:
        try:
            connection = await self.open()
            try:
                await self._prepare(connection)
            except BaseException:
                await connection.close()
                raise
        except Unavailable as error:
            raise NotConnected(str(error)) from None
        return connection

    async def _prepare(self, connection: Connection) -> None:
        # It looks again if another process gets there first: one may create the schema, and one the tables.
        for _ in range(2):
            with suppress(Declined):
                return await self.prepare(connection)
        return await self.prepare(connection)
