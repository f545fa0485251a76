"""Counting messages, by ranges of the index by time."""

from collections.abc import Sequence
from itertools import chain, pairwise

from mqdelay._contract.admin import TIME_LEFT_BOUNDS_MS, GroupStats
from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.store import UNATTENDED_MS, StoreCounts
from mqdelay.backends.sql.database import Database, Statement

_SMALLEST_ESTIMATE = 10_000
_FOREVER_MS = 10**15
_BAND_EDGES_MS = (0, *TIME_LEFT_BOUNDS_MS[:-1], _FOREVER_MS)
_BANDS = list(zip(TIME_LEFT_BOUNDS_MS, pairwise(_BAND_EDGES_MS), strict=True))


async def count_messages(db: Database, inboxes: Sequence[Inbox], estimate: bool) -> StoreCounts:
    uncopied = [Inbox("", topic) for topic in await db.topics_in(db.messages)]
    if not uncopied and not inboxes:
        return StoreCounts()
    estimates = await _estimate_large_bands(db) if estimate else {}
    lines = [*uncopied, *inboxes]
    statements = [_waiting(db, lines, list(estimates)), _parked(db, lines), _groups(db)]
    waiting, parked, groups = await db.run(statements, "read")
    waiting += [(topic, bound, count) for (topic, bound), count in estimates.items()]
    return StoreCounts(waiting, dict(parked), [GroupStats(*row) for row in groups], bool(estimates))


async def _estimate_large_bands(db: Database) -> dict[tuple[str, int], int]:
    """By topic and bound. A sample says little about the small ones, and those are quick to count."""
    if not (sample := await db.sample()):
        return {}
    clause, share = sample
    bands = " ".join(f"WHEN wake_ms <= @now + {end} THEN {bound}" for bound, (_, end) in _BANDS)
    # Without the subqueries, PostgreSQL would work out the time again for each row and band.
    band = f"CASE {bands} END".replace("@now", "(SELECT @now)")
    rows = await db.read(
        f"""SELECT topic, {band}, count(*) FROM {db.messages} {clause}
            WHERE wake_ms > (SELECT @now) AND lease IS NULL GROUP BY 1, 2"""
    )
    return {(topic, bound): round(n / share) for topic, bound, n in rows if n / share >= _SMALLEST_ESTIMATE}


def _waiting(db: Database, lines: Sequence[Inbox], skipped: Sequence[tuple[str, int]]) -> Statement:
    bands = ",".join(f"({bound}, {start}, {end})" for bound, (start, end) in _BANDS)
    names = ["", *(f"{topic} {bound}" for topic, bound in skipped)]
    # What no group has yet is never leased, and saying so lets SQLite count it from the index alone.
    return Statement(
        f"""SELECT line.column2, band.column1, (
                SELECT count(*) FROM {db.messages}
                WHERE topic = line.column2 AND group_name = line.column1 AND dead = 0
                    AND wake_ms > @now + band.column2 AND wake_ms <= @now + band.column3
                    AND (group_name = '' OR lease IS NULL))
            FROM {_values(lines)} AS line CROSS JOIN (VALUES {bands}) AS band
            WHERE line.column2 || ' ' || band.column1 NOT IN ({",".join("?" * len(names))})""",
        [*chain(*lines), *names],
    )


def _parked(db: Database, lines: Sequence[Inbox]) -> Statement:
    return Statement(
        f"""SELECT line.column2, (
                SELECT count(*) FROM {db.messages}
                WHERE topic = line.column2 AND group_name = '' AND dead = 0 AND wake_ms <= @now)
            FROM {_values(lines)} AS line WHERE line.column2 NOT IN (SELECT topic FROM {db.inboxes})""",
        list(chain(*lines)),
    )


def _groups(db: Database) -> Statement:
    count = f"SELECT count(*) FROM {db.messages} AS m WHERE m.topic = i.topic"
    live = f"{count} AND m.group_name = i.group_name AND dead = 0"
    held = f"{live} AND wake_ms > @now AND lease IS NOT NULL"

    def ready(for_ms: int) -> str:
        uncopied = f"{count} AND m.group_name = '' AND dead = 0"
        return f"({uncopied} AND wake_ms <= @now - {for_ms}) + ({live} AND wake_ms <= @now - {for_ms})"

    return Statement(f"""
        SELECT group_name, topic,
            {ready(0)},
            ({count} AND m.group_name = i.group_name AND dead = 1),
            CASE WHEN ({ready(UNATTENDED_MS)}) > 0 AND ({held}) = 0 THEN 0 END
        FROM {db.inboxes} AS i""")


def _values(lines: Sequence[Inbox]) -> str:
    return f"(VALUES {','.join('(?, ?)' for _ in lines)})"
