"""Records as a key stream holds them. Each is a kind, a key, and a version with any details.

A stream's message is a JSON list of records, and a record is three strings: `[kind, key, "version details"]`.

    begin                        Before a keyed message. It fixes the version's place. Only the first counts
    commit                       Once the message is confirmed. It withdraws the versions that began earlier
    describe   due id            With each commit. It makes this the message that look-ups find
    offer      due now id        For `replace=False`: the same, unless the key's message is due after `now`
    postpone   due               Workers hold the version until then. 10^15 withdraws the loser of an offer
    move       due               Once a postpone is confirmed in time. Look-ups show the new time
    cancel                       Withdraws every earlier version
    cancel-prefix                The same, for every key that starts with the text in the key's place

A version is the writer's time in milliseconds as 11 hex digits, and then 16 that count up from a random
number. The published message carries it as `mqdelay-key-version: stream/<version>`.

A stream message's id is `<writer>:<count>`. A reader skips one whose count is not above that writer's last,
so one that was sent twice counts once. With any other id, it skips only an exact copy of a recent message.

A periodic job's ticks can come every second, so their records go to a short stream of their own. A tick
that outlives its records still runs, once.
"""

import re
from collections.abc import Iterator
from typing import TypeAlias

from pydantic_core import SchemaValidator, core_schema

from mqdelay._contract.ledger import Record

Written: TypeAlias = tuple[str, str, str]

MAX_RECORDS_PER_MESSAGE = 1000
MARK: Written = ("mark", "", "")
"""It changes no key. A client that reads its own mark has read all that was confirmed before it."""

_TIME = " ([0-9]{1,16})"
_DESCRIBED = re.compile(f"([0-9a-f]+){_TIME} (.+)", re.DOTALL)
_OFFERED = re.compile(f"([0-9a-f]+){_TIME}{_TIME} (.+)", re.DOTALL)
_TIMED = re.compile(f"([0-9a-f]+){_TIME}")
_MESSAGE = SchemaValidator(
    core_schema.list_schema(
        core_schema.tuple_schema([core_schema.str_schema()] * 3), max_length=MAX_RECORDS_PER_MESSAGE
    )
)


def encode(record: Record) -> tuple[Written, ...]:
    kind, key, version, id, due_ms, now_ms = record
    if kind == "commit":
        return (kind, key, version), ("describe", key, f"{version} {due_ms} {id}")
    if kind == "offer":
        return ((kind, key, f"{version} {due_ms} {now_ms} {id}"),)
    return ((kind, key, f"{version} {due_ms}" if kind in ("postpone", "move") else version),)


def decode(body: bytes) -> Iterator[tuple[int, Record]]:
    """A message's records but for marks, each with its position. Raises pydantic's `ValidationError`."""
    written = _MESSAGE.validate_json(body)
    for index, (kind, key, text) in enumerate(written):
        if kind in ("begin", "cancel", "cancel-prefix"):
            yield index, Record(kind, key, text)
        elif kind == "commit":  # Release 0.1.0 wrote it with no `describe`.
            following = written[index + 1] if index + 1 < len(written) else MARK
            if following[0] != "describe" and " " not in text:
                yield index, Record(kind, key, text)
        elif kind == "describe" and (found := _DESCRIBED.fullmatch(text)):
            yield index, Record("commit", key, found[1], found[3], int(found[2]))
        elif kind == "offer" and (found := _OFFERED.fullmatch(text)):
            yield index, Record(kind, key, found[1], found[4], int(found[2]), int(found[3]))
        elif kind in ("postpone", "move") and (found := _TIMED.fullmatch(text)):
            yield index, Record(kind, key, found[1], "", int(found[2]))
