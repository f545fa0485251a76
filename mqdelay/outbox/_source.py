"""The relay's side of the table: claiming rows for a while, and settling them.

A row is never found by comparing its number with the last one sent, so a slow commit is not missed.
"""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from mqdelay._contract.address import Address
from mqdelay._model.errors import ConfigurationError
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.pool import Pool
from mqdelay.backends.leases.store import BATCH_BYTES
from mqdelay.backends.sql.statements import Connection, MissingTable, Mode, Rows, Statement
from mqdelay.outbox._backlog import Backlog
from mqdelay.outbox._rows import Row
from mqdelay.outbox._table import FOLLOWS, KEY_ORDER, NEVER_MS, REPLACES, SPANS, Info, Table
from mqdelay.outbox._writing import cannot_create

_log = logging.getLogger("mqdelay")

_INFO_TABLE = re.compile(r"([A-Za-z0-9_-]{1,32})_outbox_info")
_LONGEST_LIST = 512
"""MariaDB turns a list of 1,000 into a join, whose scan would wait for the application's transactions."""


class Database(Protocol):
    address: Address
    timeout: float

    async def open(self) -> Connection: ...

    def check_exists(self) -> None: ...


class Claim(NamedTuple):
    ordinal: int
    until_ms: int
    """By the database's clock. It also tells this claim from a later one on the same row."""
    failures: int
    error: str | None
    fault: str | None
    """Why the row is malformed, if it is."""
    row: Row


class Failure(NamedTuple):
    error: str
    wait_ms: int | None
    """None sets the row aside."""
    refused: bool = False


Settlement = tuple[Claim, Failure | None]


class Source(ABC):
    """What is the same in every database. The subclasses add how to wake, and how to reach an index."""

    _list_tables: ClassVar[str]
    _key_index_hint: ClassVar[str] = ""
    _primary_hint: ClassVar[str] = ""
    _delete: ClassVar[str] = "DELETE FROM {table}"
    _prefix_lengths: ClassVar[str]
    """Given the rows that cancel by prefix, a table of each `value` of their lengths. It is made once."""
    _last_with_prefix: ClassVar[str]
    """No key that starts with that of `this` is greater."""
    _after_in_key: ClassVar[str] = (
        f"topic = :topic AND message_key = :key AND effect = {FOLLOWS} AND ordinal > :after"
    )

    def __init__(self, database: Database, table: Table) -> None:
        self.address = database.address
        self.table = table
        self._database = database
        self._connections = Pool(database.open, 1)
        self._by_key = f"{table.name} {self._key_index_hint.format(table.key_index)}"
        self._by_ordinal = f"{table.name} {self._primary_hint}"
        self._spans = (
            f"FROM {table.name} {self._key_index_hint.format(table.span_index)} WHERE effect = {SPANS}"
        )
        self._superseder = f"coalesce({self._neighbour('>', REPLACES)}, {self._covering('>')})"
        earlier = [self._neighbour("<", REPLACES), self._neighbour("<", FOLLOWS), self._covering("<")]
        # A row waits until the earlier ones of its key are gone, whichever relays have them. One that a later
        # row replaces or cancels need not: a superseded publish is not sent, and cancels have no order.
        # A cancel by prefix counts as a row of every key that it covers.
        self._is_claimable = f"""next_try_ms <= @now AND (message_key IS NULL OR CASE
            WHEN effect = {SPANS} THEN {self._covered_earlier()} IS NULL
            ELSE {self._superseder} IS NOT NULL OR coalesce({", ".join(earlier)}) IS NULL END)"""
        self._claimable = (
            f"FROM {table.name} AS this WHERE {self._is_claimable} ORDER BY next_try_ms, ordinal"
        )

    @abstractmethod
    async def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` once watching has begun and after each commit, until the connection fails."""

    @abstractmethod
    async def upgrade_statements(self) -> list[str]:
        """What moves an earlier release's rows into the table. Empty if there is no table of one."""

    @abstractmethod
    async def _take(self, claimable: str, count: int, lease_ms: int) -> Rows:
        """Claim `_oldest` of some rows, and give their `_columns`."""

    async def prepare(self, limits: Info) -> None:
        """Create or upgrade the table if need be, and tell the writers what the backend can take."""
        self._database.check_exists()
        table = self.table
        if statements := await self.upgrade_statements():
            await self._create(statements)
            _log.info("Upgraded the outbox at %s. Earlier releases can no longer use it", self.address)
        try:
            found = await self.read_info(table)
        except MissingTable:
            await self._create(table.create())
            _log.warning(
                "%s had no table %s, so the relay made it. If your application has published already, "
                "check that both use the same database and namespace",
                *(self.address, table.name),
            )
            found = await self.read_info(table)
        if found != limits:
            insert = Statement(f"INSERT INTO {table.info} VALUES (?, ?, ?, ?)", limits)
            await self._run([Statement(f"DELETE FROM {table.info}"), insert], "write")

    async def wait_ms(self) -> int | None:
        """How long until there is something to claim. It only reads, so an idle relay takes no locks."""
        info, claimable, [(wait_ms,)] = await self._run(
            [
                Statement(self.table.read_info),
                Statement(f"SELECT 1 {self._claimable} LIMIT 1"),
                Statement(f"""SELECT min(next_try_ms) - @now FROM {self.table.name}
                    WHERE next_try_ms > @now AND next_try_ms < {NEVER_MS}"""),
            ],
            "read",
        )
        for version, *_ in info:
            self.table.check(version)
        return 0 if claimable else wait_ms

    async def claim(self, count: int, lease_ms: int, among: Sequence[int] = ()) -> list[Claim]:
        """With `among`, it looks only at those rows. Otherwise it passes over each that waits for another."""
        claimable = self._claimable
        if among:
            # As a bare condition, the time would draw the planner to its index, and so past every row.
            claimable = f"""FROM {self.table.name} AS this
                WHERE ordinal IN ({listed(among)}) AND coalesce({self._is_claimable}, FALSE)"""
        return await self._claim(claimable, count, lease_ms)

    async def claim_after(self, ordinal: int, count: int, lease_ms: int) -> list[Claim]:
        """Only later rows that have not been tried. Beside a backup, the deleted ones are slow to pass."""
        claimable = f"""FROM {self.table.name} AS this WHERE next_try_ms = 0 AND ordinal > {ordinal}
            AND coalesce({self._is_claimable}, FALSE) ORDER BY next_try_ms, ordinal"""
        return await self._claim(claimable, count, lease_ms)

    async def claim_out_of_turn(self, ordinals: Sequence[int], lease_ms: int) -> list[Claim]:
        """For rows that need not wait for the earlier ones of their key. A batch may not hold them all."""
        free = f"""FROM {self.table.name} AS this WHERE ordinal IN ({listed(ordinals)})
            AND coalesce(next_try_ms <= @now AND {self._superseder} IS NULL, FALSE)"""
        return await self._claim(free, len(ordinals), lease_ms)

    async def later_rows(self, claims: Iterable[Claim]) -> dict[int, tuple[int | None, bool]]:
        """For each claim, a later row that replaces or cancels it, and whether any other follows it.

        This is not part of the claim, since inside RETURNING, SQLite would scan.
        """
        rows = await self._read(f"""SELECT ordinal, {self._superseder}, {self._neighbour(">", FOLLOWS)}
            FROM {self.table.name} AS this WHERE ordinal IN ({listed(one.ordinal for one in claims)})""")
        return {ordinal: (superseder, follower is not None) for ordinal, superseder, follower in rows}

    async def look_at(self, ordinals: Iterable[int]) -> list[Claim]:
        """Rows without their bodies. They are not claimed, but can be settled while nobody else does."""
        query = f"SELECT {self._columns(body=False)} FROM {self.table.name} WHERE ordinal IN "
        return list(map(_to_claim, await self._read(f"{query}({listed(ordinals)})")))

    async def followers(self, after: Sequence[tuple[Claim, int]], count: int) -> list[list[Claim]]:
        """For each claim, its key's next rows after some number, unless it is superseded or settled."""
        query = f"""SELECT topic = :topic AND message_key = :key AND effect = {FOLLOWS},
                {self._columns(body=False)}
            FROM {self._by_key} WHERE message_key IS NOT NULL AND {self._after_in_key} AND EXISTS (
                SELECT 1 FROM {self.table.name} AS this WHERE ordinal = :first AND {self._superseder} IS NULL
            ) ORDER BY {", ".join(KEY_ORDER)} LIMIT {count}"""
        statements = [
            Statement(query, {"topic": row.topic, "key": row.message_key, "first": first, "after": ordinal})
            for (first, *_, row), ordinal in after
        ]
        found = await self._run(statements, "read")
        return [[_to_claim(values) for is_ours, *values in rows if is_ours] for rows in found]

    async def absorb(self, absorbed: Sequence[tuple[Claim, Sequence[int]]]) -> None:
        """While a claim holds, store its due time and delete the later rows that it stands for."""
        statements = []
        for claim, ordinals in absorbed:
            row, held = claim.row, f"ordinal = {claim.ordinal} AND next_try_ms = {claim.until_ms}"
            update = f"UPDATE {self._by_ordinal} SET due_ms = ?, first_due_ms = ? WHERE {held}"
            statements.append(Statement(update, (row.due_ms, row.first_due_ms)))
            # MySQL lets a DELETE read its own table only through a derived one.
            is_held = f"EXISTS (SELECT 1 FROM (SELECT 1 FROM {self._by_ordinal} WHERE {held} LIMIT 1) AS one)"
            statements += self._deletes(ordinals, is_held)
        await self._run(statements, "write")

    async def extend(self, claim: Claim, more_ms: int) -> Claim | None:
        """None if another relay has taken the row."""
        longer = claim._replace(until_ms=claim.until_ms + more_ms)
        held = f"WHERE ordinal = {claim.ordinal} AND next_try_ms ="
        update = f"UPDATE {self._by_ordinal} SET next_try_ms = {longer.until_ms} {held} {claim.until_ms}"
        check = f"SELECT 1 FROM {self._by_ordinal} {held} {longer.until_ms}"
        _, rows = await self._run([Statement(update), Statement(check)], "write")
        return longer if rows else None

    async def settle(self, settlements: Sequence[Settlement]) -> None:
        """Delete what is done, and put off what failed. A claim that another relay took over is ignored."""
        done: dict[int, list[int]] = {}
        statements = []
        for claim, failure in settlements:
            if failure is None:
                done.setdefault(claim.until_ms, []).append(claim.ordinal)
                continue
            next_try = NEVER_MS if failure.wait_ms is None else f"@now + {failure.wait_ms}"
            put_off = f"""UPDATE {self._by_ordinal}
                SET error = ?, refused = {1 if failure.refused else "refused"}, failures = failures + 1,
                    next_try_ms = {next_try}
                WHERE ordinal = ? AND next_try_ms = ?"""
            statements.append(Statement(put_off, (failure.error, claim.ordinal, claim.until_ms)))
        for until_ms, ordinals in done.items():
            statements += self._deletes(ordinals, f"next_try_ms = {until_ms}")
        await self._run(statements, "durable")

    async def backlog(self) -> Backlog:
        """Only the count reads much, and it needs only an index."""
        self._database.check_exists()
        name = self.table.name
        [(rows, age_ms, refused)] = await self._read(f"""SELECT (SELECT count(*) FROM {name}),
            (SELECT @now - written_ms FROM {name} ORDER BY ordinal LIMIT 1),
            (SELECT count(*) FROM {name} WHERE next_try_ms > 0 AND refused = 1)""")
        return Backlog(rows, max(0, age_ms or 0) / 1000, refused)

    async def refused_rows(self, count: int) -> list[Claim]:
        query = f"""SELECT {self._columns(body=False)} FROM {self.table.name}
            WHERE next_try_ms > 0 AND refused = 1 ORDER BY next_try_ms, ordinal LIMIT {count}"""
        return list(map(_to_claim, await self._read(query)))

    async def set_aside_moves(self, count: int) -> list[Claim]:
        query = f"""SELECT {self._columns(body=False)} FROM {self.table.name}
            WHERE next_try_ms = {NEVER_MS} AND operation = 'reschedule' ORDER BY ordinal LIMIT {count}"""
        return list(map(_to_claim, await self._read(query)))

    async def namespaces(self) -> list[str]:
        """All that have an outbox in this database."""
        self._database.check_exists()
        names = (_INFO_TABLE.fullmatch(name) for (name,) in await self._read(self._list_tables))
        return sorted(name[1] for name in names if name)

    async def longest_wait_ms(self, table: Table) -> int:
        """Of the rows that have not been refused, in this or another namespace's table."""
        query = f"""SELECT @now - written_ms FROM {table.name} WHERE refused = 0 AND next_try_ms < {NEVER_MS}
            ORDER BY ordinal LIMIT 1"""
        return max((age_ms for (age_ms,) in await self._read(query)), default=0)

    async def read_info(self, table: Table) -> Info | None:
        """None until a relay has run on that table."""
        found, _ = await self._run(
            [Statement(table.read_info), Statement(f"SELECT 1 FROM {table.name} WHERE 1 = 0")], "read"
        )
        for values in found:
            table.check(values[0])
            return Info._make(values)
        return None

    async def aclose(self) -> None:
        await self._connections.close()

    async def _claim(self, claimable: str, count: int, lease_ms: int) -> list[Claim]:
        return sorted(map(_to_claim, await self._take(claimable, count, lease_ms)))

    def _covering(self, side: Literal["<", ">"]) -> str:
        """The number of an earlier or a later cancel by prefix that covers the key of `this`, or NULL."""
        found = self._neighbour(side, SPANS, "substr(this.message_key, 1, lengths.value)")
        return f"""CASE WHEN (SELECT 1 {self._spans} ORDER BY effect LIMIT 1) = 1 THEN (
            SELECT {found} FROM {self._prefix_lengths.format(self._spans)} WHERE {found} IS NOT NULL LIMIT 1
        ) END"""

    def _covered_earlier(self) -> str:
        """The number of an earlier row whose key starts with that of `this`, or NULL."""
        # The `+ 0` keeps the planner from the primary key.
        return f"""(
            SELECT ordinal FROM {self._by_key} WHERE topic = this.topic
                AND message_key BETWEEN this.message_key AND {self._last_with_prefix.format(self.table.name)}
                AND substr(message_key, 1, length(this.message_key)) = this.message_key
                AND effect IN ({REPLACES}, {FOLLOWS}) AND ordinal + 0 < this.ordinal
            ORDER BY {", ".join(KEY_ORDER)} LIMIT 1
        )"""

    def _neighbour(self, side: Literal["<", ">"], effect: int, key: str = "this.message_key") -> str:
        """The number of an earlier or a later row with the key of `this`, or NULL.

        It must use the key index whatever the statistics say, since a backlog makes them wrong.
        """
        order = ", ".join(f"{column} {'ASC' if side == '<' else 'DESC'}" for column in KEY_ORDER)
        return f"""(
            SELECT CASE WHEN ordinal {side} this.ordinal THEN ordinal END FROM {self._by_key}
            WHERE topic = this.topic AND message_key = {key} AND effect = {effect}
            ORDER BY {order} LIMIT 1
        )"""

    def _column(self, name: str) -> str:
        return name

    def _columns(self, *, body: bool = True) -> str:
        """What `_to_claim` takes."""
        *others, body_column = map(self._column, Row._fields)
        state = f"ordinal, next_try_ms, failures, error, length({body_column})"
        return ", ".join([state, *others, body_column if body else "NULL"])

    def _oldest(self, claimable: str, count: int, lock: str = "") -> str:
        """A query for the numbers of as many rows as make one batch."""
        return f"""SELECT ordinal FROM (
                SELECT ordinal, sum(size) OVER (ORDER BY ordinal) - size AS bytes_before FROM (
                    SELECT ordinal, coalesce(length(body), 0) AS size {claimable} LIMIT {count} {lock}
                ) AS oldest
            ) AS weighed WHERE bytes_before < {BATCH_BYTES}"""

    def _deletes(self, ordinals: Sequence[int], condition: str) -> list[Statement]:
        delete = self._delete.format(table=self.table.name)
        return [
            Statement(
                f"{delete} WHERE ordinal IN ({listed(ordinals[at : at + _LONGEST_LIST])}) AND {condition}"
            )
            for at in range(0, len(ordinals), _LONGEST_LIST)
        ]

    async def _create(self, statements: Sequence[str]) -> None:
        try:
            await self._run(list(map(Statement, statements)), "durable")
        except ConfigurationError as error:
            raise ConfigurationError(cannot_create(self.table, str(error).partition(". Grant")[0])) from None

    async def _read(self, query: str) -> Rows:
        return (await self._run([Statement(query)], "read"))[0]

    async def _run(self, statements: Sequence[Statement], mode: Mode) -> list[Rows]:
        async with deadline(self._database.timeout, self.address), self._connections.borrow() as connection:
            return await connection.run(statements, mode)


def listed(ordinals: Iterable[int]) -> str:
    return ", ".join(map(str, ordinals))


def _to_claim(values: Sequence[Any]) -> Claim:
    ordinal, until_ms, failures, error, body_size, *columns = values
    row = Row.read(ordinal, columns)
    return Claim(ordinal, until_ms, failures, error, row.fault(body_size), row)
