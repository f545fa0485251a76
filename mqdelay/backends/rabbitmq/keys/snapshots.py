"""Saving an index to a topic's stream of snapshots, and loading the newest that is whole.

A snapshot is a run of messages with the ids `<name> <index> <count>`. Those of two writers may be mixed.

Each message is zlib-compressed JSON, a list of `[table, rows]`:

    position   The last offset read, the CRC-32 of its id and body, and the latest due time that was left out
    writers    Each recent writer, and its last count
    prefixes   Each prefix that was cancelled, and the place of that record
    states     A key, its message's due time and its `State.encode()`, for what is waiting or was due lately
    others     A version that is not the latest: its name, key, number, whether it is unfinished, and due time

A record's place is its message's offset times 1,000, plus its position in the message, counted from 1.
"""

import asyncio
import logging
import re
import secrets
import sqlite3
import zlib
from collections.abc import Iterator

from pydantic_core import from_json, to_json

from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.log import Item, Log

_log = logging.getLogger("mqdelay")

_ID = re.compile(r"([0-9a-f]+) ([0-9]{1,9}) ([0-9]{1,9})")
_ROWS_PER_MESSAGE = 1000
_CLOCK_TOLERANCE_MS = 60_000


class _NoneStored(Unavailable):
    pass


class Snapshots:
    def __init__(self, log: Log, clock: Clock) -> None:
        self.rows = 0
        """In the latest one that was loaded or saved."""
        self._log = log
        self._clock = clock
        self._known: str | None = None
        self._is_refused = False

    async def load(self) -> KeyIndex | None:
        """None if there is none to use. Raises `Unavailable` if the connection is lost."""
        try:
            parts = await self._newest()
        except MqdelayError as error:
            connection = self._log.connector.connection
            if not (connection and connection.is_open):
                raise
            # This node may have no replica of that stream, and the records do not need it.
            _log.warning("Cannot read %s, so all the key records are read: %s", self._log.name, error)
            return None
        if not parts:
            return None
        index, self.rows = KeyIndex(self._clock), 0
        try:
            for part in parts:
                for table, rows in from_json(zlib.decompress(part)):
                    index.load((table, rows))
                    self.rows += len(rows)
                # A writer whose clock was ahead has left out messages that are still waiting.
                if index.forgotten_ms > self._clock.now_ms() + _CLOCK_TOLERANCE_MS:
                    raise ValueError("its writer's clock was ahead of this one")
                await asyncio.sleep(0)
        except BaseException as error:
            index.close()
            if not isinstance(error, ValueError | TypeError | KeyError | zlib.error | sqlite3.Error):
                raise
            _log.warning("Skipped the newest snapshot in %s: %s", self._log.name, error)
            return None
        return index

    async def is_wanted(self) -> bool:
        """False if another reader has saved one since this one last asked, or if none can be saved."""
        if self._is_refused or self._log.blocked_seconds() is not None:
            return False
        ends = [found for item in await self._last() if (found := _ID.fullmatch(item.id))]
        if not ends or ends[-1][1] == self._known or int(ends[-1][2]) + 1 < int(ends[-1][3]):
            return True
        self._known = ends[-1][1]
        return False

    async def pack(self, index: KeyIndex) -> list[bytes]:
        index.is_frozen = True
        try:
            packed, batch, rows, self.rows = [], [], 0, 0
            for part in index.export():
                batch.append(part)
                if (rows := rows + len(part[1])) >= _ROWS_PER_MESSAGE:
                    packed.append(zlib.compress(to_json(batch), 1))
                    batch, rows, self.rows = [], 0, self.rows + rows
                await asyncio.sleep(0)
            return [*packed, zlib.compress(to_json(batch), 1)]
        finally:
            index.is_frozen = False

    async def save(self, parts: list[bytes]) -> None:
        self._known = name = secrets.token_hex(8)
        try:
            for number, part in enumerate(parts):
                await self._log.append(f"{name} {number} {len(parts)}", part, "application/zlib")
        except ConfigurationError as error:
            self._is_refused = True
            _log.warning("Cannot save snapshots, so each new process reads all the key records: %s", error)

    async def _newest(self) -> list[bytes] | None:
        items = await self._last()
        while items:
            if whole := max(_whole_ones(items), default=None):
                _, self._known, parts = whole
                return parts
            found = _ID.fullmatch(items[0].id)
            start = max(0, items[0].offset - max(len(items), int(found[2]) if found else 0))
            if not items[0].offset or not (earlier := await self._log.between(start, items[0].offset - 1)):
                break
            items = earlier + items
        return None

    async def _last(self) -> list[Item]:
        try:
            return await self._log.last(self._fill)
        except (
            ConfigurationError,
            _NoneStored,
        ):  # There is no such stream yet, or this user may not read it.
            return []

    async def _fill(self) -> None:
        """Spare later readers the wait at an empty stream. During an alarm that write would not end."""
        filling = asyncio.ensure_future(self._log.append("none", b""))
        try:
            while not filling.done():
                if self._log.blocked_seconds() is not None:
                    raise _NoneStored("the broker is blocking publishers")
                await asyncio.wait([filling], timeout=0.1)
            filling.result()
        finally:
            filling.cancel()


def _whole_ones(items: list[Item]) -> Iterator[tuple[int, str, list[bytes]]]:
    """Each with the offset where it began."""
    began: dict[str, int] = {}
    parts: dict[str, dict[int, bytes]] = {}
    for item in items:
        if found := _ID.fullmatch(item.id):
            name, number, count = found[1], int(found[2]), int(found[3])
            began.setdefault(name, item.offset)
            own = parts.setdefault(name, {})
            own[number] = item.body
            if len(own) == count and max(own) < count:
                yield began[name], name, [own[number] for number in range(count)]
