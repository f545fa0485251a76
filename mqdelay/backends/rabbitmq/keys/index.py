"""What a reader has learnt from a key stream.

A version's number is the place of its `begin` in the stream. The index is a nameless SQLite database, which
spills to a temporary file rather than grow in memory.
"""

import sqlite3
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mqdelay._contract.ledger import MAX_KEYED_DELAY_MS, Entry, Record
from mqdelay._model.clock import Clock
from mqdelay._model.limits import DAY_MS
from mqdelay.backends.ledger.rules import UNKNOWN, Prefixes, State, after_cut, apply, began_ms
from mqdelay.backends.rabbitmq.keys.records import MAX_RECORDS_PER_MESSAGE, decode

T = TypeVar("T")
Part: TypeAlias = tuple[str, list[Any]]
"""Some of a snapshot: a table's name, and rows for it."""

# `states` has row ids, so that loading a snapshot appends its rows, and only their keys go in at random.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE states (key TEXT PRIMARY KEY, due_ms INTEGER, state TEXT);
    CREATE INDEX by_due ON states (due_ms, key) WHERE due_ms > 0;
    CREATE TABLE others (
        version TEXT PRIMARY KEY, key TEXT, number INTEGER, is_open INTEGER, due_ms INTEGER
    ) WITHOUT ROWID;
    CREATE INDEX others_by_due ON others (is_open, due_ms);
"""
_PUT = {
    "states": "INSERT OR REPLACE INTO states VALUES (?, ?, ?)",
    "others": "INSERT OR REPLACE INTO others VALUES (?, ?, ?, ?, ?)",
}
_ROWS_AT_ONCE = 1000
_SPARE_ROWS = 500
"""How many a snapshot keeps of each kind that is not waiting, so that few checks need the records."""
_WRITERS_IN_MEMORY, _WRITERS_IN_SNAPSHOT = 50_000, 1000


class _Other(NamedTuple):
    """A version that is not its key's latest message, which the key's state describes."""

    key: str
    number: int
    is_open: bool
    """Its publish may still be under way. Then `due_ms` is when we stop expecting it to end."""
    due_ms: int


class KeyIndex:
    def __init__(self, clock: Clock) -> None:
        self.offset = -1
        """Of the last message that was read."""
        self.checksum = 0
        """Of that message, by which a stream that was made anew is told from the old one."""
        self.forgotten_ms = 0
        """The latest due time among the messages that a snapshot left out."""
        self.writers: OrderedDict[str, int] = OrderedDict()
        """The count in each writer's latest message. One that is sent twice must not be applied twice."""
        self.is_frozen = False
        """Keeps changes out of the database, while it is being exported."""
        self._clock = clock
        self._prefixes = Prefixes()
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._states: dict[str, State] = {}
        self._flushed_state = lru_cache(_ROWS_AT_ONCE)(self._fetch)  # A worker's check asks twice.
        self._others: dict[str, _Other | None] = {}

    def add(self, offset: int, id: str, body: bytes) -> int:
        """Apply a message, and return how many records it had."""
        self.offset, self.checksum, count = offset, checksum(id, body), 0
        writer, _, sequence = id.partition(":")
        if not (sequence.isdecimal() and len(sequence) < 19):  # An earlier release's id is no writer's.
            writer, sequence = f"{id[-8:]}{self.checksum:x}", "1"
        if int(sequence) > self.writers.get(writer, 0):
            self.writers[writer] = int(sequence)
            self.writers.move_to_end(writer)
            if len(self.writers) > _WRITERS_IN_MEMORY:
                self.writers.popitem(last=False)
            for index, record in decode(body):
                self._apply(record, offset * MAX_RECORDS_PER_MESSAGE + index + 1)
                count += 1
        if len(self._states) + len(self._others) >= 2 * _ROWS_AT_ONCE and not self.is_frozen:
            self._flush(2 * MAX_RECORDS_PER_MESSAGE)  # Much may have piled up while it was frozen.
        return count

    def state(self, key: str) -> State:
        return after_cut(self._stored_state(key), self._prefixes.cut(key))

    def held_until(self, key: str, version: str) -> int | None:
        state = self._stored_state(key)
        # A cancel by prefix blanks the description, so the number comes from before it.
        number = self._number(state, key, version)
        return None if number is None else after_cut(state, self._prefixes.cut(key)).held_until(number)

    def page(self, after: tuple[int, str], until_ms: int, limit: int) -> list[Entry]:
        """Those with no id do not count. Not while it is frozen."""
        self._flush()
        query = """SELECT key, due_ms, state FROM states
            WHERE due_ms > 0 AND (due_ms, key) > (?, ?) AND due_ms <= ? ORDER BY due_ms, key LIMIT ?"""
        rows = self._db.execute(query, (*after, until_ms, limit))
        states = (
            (key, due_ms, after_cut(State.decode(text), self._prefixes.cut(key)))
            for key, due_ms, text in rows
        )
        return [Entry(key, state.version, state.id, due_ms) for key, due_ms, state in states]

    def export(self) -> Iterator[Part]:
        """A snapshot of this moment. Freeze the index until the last part has been taken."""
        self._flush()
        now_ms = self._clock.now_ms()
        writers = list(islice(reversed(self.writers.items()), _WRITERS_IN_SNAPSHOT))[::-1]
        prefixes = deepcopy(self._prefixes)
        past = "SELECT * FROM states WHERE due_ms > 0 AND due_ms <= ? ORDER BY due_ms DESC LIMIT ?"
        recent = self._db.execute(past, (now_ms, _SPARE_ROWS + 1)).fetchall()
        forgotten_ms = max(self.forgotten_ms, recent.pop()[1] if len(recent) > _SPARE_ROWS else 0)
        yield "position", [self.offset, self.checksum, forgotten_ms]
        yield from _parts("writers", iter(writers))
        others = [
            ("is_open = 1 AND due_ms > ? LIMIT ?", -1),
            ("is_open = 0 AND due_ms > ? ORDER BY due_ms LIMIT ?", _SPARE_ROWS),
            ("is_open = 0 AND due_ms <= ? ORDER BY due_ms DESC LIMIT ?", _SPARE_ROWS),
        ]
        for choice, limit in others:
            chosen = f"FROM others WHERE {choice}"
            yield from _parts("others", self._db.execute(f"SELECT * {chosen}", (now_ms, limit)))
            of_chosen = f"SELECT * FROM states WHERE key IN (SELECT key {chosen})"
            for _, rows in _parts("states", self._db.execute(of_chosen, (now_ms, limit))):
                yield "states", [_cut(row, prefixes) for row in rows]
        waiting = self._db.execute("SELECT * FROM states WHERE due_ms > 0 AND due_ms > ?", [now_ms])
        for _, rows in _parts("states", chain(recent, waiting)):
            yield "states", [row for row in rows if _cut(row, prefixes)[1]]

    def load(self, part: Part) -> None:
        table, rows = part
        if table == "position":
            self.offset, self.checksum, self.forgotten_ms = map(int, rows)
        elif table == "writers":
            self.writers.update(rows)
        else:
            self._db.executemany(_PUT[table], rows)

    def close(self) -> None:
        self._db.close()

    def _apply(self, record: Record, place: int) -> None:
        kind, key, version = record[:3]
        if kind == "cancel-prefix":
            self._prefixes.add(key, place)
            return
        old = self._stored_state(key)
        number = None if kind == "cancel" or not old.last else self._number(old, key, version)
        if kind == "begin":
            if number is not None:
                return
            number = place
            self._others[version] = _Other(key, number, True, self._clock.now_ms() + DAY_MS)
        elif number is None and (kind != "cancel" or not old.last):
            return
        self._states[key] = new = apply(old, record, number or 0, self._prefixes.cut(key))
        if old.version and old.version != new.version:
            self._others[old.version] = _Other(key, old.number, False, old.due_ms)
        if number and version == new.version:
            unflushed = self._others.pop(version, None)
            if not (unflushed and unflushed.is_open):  # Otherwise the database never had it.
                self._others[version] = None
        elif number and kind in ("commit", "offer"):
            self._others[version] = _Other(key, number, False, record.due_ms)

    def _stored_state(self, key: str) -> State:
        return self._states.get(key) or self._flushed_state(key)

    def _fetch(self, key: str) -> State:
        row = self._db.execute("SELECT state FROM states WHERE key = ?", [key]).fetchone()
        return State.decode(row[0]) if row else UNKNOWN

    def _number(self, state: State, key: str, version: str) -> int | None:
        if version and version == state.version:
            return state.number
        if version in self._others:
            other = self._others[version]
        else:
            other = self._db.execute("SELECT key, number FROM others WHERE version = ?", [version]).fetchone()
        return other[1] if other and other[0] == key else None

    def _flush(self, most: int | None = None) -> None:
        self._flushed_state.cache_clear()
        states = [(key, _waits_until(state), state.encode()) for key, state in _take(self._states, most)]
        self._db.executemany(_PUT["states"], states)
        others = _take(self._others, most and 2 * most)
        self._db.executemany(_PUT["others"], [(version, *other) for version, other in others if other])
        gone = [(version,) for version, other in others if not other]
        self._db.executemany("DELETE FROM others WHERE version = ?", gone)


def checksum(id: str, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(id.encode()))


def _cut(row: tuple[str, int, str], prefixes: Prefixes) -> tuple[str, int, str]:
    """Cancels by prefix are applied to a snapshot's states, so that it need not carry them for ever."""
    if not (cut := prefixes.cut(row[0])):
        return row
    state = after_cut(State.decode(row[2]), cut)
    return row[0], _waits_until(state), state.encode()


def _waits_until(state: State) -> int:
    if state.version and not state.id:  # Its due time is unknown, so it may wait for the longest delay.
        with suppress(ValueError):
            return began_ms(state.version) + MAX_KEYED_DELAY_MS
    return state.due_ms


def _take(changes: dict[str, T], most: int | None) -> list[tuple[str, T]]:
    return [changes.popitem() for _ in range(min(len(changes), most or len(changes)))]


def _parts(table: str, rows: Iterator[Any]) -> Iterator[Part]:
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        yield table, some
