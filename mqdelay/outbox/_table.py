"""The outbox's two tables: their names and definitions in each database, and the upgrade from format 1.

docs/how-to/outbox.md has the columns that other languages write. The others are:

    first_due_ms, written_ms   The time that was asked for, if that had passed, and when the row was written
    ordinal                    Orders a key's operations. On PostgreSQL a trigger renumbers them at commit
    next_try_ms                Until when a relay has claimed or postponed the row
    failures, error, refused   How often sending failed, why, and 1 if the row is malformed or was refused

The first `create_table()`, write or relay moves format 1's rows here in one transaction, and drops the old
table. On PostgreSQL it does so for every schema and copies the grants, so it must own those tables and run
under READ COMMITTED. The view `mqdelay_outbox_version` then makes older releases stop with "upgrade mqdelay".
If an old writer later makes a table in a new schema, a running relay takes that over within a minute.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from mqdelay._model.errors import ConfigurationError
from mqdelay._model.limits import MAX_DELAY_MS, check_namespace
from mqdelay.outbox._rows import Row

VERSION = 2
SCHEMA = "mqdelay"
_MERGE = "mqdelay.merge_outboxes"
NEVER_MS = 2**62
"""The `next_try_ms` of a row that is set aside. No relay claims it, and it affects no other row."""

# The values of the column `effect`, which lets one index find a key's rows of each kind.
REPLACES, FOLLOWS, SPANS = 1, 2, 3
KEY_ORDER = ("topic", "message_key", "effect", "ordinal")


class Info(NamedTuple):
    """The one row of the second table. The relay writes there what its backend can take."""

    version: int = VERSION
    max_delay_ms: int = MAX_DELAY_MS
    max_keyed_delay_ms: int = MAX_DELAY_MS
    keys_refusal: str | None = None


class Table(ABC):
    _quoted: ClassVar[str] = '"{}"'
    _schema: ClassVar[str] = ""
    _serial: ClassVar[str]
    _exact_text: ClassVar[str]
    """A type that is compared byte for byte."""
    _text: ClassVar[str] = "TEXT"
    _bytes: ClassVar[str]
    now_ms: ClassVar[str]

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.bare_name = f"{check_namespace(namespace)}_outbox"
        self.name = self._schema + self._named("")
        self.info = self._schema + self._named("_info")
        self.key_index = self._named("_bykey")
        self.span_index = self._named("_spans")
        self.insert = f"INSERT INTO {self.name} ({', '.join(Row._fields)}) VALUES"
        self.read_info = f"SELECT * FROM {self.info}"

    @abstractmethod
    def create(self) -> list[str]:
        """Statements that make whatever is missing, and are safe to run again."""

    def insert_marker(self, id: str) -> str:
        return f"""INSERT INTO {self.name} (operation, topic, id, next_try_ms)
            VALUES ('marker', '', '{id}', {NEVER_MS})"""

    def check(self, version: int) -> None:
        if version > VERSION:
            raise ConfigurationError(
                f"table {self.name} has version {version}, and this release knows up to {VERSION}: "
                "upgrade mqdelay"
            )

    def _named(self, suffix: str) -> str:
        return self._quoted.format(self.bare_name + suffix)

    def _create_table(self, constraints: str = "") -> str:
        # Format 1 had `seq` and `key`. So no statement of an old process can touch a row of this table.
        return f"""CREATE TABLE IF NOT EXISTS {self.name} (
            ordinal {self._serial},
            operation {self._exact_text} NOT NULL DEFAULT 'publish',
            topic {self._exact_text} NOT NULL,
            message_key {self._exact_text},
            written_ms BIGINT NOT NULL DEFAULT ({self.now_ms}),
            due_ms BIGINT,
            id {self._exact_text},
            first_due_ms BIGINT,
            expires_ms BIGINT,
            content_type {self._text},
            headers {self._text},
            body {self._bytes},
            next_try_ms BIGINT NOT NULL DEFAULT 0,
            failures INTEGER NOT NULL DEFAULT 0,
            refused SMALLINT NOT NULL DEFAULT 0,
            error {self._text},
            effect SMALLINT GENERATED ALWAYS AS (CASE
                WHEN next_try_ms = {NEVER_MS} THEN 0
                WHEN operation IN ('publish', 'cancel') THEN {REPLACES}
                WHEN operation IN ('keep', 'reschedule') THEN {FOLLOWS}
                WHEN operation = 'cancel-prefix' THEN {SPANS}
                ELSE 0 END) STORED{constraints}
        )"""

    def _create_indexes(self) -> list[str]:
        return [
            f"CREATE INDEX IF NOT EXISTS {self._named('_next')} ON {self.name} (next_try_ms, ordinal)",
            f"""CREATE INDEX IF NOT EXISTS {self.key_index}
            ON {self.name} ({", ".join(KEY_ORDER)}) WHERE message_key IS NOT NULL""",
            f"CREATE INDEX IF NOT EXISTS {self.span_index} ON {self.name} (effect) WHERE effect = {SPANS}",
        ]

    def _create_info(self) -> str:
        return f"""CREATE TABLE IF NOT EXISTS {self.info} (
            version INTEGER NOT NULL PRIMARY KEY,
            max_delay_ms BIGINT NOT NULL,
            max_keyed_delay_ms BIGINT NOT NULL,
            keys_refusal {self._text}
        )"""

    def _copy_format_1(self, headers: str, option: Callable[[str], str], created_ms: str) -> str:
        """Lacks the old table's name and the order. A row keeps its claim, since it may be on its way."""
        return f"""INSERT INTO {self.name} ({", ".join(Row._fields)}, next_try_ms, failures, error)
            SELECT operation, replace(topic, ' keep', ''), key,
                coalesce({option("written_ms")}, {created_ms}),
                due_ms, id, {option("first_due_ms")}, {option("expires_ms")}, content_type, {headers}, body,
                next_try_ms, failures, error
            FROM """


_OLD_OPERATIONS = " WHERE operation IN ('publish', 'keep', 'cancel') ORDER BY seq"
# Processes of format 1 read this view before they write or claim, and say "upgrade mqdelay".
_OLD_VERSION_VIEW = f" AS SELECT {VERSION} AS version"


class SQLiteTable(Table):
    _serial = "INTEGER PRIMARY KEY AUTOINCREMENT"
    _exact_text = "TEXT"
    _bytes = "BLOB"
    now_ms = "CAST((julianday('now') - 2440587.5) * 86400000 AS INTEGER)"

    @property
    def find_old(self) -> str:
        return f"SELECT 1 FROM pragma_table_info('{self.bare_name}') WHERE name = 'seq'"

    def create(self) -> list[str]:
        view = f"CREATE VIEW IF NOT EXISTS {self._named('_version')}{_OLD_VERSION_VIEW}"
        return [self._create_table(), *self._create_indexes(), self._create_info(), view]

    def upgrade(self) -> list[str]:
        old, line_end = self._named("_v1"), "instr(headers || char(10), char(10))"
        copy = self._copy_format_1(
            f"substr(headers, 1, {line_end} - 1)",
            lambda name: f"json_extract(nullif(substr(headers, {line_end}), ''), '$.{name}')",
            self.now_ms.replace("'now'", "created_at"),
        )
        return [
            f"CREATE TABLE {old} AS SELECT * FROM {self.name}",
            f"DROP TABLE {self.name}",
            f"DROP VIEW IF EXISTS {self._named('_version')}",
            *self.create(),
            copy + old + _OLD_OPERATIONS,
            f"DROP TABLE {old}",
        ]


class MySQLTable(Table):
    _quoted = "`{}`"
    _serial = "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY"
    # One byte too long, so that a server that is not strict cannot cut a bad value down to a good one.
    _exact_text = "VARBINARY(256)"
    _text = "MEDIUMTEXT"
    _bytes = "MEDIUMBLOB"
    now_ms = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', UTC_TIMESTAMP(6)) DIV 1000"

    def create(self) -> list[str]:
        indexes = f""",
            INDEX {self._named("_next")} (next_try_ms, ordinal),
            INDEX {self.span_index} (effect),
            INDEX {self.key_index} ({", ".join(KEY_ORDER)})"""
        options = " ENGINE = InnoDB CHARACTER SET = utf8mb4"
        return [self._create_table(indexes) + options, self._create_info() + options]


class PostgresTable(Table):
    """In a schema of its own, where no `search_path` moves it and Alembic does not look."""

    _schema = f"{SCHEMA}."
    _serial = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"
    _exact_text = 'TEXT COLLATE "C"'
    _bytes = "BYTEA"
    now_ms = "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS BIGINT)"

    @property
    def is_usable(self) -> str:
        """A query. Asking the tables themselves would abort the transaction if they are not there."""
        return f"""SELECT CASE WHEN has_schema_privilege(to_regnamespace('{SCHEMA}'), 'USAGE')
            THEN to_regclass('{self.name}') IS NOT NULL AND to_regclass('{self.info}') IS NOT NULL END"""

    @property
    def find_old(self) -> str:
        """Format 1 had a table in each writer's schema. One that this user may not use is not ours."""
        return f"""SELECT CAST(CAST(relnamespace AS regnamespace) AS text) || '.' AS place,
                coalesce(relacl, acldefault('r', relowner)) AS rights,
                pg_table_is_visible(pg_class.oid) AS is_on_path
            FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid AND attname = 'seq'
            WHERE relname = '{self.bare_name}' AND relkind = 'r' AND relpersistence <> 't'
                AND has_table_privilege(pg_class.oid, 'INSERT, DELETE')"""

    def create(self) -> list[str]:
        """One statement, which upgrades too. So a printed migration does all that a live one does."""
        definitions = ";\n            ".join([self._create_table(), *self._create_indexes()])
        return [
            f"""DO $create$
        DECLARE
            old record; permit record; place text; places text[] = CAST(ARRAY[] AS text[]);
            rights aclitem[]; grantee text; is_new boolean;
        BEGIN
            PERFORM pg_advisory_xact_lock(hashtext('{self.name}'));
            IF to_regnamespace('{SCHEMA}') IS NULL THEN
                BEGIN
                    CREATE SCHEMA {SCHEMA};
                    GRANT USAGE ON SCHEMA {SCHEMA} TO PUBLIC;
                EXCEPTION WHEN unique_violation OR duplicate_schema THEN NULL;
                END;
            END IF;
            {self._refuse_others_tables()}
            {self._retire_old()}
            {self._create_info()};
            is_new = to_regclass('{self.name}') IS NULL;
            IF is_new THEN
            {definitions};
            END IF;
            {self._take_over_old()}
            IF is_new THEN
            {self._create_trigger()}
            END IF;
        END $create$"""
        ]

    def _refuse_others_tables(self) -> str:
        """Nothing tells a tenant's table from that of an application with another backend, but its owner."""
        return f"""place = (SELECT min(one.place) FROM ({self.find_old}) AS one WHERE NOT is_on_path);
            IF place IS NOT NULL AND to_regclass('{self.info}') IS NULL
                AND current_setting('{_MERGE}', true) IS DISTINCT FROM 'on' THEN
                RAISE insufficient_privilege USING MESSAGE =
                    'it would take over ' || place || '{self.bare_name}, which is off the search path. '
                    || 'If that belongs to another application, give this one a namespace of its own. '
                    || 'If it is yours, start the migration with SET {_MERGE} = on';
            END IF;"""

    def _retire_old(self) -> str:
        """Wait for the old processes' transactions, stop new ones, and free the names."""
        named = self._named
        return f"""FOR old IN {self.find_old} LOOP
                IF current_setting('transaction_isolation') <> 'read committed' THEN
                    RAISE insufficient_privilege USING MESSAGE =
                        'the rows of an earlier release can be moved only under READ COMMITTED';
                END IF;
                EXECUTE 'CREATE OR REPLACE VIEW ' || old.place || '{named("_version")}{_OLD_VERSION_VIEW}';
                EXECUTE 'ALTER TABLE ' || old.place || '{named("")} RENAME TO {named("_v1")}';
                EXECUTE 'DROP INDEX IF EXISTS ' || old.place || '{named("_next")}, '
                    || old.place || '{self.key_index}';
                EXECUTE 'DROP FUNCTION IF EXISTS ' || old.place || '{named("_commit")} CASCADE';
                places = places || old.place;
                rights = rights || old.rights;
            END LOOP;"""

    def _take_over_old(self) -> str:
        """Move their rows, and let those who could use them use the new tables.

        A user who may delete is a relay, which now also records its backend's limits.
        """
        old, options = self._named("_v1"), "CAST(nullif(split_part(headers, chr(10), 2), '') AS json)"
        copy = self._copy_format_1(
            "split_part(headers, chr(10), 1)",
            lambda name: f"CAST({options} ->> '{name}' AS BIGINT)",
            self.now_ms.replace("statement_timestamp()", "created_at"),
        )
        return f"""FOREACH place IN ARRAY places LOOP
                EXECUTE $sql${copy}$sql$ || place || $sql${old}{_OLD_OPERATIONS}$sql$;
                EXECUTE 'DROP TABLE ' || place || '{old}';
            END LOOP;
            FOR permit IN SELECT * FROM aclexplode(rights) LOOP
                grantee = coalesce(CAST(CAST(nullif(permit.grantee, 0) AS regrole) AS text), 'PUBLIC');
                EXECUTE 'GRANT ' || permit.privilege_type || ' ON {self.name}, {self.info} TO ' || grantee;
                IF permit.privilege_type = 'DELETE' THEN
                    EXECUTE 'GRANT INSERT ON {self.info} TO ' || grantee;
                END IF;
            END LOOP;"""

    def _create_trigger(self) -> str:
        # A sequence numbers rows as they are written, but the transaction that commits last must win.
        # So a keyed row is numbered again as it commits. Finding it by ctid takes no predicate lock,
        # which would make SERIALIZABLE callers fail each other.
        on_commit = self._named("_commit")
        return f"""CREATE OR REPLACE FUNCTION {self._schema}{on_commit}() RETURNS trigger
            LANGUAGE plpgsql SET enable_seqscan = off AS $commit$
            BEGIN
                IF NEW.message_key IS NOT NULL THEN
                    EXECUTE 'UPDATE {self.name} SET ordinal = DEFAULT WHERE ctid = $1' USING NEW.ctid;
                END IF;
                PERFORM pg_notify('{self.bare_name}', 'committed 0');
                RETURN NULL;
            END $commit$;
            CREATE CONSTRAINT TRIGGER {on_commit} AFTER INSERT ON {self.name}
            DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {self._schema}{on_commit}();"""


TABLES: dict[str, type[Table]] = {
    "postgresql": PostgresTable,
    "mysql": MySQLTable,
    "mariadb": MySQLTable,
    "sqlite": SQLiteTable,
}
"""By the name that SQLAlchemy and Django give the database."""
