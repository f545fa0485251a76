"""What a stretch of a key stream says about each version."""

import sqlite3
from collections.abc import Sequence

BEGIN, COMMIT, CANCEL, MARK = "begin", "commit", "cancel", "mark"
MAX_RECORDS_PER_MESSAGE = 1000

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -32000;
    CREATE TABLE places (version TEXT PRIMARY KEY, place INTEGER) WITHOUT ROWID;
    CREATE TABLE floors (key TEXT PRIMARY KEY, place INTEGER) WITHOUT ROWID;
"""
# A record that was sent twice keeps its first place.
_TAKE_PLACE = "INSERT OR IGNORE INTO places VALUES (?, ?)"
_RAISE_FLOOR = """
    INSERT INTO floors SELECT ?, place FROM places WHERE version = ?
    ON CONFLICT (key) DO UPDATE SET place = max(place, excluded.place)
"""
_IS_CURRENT = (
    "SELECT place >= coalesce((SELECT place FROM floors WHERE key = ?), 0) FROM places WHERE version = ?"
)


class KeyIndex:
    """A version has the place where it began. A commit withdraws the key's versions before that place.

    A cancel is a version that begins and commits at once, and has no message. The index is a nameless
    SQLite database, which spills to a temporary file rather than grow in memory.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self._places: list[tuple[str, int]] = []
        self._commits: list[tuple[str, str]] = []

    def add(self, offset: int, records: Sequence[tuple[str, str, str]]) -> None:
        for place, (kind, key, version) in enumerate(records, offset * MAX_RECORDS_PER_MESSAGE):
            if kind in (BEGIN, CANCEL):
                self._places.append((version, place))
            if kind in (COMMIT, CANCEL):
                self._commits.append((key, version))
        if len(self._places) + len(self._commits) >= MAX_RECORDS_PER_MESSAGE:
            self._flush()

    def is_current(self, key: str, version: str) -> bool | None:
        """None if the version did not begin in this stretch."""
        if self._places or self._commits:
            self._flush()
        row = self._db.execute(_IS_CURRENT, (key, version)).fetchone()
        return None if row is None else bool(row[0])

    def close(self) -> None:
        self._db.close()

    def _flush(self) -> None:
        self._db.executemany(_TAKE_PLACE, self._places)
        self._db.executemany(_RAISE_FLOOR, self._commits)
        self._places, self._commits = [], []
