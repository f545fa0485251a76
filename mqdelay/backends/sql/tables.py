"""A namespace's tables: what they are, and how they are created and brought up to date."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from mqdelay._model.errors import ConfigurationError
from mqdelay.backends.leases.store import check_format
from mqdelay.backends.sql.database import Database
from mqdelay.backends.sql.statements import Connection, Statement

FORMAT_VERSION = 2

TABLES = {
    "messages": """(
        id {db.serial_type},
        topic TEXT NOT NULL,
        group_name TEXT NOT NULL DEFAULT '',
        dead INTEGER NOT NULL DEFAULT 0,
        wake_ms BIGINT NOT NULL,
        lease BIGINT,
        handouts INTEGER NOT NULL DEFAULT 0,
        topic_key TEXT,
        withdrawn INTEGER NOT NULL DEFAULT 0,
        record {db.bytes_type} NOT NULL
    ) {db.table_options}""",
    "controls": """(
        group_name TEXT NOT NULL,
        topic TEXT NOT NULL,
        kind TEXT NOT NULL,
        holder TEXT NOT NULL,
        end_ms BIGINT NOT NULL,
        PRIMARY KEY (group_name, topic, kind)
    )""",
    "inboxes": """(
        topic TEXT NOT NULL,
        group_name TEXT NOT NULL,
        since_ms BIGINT NOT NULL,
        PRIMARY KEY (topic, group_name)
    )""",
    "keys": """(
        topic_key TEXT PRIMARY KEY,
        expires_ms BIGINT NOT NULL,
        topic TEXT NOT NULL DEFAULT '',
        due_ms BIGINT NOT NULL DEFAULT 0,
        state TEXT NOT NULL DEFAULT ''
    )""",
    "prefixes": "(version BIGINT NOT NULL, topic_key TEXT NOT NULL, PRIMARY KEY (version, topic_key))",
    "schema": "(namespace TEXT PRIMARY KEY, version INTEGER NOT NULL, identity TEXT NOT NULL)",
}
INDEXES = {
    "bytime": "{db.messages} (topic, group_name, dead, wake_ms, id)",
    "bykey": "{db.messages} (topic_key {db.byte_index}) WHERE topic_key IS NOT NULL",
    "byexpiry": "{db.keys} (expires_ms)",
    "bydue": "{db.keys} (topic, due_ms, topic_key)",
}
FORMER_TABLES = ("entries", "holds")
"""Format 1 had these beside `keys`, except in release 0.1.0."""
NAMES = (*TABLES, *INDEXES, *FORMER_TABLES)

_log = logging.getLogger("mqdelay")


@dataclass(frozen=True, slots=True)
class Found:
    """What a database's catalog shows of a namespace."""

    present: set[str]
    """Some of `NAMES`."""
    marker: str
    """Where the `schema` table is now, if it is present."""
    placing: list[Statement]
    """Makes a place for the tables, and moves those that are elsewhere into it."""
    granting: Sequence[Statement] = ()
    """Lets those who use the tables that are present use the others too, once they are created."""


def upgrade_from_1(db: Database, present: set[str]) -> list[Statement]:
    """Each key's rows become one state. Tables are altered, not replaced, so that they keep their grants."""
    entries, holds = map(db.table, FORMER_TABLES)
    own_key = f"topic_key = {db.keys}.topic_key"
    texts = [
        f"ALTER TABLE {db.keys} ADD COLUMN topic TEXT NOT NULL DEFAULT ''",
        f"ALTER TABLE {db.keys} ADD COLUMN due_ms BIGINT NOT NULL DEFAULT 0",
        f"ALTER TABLE {db.keys} ADD COLUMN state TEXT NOT NULL DEFAULT ''",
    ]
    # A colon in a statement's text would be taken for the name of a value.
    record, values = (
        ":mark || first_version || ' ' || last_version || ' ' || lowest_current || ' 0 '",
        {"mark": "1:"},
    )
    fill = f"UPDATE {db.keys} SET state = {record} || '0 0   '"
    statements = [*map(Statement, texts), Statement(fill, values)]
    texts = []
    if present.issuperset(FORMER_TABLES):
        held = f"SELECT {db.join_texts}(version || :colon || until_ms, ',') FROM {holds} WHERE {own_key}"
        fill = f"""UPDATE {db.keys} SET topic = e.topic, due_ms = e.due_ms, state = {record}
            || e.version || ' ' || e.due_ms || ' ' || coalesce(({held}), '') || '  ' || e.message_id
            FROM {entries} AS e WHERE e.{own_key}"""
        statements += [
            Statement(f'CREATE INDEX "{db.namespace}_upgrading" ON {holds} (topic_key)'),
            Statement(fill, {**values, "colon": ":"}),
        ]
        texts += [
            f"DROP INDEX {db.table('upgrading')}",
            f"DROP TABLE {entries}",
            f"DELETE FROM {holds}",
            f"ALTER TABLE {holds} DROP COLUMN until_ms",
            f"DROP TABLE {db.prefixes}",
            f'ALTER TABLE {holds} RENAME TO "{db.namespace}_prefixes"',
        ]
    texts += (
        f"ALTER TABLE {db.keys} DROP COLUMN {name}"
        for name in ("first_version", "last_version", "lowest_current")
    )
    return [*statements, *map(Statement, texts), _create(db, "bydue")]


async def prepare(db: Database, connection: Connection, found: Found) -> None:
    """Changes only what is missing or old, so a user with no right to create tables can use them."""
    version = await _read_version(db, connection, found)
    missing = [name for name in (*TABLES, *INDEXES) if name not in found.present]
    if version == FORMAT_VERSION and not missing and not found.placing:
        return
    has_old_keys = version == 1 and "keys" in found.present
    if has_old_keys and "bydue" in missing:
        missing.remove("bydue")
    statements = [*db.lock([""]), *found.placing, *(_create(db, name) for name in missing)]
    statements += found.granting
    if version is None:
        stamp = (db.namespace, FORMAT_VERSION, secrets.token_hex(8))
        statements.append(
            Statement(
                f"INSERT INTO {db.schema} SELECT ?, ?, ? WHERE NOT EXISTS (SELECT 1 FROM {db.schema})", stamp
            )
        )
    elif version == 1:
        # If another process has just upgraded, this breaks the primary key, and the caller looks again.
        statements.append(Statement(f"INSERT INTO {db.schema} SELECT * FROM {db.schema} WHERE version > 1"))
        statements += upgrade_from_1(db, found.present) if has_old_keys else []
        if db.byte_index:  # Format 1 had it in the database's collation, where a prefix is no range.
            statements += [Statement(f"DROP INDEX {db.table('bykey')}"), _create(db, "bykey")]
        statements.append(Statement(f"UPDATE {db.schema} SET version = 2"))
    try:
        await connection.run(statements, "durable")
    except ConfigurationError as error:
        raise ConfigurationError(f"{error}{db.advice_on_rights()}") from None
    if version == FORMAT_VERSION and missing:
        names = ", ".join(f"{db.namespace}_{name}" for name in missing)
        _log.warning("%s had lost %s: created again. What a dropped table held is gone", db.address, names)


async def _read_version(db: Database, connection: Connection, found: Found) -> int | None:
    if "schema" not in found.present:
        return None
    [rows] = await connection.run([Statement(f"SELECT version, namespace FROM {found.marker}")], "read")
    if not rows:
        return None
    version, namespace = rows[0]
    check_format(version, FORMAT_VERSION, db.address)
    if namespace != db.namespace:
        raise ConfigurationError(
            f"{db.address} cannot tell namespace {db.namespace!r} from {namespace!r}: choose another"
        )
    return int(version)


def _create(db: Database, name: str) -> Statement:
    if name in TABLES:
        return Statement(f"CREATE TABLE IF NOT EXISTS {db.table(name)} {TABLES[name].format(db=db)}")
    return Statement(f'CREATE INDEX IF NOT EXISTS "{db.namespace}_{name}" ON {INDEXES[name].format(db=db)}')
