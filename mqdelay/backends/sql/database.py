"""Transactions on one namespace's tables, which are created on first use.

A transaction is a list of statements that is known in advance. It takes one round trip, so a client that
stalls cannot sit on its locks. In a statement, `@now` is the store's time in milliseconds.
"""

import copy
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from mqdelay._contract.address import Address
from mqdelay._contract.admin import Finding
from mqdelay._contract.backend import Settings
from mqdelay._model.errors import ConfigurationError
from mqdelay._runtime import pool
from mqdelay._runtime.deadlines import deadline
from mqdelay.backends.leases.store import FORMAT_VERSION, Declined, Notify, check_format

Rows = list[tuple[Any, ...]]
Mode = Literal["read", "write", "durable"]
"""A crash of the machine may undo the last plain writes, but not a durable one."""


class Statement(NamedTuple):
    text: str
    values: Sequence[object] | Mapping[str, object] = ()
    """For `?` or for `:name`."""


class MissingTable(Declined):
    """Before first use, or because someone has dropped it."""


class Connection(pool.Connection, Protocol):
    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        """The rows of each statement."""


class Database(ABC):
    writers: ClassVar[int]
    serial_type: ClassVar[str]
    bytes_type: ClassVar[str]
    skip_locked: ClassVar[str]
    table_options: ClassVar[str] = ""

    def __init__(self, address: Address, settings: Settings, *, is_ledger: bool = False) -> None:
        self._is_ledger = is_ledger
        self.address = address
        self.namespace = settings.namespace
        self.timeout = settings.timeout
        self.messages, self.inboxes, self.keys, self.entries, self.holds, self.schema = (
            f'"{self.namespace}_{name}"'
            for name in ("messages", "inboxes", "keys", "entries", "holds", "schema")
        )
        self._make_pools()

    def clone(self) -> Self:
        other = copy.copy(self)
        other._make_pools()
        return other

    @abstractmethod
    async def open(self) -> Connection: ...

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

    def check_exists(self) -> None:  # noqa: B027
        """Keep a look at a mistyped database from creating it, where connecting would."""

    async def connect(self) -> None:
        async with deadline(self.timeout, self.address), self._writers.borrow():
            pass

    async def run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        connections = self._readers if mode == "read" else self._writers
        async with deadline(self.timeout, self.address), connections.borrow() as connection:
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
        self._readers = pool.Pool(self._open_and_prepare, 2)
        self._writers = pool.Pool(self._open_and_prepare, self.writers)

    async def _open_and_prepare(self) -> Connection:
        connection = await self.open()
        try:
            await self._prepare(connection)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def _prepare(self, connection: Connection) -> None:
        # Looking first lets a user with no right to create tables use those that are there.
        look = Statement(f"SELECT version, namespace FROM {self.schema}")
        # An earlier release did not make these, and only a ledger misses them.
        newer = [Statement(f"SELECT 1 FROM {table} LIMIT 0") for table in (self.entries, self.holds)]
        try:
            found, *_ = await connection.run([look, *(newer if self._is_ledger else [])], "read")
        except MissingTable:
            found = []
        if not found:
            found = await self._create(connection, look)
        version, namespace = found[0]
        check_format(version, self.address)
        if namespace != self.namespace:
            raise ConfigurationError(
                f"{self.address} cannot tell namespace {self.namespace!r} from {namespace!r}: choose another"
            )

    async def _create(self, connection: Connection, look: Statement) -> Rows:
        try:
            return (await connection.run([*self.lock([""]), *self._create_tables(), look], "durable"))[-1]
        except ConfigurationError as error:
            if not self._is_ledger:
                raise
            raise ConfigurationError(
                f"{error}. Give it the broker's URL, with that user in ?keys=. Then let this user "
                f"select, insert, update and delete in {self.keys}, {self.entries} and {self.holds}"
            ) from None

    def _create_tables(self) -> list[Statement]:
        definitions = [
            f"""TABLE IF NOT EXISTS {self.messages} (
                id {self.serial_type},
                topic TEXT NOT NULL,
                group_name TEXT NOT NULL DEFAULT '',
                dead INTEGER NOT NULL DEFAULT 0,
                wake_ms BIGINT NOT NULL,
                lease BIGINT,
                handouts INTEGER NOT NULL DEFAULT 0,
                topic_key TEXT,
                withdrawn INTEGER NOT NULL DEFAULT 0,
                record {self.bytes_type} NOT NULL
            ) {self.table_options}""",
            f"""INDEX IF NOT EXISTS "{self.namespace}_bytime"
                ON {self.messages} (topic, group_name, dead, wake_ms, id)""",
            f"""INDEX IF NOT EXISTS "{self.namespace}_bykey"
                ON {self.messages} (topic_key) WHERE topic_key IS NOT NULL""",
            f"""TABLE IF NOT EXISTS {self.inboxes} (
                topic TEXT NOT NULL,
                group_name TEXT NOT NULL,
                since_ms BIGINT NOT NULL,
                PRIMARY KEY (topic, group_name)
            )""",
            f"""TABLE IF NOT EXISTS {self.keys} (
                topic_key TEXT PRIMARY KEY,
                first_version BIGINT NOT NULL,
                last_version BIGINT NOT NULL,
                lowest_current BIGINT NOT NULL,
                expires_ms BIGINT NOT NULL
            )""",
            f'INDEX IF NOT EXISTS "{self.namespace}_byexpiry" ON {self.keys} (expires_ms)',
            f"""TABLE IF NOT EXISTS {self.entries} (
                topic_key TEXT PRIMARY KEY,
                topic TEXT NOT NULL,
                version BIGINT NOT NULL,
                due_ms BIGINT NOT NULL,
                message_id TEXT NOT NULL
            )""",
            f'INDEX IF NOT EXISTS "{self.namespace}_bydue" ON {self.entries} (topic, due_ms, topic_key)',
            f"""TABLE IF NOT EXISTS {self.holds} (
                version BIGINT NOT NULL,
                topic_key TEXT NOT NULL,
                until_ms BIGINT NOT NULL,
                PRIMARY KEY (version, topic_key)
            )""",
            f"""TABLE IF NOT EXISTS {self.schema} (
                namespace TEXT PRIMARY KEY, version INTEGER NOT NULL, identity TEXT NOT NULL
            )""",
        ]
        stamp = Statement(
            f"INSERT INTO {self.schema} SELECT ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM {self.schema})",
            (self.namespace, FORMAT_VERSION, secrets.token_hex(8)),
        )
        return [*(Statement(f"CREATE {definition}") for definition in definitions), stamp]
