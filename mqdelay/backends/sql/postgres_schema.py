"""The schema that holds the tables on PostgreSQL.

It is a schema of our own, because migration tools drop the tables that they do not know from the
application's. Statements always name it, so the search path decides nothing. Format 1 followed the search
path, so its tables can be in any schema.
"""

import re
from collections import defaultdict
from dataclasses import replace

from mqdelay._contract.address import Address
from mqdelay._model.errors import ConfigurationError
from mqdelay.backends.sql.statements import Connection, Statement
from mqdelay.backends.sql.tables import FORMAT_VERSION, FORMER_TABLES, NAMES, TABLES, Found

_DEFAULT = "mqdelay"
_LONGEST_NAME_BYTES = 63
_READ_FIRST_BY_FORMAT_1 = ("schema", "entries", "holds")


class Schema:
    def __init__(self, address: Address, namespace: str) -> None:
        chosen = address.take("schema")
        if chosen is not None and not 0 < len(chosen.encode()) <= _LONGEST_NAME_BYTES:
            raise ConfigurationError(f"?schema= takes a name of 1 to {_LONGEST_NAME_BYTES} bytes")
        self.name = chosen or _DEFAULT
        self.is_chosen = chosen is not None
        self._address = address
        self._namespace = namespace
        # A stray set of tables keeps a process from starting, but does not stop one that is running.
        self._is_settled = self.is_chosen

    def table(self, name: str, schema: str | None = None) -> str:
        return f'{_quote(schema or self.name)}."{self._namespace}_{name}"'

    async def find_tables(self, connection: Connection) -> Found:
        names = [f"{self._namespace}_{name}" for name in NAMES]
        objects, schemas = await connection.run(
            [
                Statement(
                    """SELECT nspname, relname, relkind = 'v' FROM pg_catalog.pg_class
                        JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
                        WHERE relname = ANY(CAST(? AS NAME[])) AND relpersistence <> 't'""",
                    [names],
                ),
                Statement(
                    """SELECT nspname, has_schema_privilege(oid, 'CREATE'),
                            nspname IN (current_schema(), 'public')
                        FROM pg_catalog.pg_namespace"""
                ),
            ],
            "read",
        )
        present: defaultdict[str, set[str]] = defaultdict(set)
        views: defaultdict[str, set[str]] = defaultdict(set)
        for schema, name, is_view in objects:
            (views if is_view else present)[schema].add(name.removeprefix(f"{self._namespace}_"))
        # An application may have a `shop_messages` of its own, but hardly one of these.
        homes = sorted(schema for schema, found in present.items() if found & {"schema", "bytime"})
        if self.name in homes and (self._is_settled or len(homes) == 1):
            self._is_settled = True
            return Found(present[self.name], self.table("schema"), [])
        if len(homes) > 1:
            raise ConfigurationError(
                f"{self._address} has tables of namespace {self._namespace!r} in several schemas: "
                f"{', '.join(homes)}. Name one with ?schema= in the URL, and drop each other set once "
                "a worker has emptied it"
            )

        placing = [Statement(f"DROP VIEW {self.table(name)}") for name in views[self.name]]
        if not any(schema == self.name for schema, *_ in schemas):
            # As with `public`, each table's own grants then decide who can use it.
            placing.append(Statement(f"CREATE SCHEMA {_quote(self.name)}"))
            placing.append(Statement(f"GRANT USAGE ON SCHEMA {_quote(self.name)} TO PUBLIC"))
        home = homes[0] if homes else self.name
        found = Found(present[home], self.table("schema", home), placing)
        if homes:
            await self._check_movable(connection, found, home)
            placing += (
                Statement(f"ALTER TABLE {self.table(name, home)} SET SCHEMA {_quote(self.name)}")
                for name in (*TABLES, *FORMER_TABLES)
                if name in found.present
            )
            del present[home]
        for schema, may_create, is_searched in schemas:
            if may_create and schema != self.name and (is_searched or schema == home):
                placing += self._signposts(schema, taken=present[schema] | views[schema])
        return replace(found, granting=await self._copy_grants(connection, found, home))

    async def _copy_grants(self, connection: Connection, found: Found, home: str) -> list[Statement]:
        """A table that is new in this format gets the grants of `keys`, which every format has."""
        held = Statement(
            """SELECT privilege_type, rolname FROM pg_catalog.pg_class
                JOIN pg_catalog.pg_namespace AS n ON n.oid = relnamespace
                CROSS JOIN aclexplode(COALESCE(relacl, acldefault('r', relowner)))
                LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = grantee
                WHERE nspname = ? AND relname = ?""",
            [home, f"{self._namespace}_keys"],
        )
        [grants] = await connection.run([held], "read")
        return [
            Statement(f"GRANT {right} ON {self.table(name)} TO {_quote(role) if role else 'PUBLIC'}")
            for name in TABLES
            if name not in found.present
            for right, role in grants
        ]

    async def _check_movable(self, connection: Connection, found: Found, home: str) -> None:
        """Tables of today's format are where another process's URL says that they are."""
        # If another process has just moved them, this fails on its signpost, which has no `identity`.
        newer = Statement(f"SELECT identity FROM {found.marker} WHERE version > 1")
        if "schema" in found.present and (await connection.run([newer], "read"))[0]:
            raise ConfigurationError(
                f"{self._address} keeps namespace {self._namespace!r} in the schema {home!r}, not in "
                f"{self.name!r}: give every URL ?schema={home}, or use another ?namespace="
            )

    def _signposts(self, schema: str, taken: set[str]) -> list[Statement]:
        """Views that tell a process of format 1 to upgrade. Without them it would make tables of its own."""
        row = f"SELECT {FORMAT_VERSION} AS version, CAST('{self._namespace}' AS TEXT) AS namespace"
        views = [self.table(name, schema) for name in _READ_FIRST_BY_FORMAT_1 if name not in taken]
        return [
            Statement(text)
            for view in views
            for text in (f"CREATE VIEW {view} AS {row}", f"GRANT SELECT ON {view} TO PUBLIC")
        ]


def _quote(name: str) -> str:
    """Also hides the characters that mark a value in a `Statement`."""
    escaped = re.sub(r'["\\%?:@]', lambda special: f"\\{ord(special[0]):04x}", name)
    return f'"{name}"' if escaped == name else f'U&"{escaped}"'
