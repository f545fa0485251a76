"""The relay's side of the table: claiming rows for a while, and settling them.

A row is never found by comparing its number with the last one sent, so a slow commit is not missed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from mqdelay._contract.address import Address, PasswordSource
from mqdelay._contract.backend import Settings
from mqdelay._contract.urls import Url, url_text
from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.pool import Pool
from mqdelay.backends.leases.store import BATCH_BYTES
from mqdelay.backends.registry import module_for
from mqdelay.backends.sql.database import Database, MissingTable, Mode, Rows, Statement
from mqdelay.outbox._backlog import Backlog
from mqdelay.outbox._table import COLUMNS, KEEP, NEVER_MS, Operation, Table, options_in

if TYPE_CHECKING:
    from mqdelay.backends.sql.postgres import Postgres
    from mqdelay.backends.sql.sqlite import SQLite


class Claim(NamedTuple):
    seq: int
    until_ms: int
    """By the database's clock. It also tells this claim from a later one on the same row."""
    failures: int
    error: str | None
    operation: Operation


class Failure(NamedTuple):
    error: str
    wait_ms: int


Settlement = tuple[Claim, Failure | None]


class Weeded(NamedTuple):
    """What the later rows of their keys mean for some claims. Each row is named by its `seq`."""

    superseded: set[int]
    successors: dict[int, int]
    """For a claim, the `replace=False` row that waits right behind it."""


_FIRST_PAGE, _LARGEST_PAGE = 4, 10_000

# The two topics that the rows of `this` row's key are filed under.
_REPLACING = f"replace(this.topic, '{KEEP}', '')"
_KEEPING = f"({_REPLACING} || '{KEEP}')"


class Source(ABC):
    """Borrows a SQL backend's connections and dialect, and none of its tables."""

    def __init__(self, database: Database) -> None:
        self.address = database.address
        self._database = database
        self._table = Table(database.namespace)
        self._connections = Pool(database.open, 1)
        self._is_superseded = self._has_neighbour(">", _REPLACING)
        has_earlier = f"({self._has_neighbour('<', _REPLACING)} OR {self._has_neighbour('<', _KEEPING)})"
        # A row waits until the earlier ones of its key are gone, whichever relays have them. One that a later
        # row replaces or cancels need not: a superseded publish is not sent, and cancels have no order.
        self._is_claimable = (
            f"next_try_ms <= @now AND (key IS NULL OR {self._is_superseded} OR NOT {has_earlier})"
        )
        self._claimable = (
            f"FROM {self._table.name} AS this WHERE {self._is_claimable} ORDER BY next_try_ms, seq"
        )

    @abstractmethod
    async def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` once watching has begun and after each commit, until the connection fails."""

    @abstractmethod
    def _create_table(self) -> list[str]: ...

    @abstractmethod
    def _has_neighbour(self, side: Literal["<", ">"], topic: str) -> str:
        """Whether an earlier or a later row under `topic` has the key of `this`. Holds do not count.

        It must use the key index whatever the statistics say, since a backlog makes them wrong.
        """

    async def prepare(self) -> None:
        self._database.check_exists()
        read_version = Statement(self._table.read_version)
        try:
            [[(version,)]] = await self._run([read_version], "read")
        except MissingTable:
            *_, [(version,)] = await self._run(
                [*map(Statement, self._create_table()), read_version], "durable"
            )
        self._table.check(version)

    async def wait_ms(self) -> int | None:
        """How long until there is something to claim. It only reads, so an idle relay takes no locks."""
        [(version,)], claimable, [(wait_ms,)] = await self._run(
            [
                Statement(self._table.read_version),
                Statement(f"SELECT 1 {self._claimable} LIMIT 1"),
                Statement(f"""SELECT min(next_try_ms) - @now FROM {self._table.name}
                    WHERE next_try_ms > @now AND next_try_ms < {NEVER_MS}"""),
            ],
            "read",
        )
        self._table.check(version)
        return 0 if claimable else wait_ms

    async def claim(self, count: int, lease_ms: int, among: Sequence[int] = ()) -> list[Claim]:
        """With `among`, it looks only at those rows. Otherwise it passes over each that waits for another."""
        name, claimable = self._table.name, self._claimable
        if among:
            # As a bare condition, the time would draw the planner to its index, and so past every row.
            claimable = f"""FROM {name} AS this
                WHERE seq IN ({", ".join(map(str, among))}) AND coalesce({self._is_claimable}, FALSE)"""
        chosen = f"""SELECT seq FROM (
                SELECT seq, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
                    SELECT seq, length(body) AS size {claimable}
                    LIMIT :count {self._database.skip_locked}
                ) AS oldest
            ) AS weighed WHERE bytes_before < {BATCH_BYTES}"""
        claim = f"""UPDATE {name} SET next_try_ms = @now + :lease_ms WHERE seq {self._database.among(chosen)}
            RETURNING seq, next_try_ms, failures, error, {COLUMNS}"""
        [rows] = await self._run([Statement(claim, {"count": count, "lease_ms": lease_ms})], "write")
        return sorted(Claim._make((*row[:4], Operation(*row[4:]))) for row in rows)

    async def weed(self, claims: Sequence[Claim]) -> Weeded:
        """Find those that a later row supersedes, and delete the rows that the others outlast.

        This is not part of the claim, since inside RETURNING, SQLite would scan.
        """
        keyed = {claim.seq: claim for claim in claims if claim.operation.key is not None}
        if not keyed:
            return Weeded(set(), {})
        query = f"""SELECT seq, {self._is_superseded}, {self._has_neighbour(">", _KEEPING)}
            FROM {self._table.name} AS this WHERE seq IN ({", ".join(map(str, keyed))})"""
        [rows] = await self._run([Statement(query)], "read")
        followed = [keyed[seq] for seq, superseded, has_later in rows if has_later and not superseded]
        return Weeded(
            {seq for seq, superseded, _ in rows if superseded}, await self._delete_outlasted(followed)
        )

    async def _delete_outlasted(self, claims: Sequence[Claim]) -> dict[int, int]:
        """Delete the `replace=False` rows that were written while a claimed message was not yet due.

        The backend would have turned them down. After an outage it would take them all, since each is
        overdue by then. They go before the message is sent, so its handler sees what they committed with.

        It stops at the first row of each key that stays, and returns those as `Weeded.successors`.
        """
        successors: dict[int, int] = {}
        page = _FIRST_PAGE
        while claims:
            found = await self._run([self._read_later(claim, page) for claim in claims], "read")
            numbers, unfinished = [], []
            for claim, rows in zip(claims, found, strict=True):
                row = claim.operation
                later = [(seq, headers) for seq, headers, is_same_key in rows if is_same_key]
                for seq, headers in later:
                    options = options_in(headers)
                    if row.operation == "cancel" or options["written_ms"] >= row.due_ms:
                        successors[claim.seq] = seq
                        break
                    numbers.append(f"{seq}, {options['hold']}")
                if len(later) == page and claim.seq not in successors:
                    unfinished.append(claim)
            if numbers:
                delete = f"DELETE FROM {self._table.name} WHERE seq IN ({', '.join(numbers)})"
                await self._run([Statement(delete)], "write")
            claims = unfinished
            page = min(page * 4, _LARGEST_PAGE // max(1, len(claims)))
        return successors

    def _read_later(self, claim: Claim, count: int) -> Statement:
        """The rows that follow it in the key index, unless it has been superseded or settled meanwhile."""
        name, row = self._table.name, claim.operation
        query = f"""SELECT seq, headers, topic = :topic AND key = :key FROM {name}
            WHERE key IS NOT NULL AND (topic, key, seq) > (:topic, :key, :seq)
                AND EXISTS (SELECT 1 FROM {name} AS this WHERE seq = :seq AND NOT {self._is_superseded})
            ORDER BY topic, key, seq LIMIT :count"""
        return Statement(
            query, {"topic": row.topic_name + KEEP, "key": row.key, "seq": claim.seq, "count": count}
        )

    async def settle(self, settlements: Sequence[Settlement]) -> None:
        """Delete what is done, and put off what failed. A claim that another relay took over is ignored."""
        name = self._table.name
        done: dict[int, list[str]] = {}
        statements = []
        for claim, failure in settlements:
            if failure is None:
                done.setdefault(claim.until_ms, []).append(str(claim.seq))
                if hold := claim.operation.hold:
                    release = f"""DELETE FROM {name} WHERE seq = ?
                        AND EXISTS (SELECT 1 FROM {name} WHERE seq = ? AND next_try_ms = ?)"""
                    statements.append(Statement(release, (hold, claim.seq, claim.until_ms)))
                continue
            put_off = f"""UPDATE {name} SET error = ?, next_try_ms = @now + ?, failures = failures + 1
                WHERE seq = ? AND next_try_ms = ?"""
            statements.append(Statement(put_off, (*failure, claim.seq, claim.until_ms)))
        for until_ms, numbers in done.items():
            delete = f"DELETE FROM {name} WHERE seq IN ({', '.join(numbers)}) AND next_try_ms = {until_ms}"
            statements.append(Statement(delete))
        await self._run(statements, "durable")

    async def backlog(self) -> Backlog:
        self._database.check_exists()
        count = f"SELECT count(*) FROM {self._table.name} WHERE seq > 0"
        [[(rows,)]] = await self._run([Statement(count)], "read")
        return Backlog(rows)

    async def aclose(self) -> None:
        await self._connections.close()

    async def _run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        async with deadline(self._database.timeout, self.address), self._connections.borrow() as connection:
            return await connection.run(statements, mode)


class _PostgresSource(Source):
    _database: "Postgres"

    async def watch(self, wake: Callable[[], None]) -> None:
        async with deadline(self._database.timeout, self.address):
            connection = await self._database.open()
        try:
            await connection.listen(self._table.channel, lambda *_: wake())
        finally:
            await connection.close()

    def _create_table(self) -> list[str]:
        return self._table.create_in_postgres()

    def _has_neighbour(self, side: Literal["<", ">"], topic: str) -> str:
        way = "DESC" if side == "<" else "ASC"
        return f"""coalesce((
            SELECT topic = {topic} AND key = this.key AND seq > 0 FROM {self._table.name}
            WHERE key IS NOT NULL AND (topic, key, seq) {side} ({topic}, this.key, this.seq)
            ORDER BY topic {way}, key {way}, seq {way} LIMIT 1
        ), FALSE)"""


class _SQLiteSource(Source):
    _database: "SQLite"

    async def watch(self, wake: Callable[[], None]) -> None:
        connection = await self._database.open()
        try:
            while True:
                await connection.wait_for_change()
                wake()
        finally:
            await connection.close()

    def _create_table(self) -> list[str]:
        return self._table.create_in_sqlite()

    def _has_neighbour(self, side: Literal["<", ">"], topic: str) -> str:
        numbers = "seq > this.seq" if side == ">" else "seq > 0 AND seq < this.seq"
        return f"""EXISTS (
            SELECT 1 FROM {self._table.name} INDEXED BY {self._table.key_index}
            WHERE topic = {topic} AND key = this.key AND {numbers}
        )"""


def open_source(url: Url, timeout: float, password: PasswordSource | None = None) -> Source:
    """Checks the URL, and does no I/O."""
    url = url_text(url)
    if not isinstance(url, str) or "://" not in url:
        raise ConfigurationError("an outbox is at a URL, such as sqlite:///shop.db or postgresql://host/shop")
    address = Address(url, password)
    if address.scheme not in ("postgres", "postgresql", "sqlite"):
        raise ConfigurationError(f"an outbox is at a postgresql:// or sqlite:// URL, not at {address}")
    driver = module_for(address)
    settings = Settings(address.take_namespace(), timeout, Clock())
    source: Source
    if address.scheme == "sqlite":
        source = _SQLiteSource(driver.SQLite(address, settings))
    else:
        source = _PostgresSource(driver.Postgres(address, settings))
    address.refuse_leftovers()
    return source
