"""A second connection like the user's, for the reads that could end a connection.

The broker closes one that reads a queue with no leader, and aiormq closes one that is handed a property
that is not UTF-8. Any sender's message may be first in a rung.
"""

import asyncio
from contextlib import suppress
from typing import Any, cast

from aiormq import Connection
from aiormq.abc import AbstractConnection

_CONNECT_SECONDS = 3.0


class Spare:
    """It is opened on first use, and closes with the user's."""

    def __init__(self, users: Any) -> None:
        self._users = users
        self._holding: asyncio.Task[None] | None = None
        self._opened: asyncio.Future[AbstractConnection] | None = None
        # aiormq has no callback that its `close` waits for, and a program may end right after that.
        self._close_users, users._on_close = users._on_close, self._close_both
        self._may_open = "sock" not in users._Connection__create_connection_kwargs

    async def connection(self) -> AbstractConnection:
        """The user's own if no other can be had, as at a limit on connections."""
        if self._may_open and self._users.is_opened and (self._holding is None or self._holding.done()):
            self._opened = asyncio.get_running_loop().create_future()
            self._holding = asyncio.create_task(self._hold(self._opened), name="mqdelay spare connection")
        if self._opened and self._holding:
            either: list[asyncio.Future[Any]] = [self._opened, self._holding]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return (
            self._opened.result()
            if self._opened and self._opened.done()
            else cast(AbstractConnection, self._users)
        )

    async def _hold(self, opened: asyncio.Future[AbstractConnection]) -> None:
        users = self._users
        spare = Connection(
            users.url,
            context=users.ssl_context,
            transport_factory=users._transport_factory,
            **users._Connection__create_connection_kwargs,
        )
        try:
            with suppress(Exception):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    await spare.connect()
                opened.set_result(spare)
                await spare.closing
        finally:
            self._may_open &= opened.done()  # The broker logs each login that it refuses.
            await spare.close()

    async def _close_both(self, *reason: object) -> None:
        holding, self._holding, self._may_open = self._holding, None, False
        if holding:
            holding.cancel()
        await self._close_users(*reason)
        if holding:
            await asyncio.wait([holding])
