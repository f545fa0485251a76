"""What `mqdelay doctor --outbox` finds."""

from contextlib import suppress

from mqdelay._contract.admin import Finding
from mqdelay._model.errors import ConfigurationError, MqdelayError
from mqdelay.backends.sql.statements import MissingTable
from mqdelay.outbox._source import Source
from mqdelay.outbox._table import NEVER_MS

_ROWS_SHOWN = 5
_LONGEST_WAIT_MS = 60_000


async def examine(source: Source) -> list[Finding]:
    try:
        namespaces, ours = await source.namespaces(), source.table.namespace
        findings = await _examine_own(source, ours in namespaces)
        # A relay that was given the wrong namespace has an empty table, and sees nothing wrong.
        for namespace in namespaces:
            with suppress(ConfigurationError):  # It is another user's.
                if namespace != ours:
                    findings += await _find_stuck(source, namespace)
    except MqdelayError as error:
        fix = "Check the outbox's URL, and that its database is up"
        return [Finding("fault", f"Cannot examine the outbox at {source.address}: {error}", fix)]
    return findings or [Finding("ok", f"The outbox at {source.address} has no refused or stuck row")]


async def find_unserved(source: Source) -> str | None:
    """Another namespace whose rows are stuck, and on which no relay has ever run."""
    for namespace in await source.namespaces():
        table = type(source.table)(namespace)
        with suppress(ConfigurationError, MissingTable):  # It is another user's, or half gone.
            if await source.read_info(table) is None and await _find_stuck(source, namespace):
                return namespace
    return None


async def _examine_own(source: Source, exists: bool) -> list[Finding]:
    table = source.table
    if await source.upgrade_statements():
        text = f"{source.address} has the outbox of an earlier release"
        return [Finding("fault", text, "Start a relay of this release, which upgrades it")]
    if not exists:
        fix = "Check the database and ?namespace=, or call Outbox(connection).create_table() in a migration"
        return [Finding("fault", f"{source.address} has no table {table.name}", fix)]
    backlog, findings = await source.backlog(), await _find_stuck(source, table.namespace)
    for claim in await source.refused_rows(_ROWS_SHOWN):
        text = f"The outbox cannot send {claim.row}, one of {backlog.refused:,} refused: {claim.error}"
        repair = (
            "Correct the row and set its next_try_ms to 0"
            if claim.until_ms == NEVER_MS
            else "Remove the cause"
        )
        fix = f"{repair}, or run DELETE FROM {table.name} WHERE ordinal = {claim.ordinal}"
        findings.append(Finding("fault", text, fix))
    return findings


async def _find_stuck(source: Source, namespace: str) -> list[Finding]:
    table = type(source.table)(namespace)
    if (wait_ms := await source.longest_wait_ms(table)) < _LONGEST_WAIT_MS:
        return []
    text = f"A row of {table.name} has waited {wait_ms // 1000:,} s for a relay"
    fix = f"Check that a relay runs on this database with ?namespace={namespace}, and read its log"
    return [Finding("fault", text, fix)]
